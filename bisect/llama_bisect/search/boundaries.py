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

    @property
    def ranges(self) -> list[tuple[str, str]]:
        """The pairs of revisions between which changes are known to lie."""
        placed = [(boundary.before[0], boundary.after) for boundary in self.boundaries]
        return [*placed, *((gap[0], gap[-1]) for gap in self.gaps)]


def descendants(parents: Parents, revision: str) -> set[str]:
    """The revision, and all that have it as an ancestor."""
    found = {revision}
    for other, its_parents in parents.items():
        if not found.isdisjoint(its_parents):
            found.add(other)
    return found


def main_line(parents: Parents, old: str, new: str) -> list[str]:
    """The path from `old` to `new` that keeps to first parents where it can."""
    later = descendants(parents, old)
    line = [new]
    while line[-1] != old:
        line.append(next(parent for parent in parents[line[-1]] if parent in later))
    return line[::-1]


class _Analysis:
    def __init__(self, parents: Parents, verdicts: Verdicts) -> None:
        self._parents, self._verdicts = parents, verdicts
        self._order = {revision: index for index, revision in enumerate(parents)}
        self._visited: set[str] = set()
        self._state = State()

    def scan(self, line: list[str], outer: str | None = None) -> str | None:
        """Examine each step between two behaviours. Return the revision after the last, if any.

        For a branch that carries a new behaviour, `outer` is a revision without it.
        """
        verdicts = self._verdicts
        if self._ask_for([line[0], line[-1]]):
            return line[-1]
        judged = [at for at, revision in enumerate(line) if verdicts.get(revision) is not None]
        if outer and verdicts[line[judged[0]]] != verdicts[outer]:
            judged.insert(0, 0)  # if the branch's base was skipped, the change may still lie on it
        last = None
        for start, end in pairwise(judged):
            if verdicts[line[start]] != verdicts[line[end]]:
                last = line[end]
                self._examine_step(line[start : end + 1], line, outer)
        return last

    def finish(self) -> State:
        self._state.boundaries.sort(key=lambda boundary: self._order[boundary.after])
        self._state.needed = list(dict.fromkeys(self._state.needed))
        return self._state

    def _ask_for(self, revisions: Sequence[str]) -> bool:
        """Put those that are untested on the list. True if there are any."""
        untested = [revision for revision in revisions if revision not in self._verdicts]
        self._state.needed += untested
        return bool(untested)

    def _examine_step(self, step: list[str], line: list[str], outer: str | None) -> None:
        first, last = step[0], step[-1]
        if last in self._visited:
            return
        self._visited.add(last)
        if any(revision not in self._verdicts for revision in step):
            self._state.gaps.append(step)
        elif outer and self._verdicts[first] is None:
            self._place_change(outer, last, set(line))
        else:
            self._place_change(first, last, set(line))

    def _walk_back(self, after: str) -> tuple[set[str], list[str]]:
        """The skipped revisions right behind `after`, and the others that lie behind those."""
        skipped: set[str] = set()
        before: list[str] = []
        pending = list(reversed(self._parents[after]))
        while pending:
            revision = pending.pop()
            if revision in skipped or revision in before:
                continue
            if revision in self._verdicts and self._verdicts[revision] is None:
                skipped.add(revision)
                pending += reversed(self._parents.get(revision, ()))
            else:
                before.append(revision)
        return skipped, before

    def _place_change(self, old: str, after: str, line: set[str]) -> None:
        """Blame `after`, or the skipped revisions behind it, or look into a merged branch."""
        verdicts = self._verdicts
        skipped, before = self._walk_back(after)
        if self._ask_for(before):
            return
        carriers = [revision for revision in before if verdicts[revision] == verdicts[after]]
        others = [revision for revision in before if revision not in carriers]
        for revision in others:
            if verdicts[revision] != verdicts[old] and revision not in line:
                self.scan(self._branch(revision))  # a further behaviour
        for revision in carriers:
            if revision not in line and self._changes_on_branch(revision, old, line):
                return  # it only arrives here
        hidden = sorted(self._order.keys() & skipped, key=self._order.__getitem__)
        proven = not skipped and all(verdicts[revision] == verdicts[old] for revision in before)
        boundary = Boundary(tuple(others or [old]), after, (*hidden, after), proven)
        self._state.boundaries.append(boundary)

    def _changes_on_branch(self, tip: str, old: str, line: set[str]) -> bool:
        """Search a merged branch. True if it goes from the behaviour of `old` to that of `tip`."""
        branch, verdicts = self._branch(tip), self._verdicts
        changed_at = self.scan(branch, old)
        if not changed_at or changed_at in line:
            return False
        has_the_old = any(verdicts.get(revision) == verdicts[old] for revision in branch)
        return has_the_old or verdicts.get(branch[0]) is None

    def _branch(self, tip: str) -> list[str]:
        line = [tip]
        while self._parents.get(line[-1]):
            line.append(self._parents[line[-1]][0])
        return line[::-1]


def analyse(parents: Parents, line: list[str], verdicts: Verdicts) -> State:
    analysis = _Analysis(parents, verdicts)
    analysis.scan(line)
    return analysis.finish()


def find_culprit(
    boundaries: Sequence[Boundary],
    parents: Parents,
    verdicts: Verdicts,
    is_past: Mapping[str, bool],
    tip: str,
) -> Boundary:
    """`is_past` says of each judged revision whether it is bad or, if a fix is sought, mended.

    The culprit is a change that takes a revision there, and that was not seen to be undone. Where
    merged branches offer several, one that gives the very behaviour of `tip` wins; then a proven
    one; then the last. A change that is proven to do something else is never the answer.
    """

    def crosses(boundary: Boundary) -> bool:
        return is_past[boundary.after] and not all(is_past[name] for name in boundary.before)

    def is_undone(boundary: Boundary) -> bool:
        later = descendants(parents, boundary.after)
        return any(not is_past[revision] for revision in later if revision in is_past)

    def rank(boundary: Boundary) -> tuple[bool, ...]:
        is_like_tip = verdicts[boundary.after] == verdicts[tip]
        return crosses(boundary), not is_undone(boundary), is_like_tip, boundary.proven

    possible = [boundary for boundary in boundaries if crosses(boundary) or not boundary.proven]
    return max(reversed(possible), key=rank)
