"""Given the verdicts so far, say where behaviour changes and what is still to be tested.

The main line is searched like a list. Only when a change lands on a merge does the search
enter the merged branch, so a branch that predates a fix cannot lead it astray.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

Parents = Mapping[str, Sequence[str]]
"""The revisions after the old endpoint, oldest first, with their parents."""
Verdicts = Mapping[str, Hashable | None]
"""Equal verdicts are one behaviour. None is a revision that was skipped."""


@dataclass(frozen=True)
class Boundary:
    before: tuple[str, ...]
    """The nearest tested ancestors, first parent first."""
    after: str
    """The first revision that was seen with the new behaviour."""
    candidates: tuple[str, ...]
    proven: bool
    """`after` is the only candidate: each of its parents was seen with the old behaviour."""


@dataclass
class State:
    boundaries: list[Boundary] = field(default_factory=list)
    """Oldest first. Final once `gaps` and `needed` are empty."""
    gaps: list[list[str]] = field(default_factory=list)
    """Stretches of a line whose two ends differ, with untested revisions between them."""
    needed: list[str] = field(default_factory=list)
    """Revisions that a proof needs."""


def main_line(parents: Parents, old: str, new: str) -> list[str]:
    """The path from `old` to `new` that keeps to first parents where it can."""
    descendants = {old}
    for revision, its_parents in parents.items():
        if descendants.intersection(its_parents):
            descendants.add(revision)
    line = [new]
    while line[-1] != old:
        line.append(next(parent for parent in parents[line[-1]] if parent in descendants))
    return line[::-1]


class _Analysis:
    def __init__(self, parents: Parents, verdicts: Verdicts) -> None:
        self._parents, self._verdicts = parents, verdicts
        self._order = {revision: index for index, revision in enumerate(parents)}
        self._visited: set[str] = set()
        self.state = State()

    def scan(self, line: list[str], outer: str | None = None) -> str | None:
        """Examine each step between two behaviours. Return the revision after the last.

        For a branch that carries a new behaviour, `outer` is a revision without it.
        """
        if untested := [end for end in (line[0], line[-1]) if end not in self._verdicts]:
            self.state.needed += untested
            return line[-1]
        seen = [i for i, revision in enumerate(line) if self._verdicts.get(revision) is not None]
        if outer and len({self._verdicts[line[i]] for i in seen}) == 1:
            seen.insert(0, 0)  # if the branch's base was skipped, the change may still lie on it
        last = None
        for start, end in pairwise(seen):
            if self._verdicts[line[start]] != self._verdicts[line[end]]:
                last = line[end]
                if last in self._visited:
                    continue
                self._visited.add(last)
                if all(revision in self._verdicts for revision in line[start:end]):
                    old = outer if outer and self._verdicts[line[start]] is None else line[start]
                    self._settle(old, last, set(line))
                else:
                    self.state.gaps.append(line[start : end + 1])
        return last

    def _walk_back(self, after: str) -> tuple[list[str], list[str]]:
        """The skipped revisions right behind `after`, and the others that lie behind those."""
        skipped: list[str] = []
        before: list[str] = []
        pending, met = list(reversed(self._parents[after])), set()
        while pending:
            if (revision := pending.pop()) not in met:
                met.add(revision)
                if revision in self._verdicts and self._verdicts[revision] is None:
                    skipped.append(revision)
                    pending += reversed(self._parents.get(revision, ()))
                else:
                    before.append(revision)
        return skipped, before

    def _settle(self, old: str, after: str, line: set[str]) -> None:
        """Blame `after`, or the skipped revisions behind it, or look into a merged branch."""
        skipped, before = self._walk_back(after)
        if untested := [revision for revision in before if revision not in self._verdicts]:
            self.state.needed += untested
            return
        carriers = [r for r in before if self._verdicts[r] == self._verdicts[after]]
        others = [r for r in before if r not in carriers]
        for revision in others:
            if self._verdicts[revision] != self._verdicts[old] and revision not in line:
                self.scan(self._branch(revision))  # a further behaviour
        for revision in carriers:
            origin = None if revision in line else self.scan(self._branch(revision), old)
            if origin and origin not in line:
                return
        hidden = sorted(self._order.keys() & skipped, key=self._order.__getitem__)
        proven = not skipped and all(self._verdicts[r] == self._verdicts[old] for r in before)
        self.state.boundaries.append(
            Boundary(tuple(others or [old]), after, (*hidden, after), proven)
        )

    def _branch(self, tip: str) -> list[str]:
        line = [tip]
        while self._parents.get(line[-1]):
            line.append(self._parents[line[-1]][0])
        return line[::-1]

    def finish(self) -> State:
        self.state.boundaries.sort(key=lambda boundary: self._order[boundary.after])
        self.state.needed = list(dict.fromkeys(self.state.needed))
        return self.state


def analyse(parents: Parents, line: list[str], verdicts: Verdicts) -> State:
    analysis = _Analysis(parents, verdicts)
    analysis.scan(line)
    return analysis.finish()
