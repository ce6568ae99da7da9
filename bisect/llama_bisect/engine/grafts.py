"""Guess the culprit from a built tree that is given a few files of later revisions."""

import logging
from collections.abc import Sequence

from llama_bisect.engine.behaviours import Behaviours
from llama_bisect.engine.guides import Priors
from llama_bisect.engine.observer import Observer
from llama_bisect.observations import Job
from llama_build import Tree, Untestable

logger = logging.getLogger(__name__)

_WORTH_GRAFTING = 4  # with fewer suspects for each machine, building them is as quick
_MOST_GRAFTS_AT_ONCE = 7


class Grafts:
    """Tries the suspects' likely files on a tree that is built, at one or two units for each."""

    def __init__(self, observer: Observer, priors: Priors) -> None:
        self._observer, self._priors = observer, priors
        self._paths = [path for each in observer.descriptions for path in each.grafted]
        self._guessed: set[object] = set()

    def suggest(self, gap: Sequence[str], behaviours: Behaviours) -> list[str]:
        """The first suspect whose graft goes wrong, and its parent. It guesses once a change."""
        verdicts, provider = behaviours.verdicts, self._observer.provider
        change = behaviours, verdicts[gap[0]], verdicts[gap[-1]]
        suspects = [revision for revision in gap[1:] if revision in self._priors.likely]
        has_a_free_step = any(name in self._priors.built and name not in verdicts for name in gap)
        if has_a_free_step or change in self._guessed or verdicts[gap[0]] is None:
            return []
        if len(suspects) < _WORTH_GRAFTING * provider.machines:
            return []
        try:
            first = self._bisect(gap[0], suspects, behaviours)
        except Untestable:
            return []
        if first is None:
            return []
        self._guessed.add(change)
        if first == len(suspects):
            self._priors.rule_out(suspects)
            return []
        at = gap.index(suspects[first])
        return [revision for revision in gap[at - 1 : at + 1] if revision not in verdicts]

    def _bisect(self, old: str, suspects: Sequence[str], behaviours: Behaviours) -> int | None:
        """The place past the last suspect stands for a cause in other files. None is no answer."""
        base = self._observer.provider.tree(Job(old))
        if not any(map(self._is_grafted, base.files)):
            return None  # all was in one file then
        logger.info("Guessing among %d likely commits, by grafts", len(suspects))

        def verdicts_of(donors: Sequence[str]) -> list[int | None]:
            grafts = {f"{donor} on {old}": self._graft(base, donor) for donor in donors}
            behaviours.sampler.jobs.update(grafts)
            behaviours.sampler.add(grafts, behaviours.cases)
            return list(map(behaviours.verdict, grafts))

        [unchanged], machines = verdicts_of([old]), self._observer.provider.machines
        width = machines if machines > 1 else min(self._observer.cores, _MOST_GRAFTS_AT_ONCE)
        low, high = -1, len(suspects)
        while high - low > 1:
            picks = _between(low, high, width)
            if low >= 0 and high == len(suspects):  # nothing has changed so far, so settle that
                picks = [*_between(low, high - 1, width - 1), high - 1]
            seen = dict(zip(picks, verdicts_of([suspects[at] for at in picks]), strict=True))
            high = min((at for at in picks if seen[at] != unchanged), default=high)
            if high in seen and seen[high] is None:
                return None
            low = max((at for at in picks if at < high), default=low)
        return high

    def _graft(self, base: Tree, donor: str) -> Job:
        theirs = self._observer.provider.tree(Job(donor))
        paths = filter(self._is_grafted, base.differences(theirs))
        graft = base.changed({path: theirs.files.get(path) for path in paths})
        return Job(graft, configured_as=base if graft.files.keys() == base.files.keys() else None)

    def _is_grafted(self, path: str) -> bool:
        return any(pattern.match(path) for pattern in self._paths)


def _between(low: int, high: int, count: int) -> list[int]:
    """Up to so many places, evenly spread."""
    return sorted({low + (high - low) * k // (count + 1) for k in range(1, count + 1)} - {low})
