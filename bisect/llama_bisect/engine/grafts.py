"""Guess the culprit cheaply, by grafting candidates' likely files onto a tree that is built.

A graft recompiles one or two units instead of twenty. It is not a revision, so what it does is
only ever a hint about which revisions to build.
"""

import logging
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from llama_bisect.engine.observer import Observer
from llama_bisect.engine.verdicts import Criterion
from llama_bisect.inputs.cases import Case
from llama_bisect.jobs import Job
from llama_build import Tree, Untestable

logger = logging.getLogger(__name__)

_WORTHWHILE = 4  # with fewer suspects for each machine, building them is as quick
_MOST_AT_ONCE = 7


@dataclass(frozen=True)
class Guess:
    is_known: bool
    culprit: str | None = None
    """None if the grafted files do not seem to be the cause."""


_CANNOT_TELL, _NOT_THESE_FILES = Guess(is_known=False), Guess(is_known=True)


def _between(low: int, high: int, count: int) -> list[int]:
    """Up to so many places, evenly spread."""
    return sorted({low + (high - low) * k // (count + 1) for k in range(1, count + 1)} - {low})


@dataclass(frozen=True)
class Grafts:
    observer: Observer
    cases: Sequence[Case]
    criterion: Criterion

    def guess(self, old: str, suspects: Sequence[str]) -> Guess:
        """Bisect the `suspects`, oldest first, by grafts onto the revision `old`."""
        if len(suspects) < _WORTHWHILE * self.observer.provider.machines:
            return _CANNOT_TELL
        base = self.observer.provider.tree(Job(old))
        if not any(map(self._is_grafted, base.files)):
            return _CANNOT_TELL  # all was in one file then
        logger.info("Guessing among %d likely commits, by grafts", len(suspects))
        try:
            return self._bisect(base, old, suspects)
        except Untestable:
            return _CANNOT_TELL

    def _bisect(self, base: Tree, old: str, suspects: Sequence[str]) -> Guess:
        [unchanged] = self._verdicts(base, [old])
        machines = self.observer.provider.machines
        width = machines if machines > 1 else min(self.observer.cores, _MOST_AT_ONCE)
        # The place past the last suspect stands for a cause that is not in these files.
        low, high = -1, len(suspects)
        while high - low > 1:
            picks = _between(low, high, width)
            if low >= 0 and high == len(suspects):  # nothing has changed so far, so settle that
                picks = [*_between(low, high - 1, width - 1), high - 1]
            verdicts = self._verdicts(base, [suspects[index] for index in picks])
            for index, verdict in zip(picks, verdicts, strict=True):
                if verdict is None:
                    return _CANNOT_TELL
                if verdict != unchanged:
                    high = index
                    break
                low = index
        if high == len(suspects):
            return _NOT_THESE_FILES
        return Guess(is_known=True, culprit=suspects[high])

    def _verdicts(self, base: Tree, donors: Sequence[str]) -> list[Hashable | None]:
        probes = self.observer.observe_all([self._graft(base, donor) for donor in donors])
        return list(map(self.criterion.verdict, probes))

    def _graft(self, base: Tree, donor: str) -> Job:
        theirs = self.observer.provider.tree(Job(donor))
        paths = filter(self._is_grafted, base.differences(theirs))
        graft = base.changed({path: theirs.files.get(path) for path in paths})
        has_the_same_units = graft.files.keys() == base.files.keys()
        return Job(graft, self.cases, configured_as=base if has_the_same_units else None)

    def _is_grafted(self, path: str) -> bool:
        return any(pattern.match(path) for pattern in self.observer.oracle.paths.grafted)
