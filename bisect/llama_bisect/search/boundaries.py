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
    """`after` is the only candidate: each of its parents was seen to behave otherwise."""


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

    def scan(self, line: list[str]) -> str | None:
        """Examine each step between two behaviours. Return the revision after the last."""
        if untested := [end for end in (line[0], line[-1]) if end not in self._verdicts]:
            self.state.needed += untested
            return line[-1]
        seen = [i for i, revision in enumerate(line) if self._verdicts.get(revision) is not None]
        last = None
        for start, end in pairwise(seen):
            if self._verdicts[line[start]] != self._verdicts[line[end]]:
                last = line[end]
                if last in self._visited:
                    continue
                self._visited.add(last)
                if all(revision in self._verdicts for revision in line[start:end]):
                    self._settle(last, set(line))
                else:
                    self.state.gaps.append(line[start : end + 1])
        return last

    def _settle(self, after: str, line: set[str]) -> None:
        """Walk back from `after` through skipped revisions, along every parent."""
        hidden: list[str] = []
        before: list[str] = []
        blind = False
        pending, met = list(reversed(self._parents[after])), set()
        while pending:
            if (revision := pending.pop()) in met:
                continue
            met.add(revision)
            if revision not in self._verdicts or self._verdicts[revision] is not None:
                before.append(revision)
            elif revision in self._parents:
                hidden.append(revision)
                pending += reversed(self._parents[revision])
            else:
                blind = True  # skipped, and older than the range
        if untested := [revision for revision in before if revision not in self._verdicts]:
            self.state.needed += untested
            return

        known = {self._verdicts[revision] for revision in before if revision in line}
        inherited = explained = False
        for revision in before:
            carries = self._verdicts[revision] == self._verdicts[after]
            inherited |= carries
            # One origin of the new behaviour is enough; each further behaviour needs its own.
            wanted = not explained if carries else self._verdicts[revision] not in known
            if wanted and revision not in line:
                origin = self.scan(self._branch(revision))
                explained |= carries and origin is not None and origin not in line
        if not explained:
            candidates = (*sorted(hidden, key=self._order.__getitem__), after)
            before.sort(key=lambda revision: self._verdicts[revision] == self._verdicts[after])
            proven = not (hidden or blind or inherited)
            self.state.boundaries.append(Boundary(tuple(before), after, candidates, proven))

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
