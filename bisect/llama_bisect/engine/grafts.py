"""Guess the culprit from a built tree that is given a few files of later revisions.

Such a graft costs a few units where a revision costs all that read a changed header. The groups of
files that an oracle names are tried one after the other, until one brings the change with it.
"""

import logging
import math
import re
from collections.abc import Callable, Sequence

from llama_bisect.engine.behaviours import Behaviours
from llama_bisect.engine.guides import Priors
from llama_bisect.observations import Job
from llama_bisect.search.priors import touching
from llama_build import Tree, Untestable
from llama_build.native.options import SHORTCUTS
from llama_build.sources import History

logger = logging.getLogger(__name__)

_WORTH_GRAFTING = 9  # revisions for each machine; fewer share most of their objects anyway
_MOST_AT_ONCE = 7
_NARROWER = 4  # files from afar may not fit, and are tried again in a range so many times shorter


class Grafts:
    """It tells `on_guess` of a commit whose files give the old tree just the new behaviour."""

    def __init__(
        self,
        groups: Sequence[re.Pattern[str]],
        history: History,
        priors: Priors,
        on_guess: Callable[[str, Behaviours], None],
    ) -> None:
        self._groups = {files: touching(history.touched, [files]) for files in groups}
        self._priors, self._on_guess = priors, on_guess
        self._longest_gaps: dict[object, int] = {}

    def suggest(self, gap: Sequence[str], behaviours: Behaviours) -> list[str]:
        """The first suspect whose graft goes wrong, and its parent. It guesses once a change."""
        verdicts = behaviours.verdicts
        change = behaviours, verdicts[gap[0]], verdicts[gap[-1]]
        if len(gap) > self._longest_gaps.get(change, math.inf) or not self._pays(gap, behaviours):
            return []
        self._longest_gaps[change] = 0
        try:
            guess = self._guess(gap, behaviours)
        except Untestable:
            self._longest_gaps[change] = len(gap) // _NARROWER
            return []
        if not guess:
            return []
        at = gap.index(guess)
        return [revision for revision in gap[at - 1 : at + 1] if revision not in verdicts]

    def _pays(self, gap: Sequence[str], behaviours: Behaviours) -> bool:
        sampler, verdicts = behaviours.sampler, behaviours.verdicts
        provider = sampler.observer.provider
        if not provider.has_sources or None in (verdicts[gap[0]], verdicts[gap[-1]]):
            return False
        if any(name in self._priors.built and name not in verdicts for name in gap):
            return False
        if provider.machines > 1 and sampler.first[gap[0]].level not in SHORTCUTS:
            return False  # each machine would first have to build the whole tree
        return len(gap) >= _WORTH_GRAFTING * provider.machines

    def _guess(self, gap: Sequence[str], behaviours: Behaviours) -> str | None:
        """None if the cause is in other files. Raises `Untestable` if the grafts cannot tell."""
        cleared: list[str] = []
        for files, commits in self._groups.items():
            if not (suspects := [revision for revision in gap[1:] if revision in commits]):
                continue
            trials = _Trials(behaviours, gap, files)
            if not trials.have_a_place:
                continue
            logger.info("Guessing among %d likely commits, by grafts", len(suspects))
            if guess := trials.first_to_change(suspects, is_doubtful=bool(cleared)):
                if trials.is_like_the_new_end(guess):
                    self._on_guess(guess, behaviours)
                return guess
            cleared += suspects
        self._priors.rule_out(cleared)
        return None


class _Trials:
    """Grafts of one group of files on the old end of a gap."""

    def __init__(self, behaviours: Behaviours, gap: Sequence[str], files: re.Pattern[str]) -> None:
        self._sampler, self._files = behaviours.sampler, files
        self._old, self._new = gap[0], gap[-1]
        self._behaviours = behaviours.between(self._old, self._new)
        self._base = self._tree(self._old)
        self._verdicts: dict[str, int | None] = {}

    @property
    def have_a_place(self) -> bool:
        """A tree from before these files were split off would not use them."""
        return any(map(self._files.match, self._base.files))

    def first_to_change(self, suspects: Sequence[str], is_doubtful: bool) -> str | None:
        """If it `is_doubtful` that any does, the last one is tried first."""
        unchanged, width = self._behaviours.verdicts[self._old], self._width
        low, high = -1, len(suspects)
        while high - low > 1:
            picks = _between(low, high, width)
            if (is_doubtful or low >= 0) and high == len(suspects):
                picks = [*_between(low, high - 1, width - 1), high - 1]
            self._try([suspects[at] for at in picks])
            changed = [at for at in picks if self._verdicts[suspects[at]] != unchanged]
            high = min(changed, default=high)
            if changed and self._verdicts[suspects[high]] is None:
                raise Untestable("a graft cannot be judged")
            low = max((at for at in picks if at < high), default=low)
        return suspects[high] if high < len(suspects) else None

    def is_like_the_new_end(self, donor: str) -> bool:
        return self._verdicts[donor] == self._behaviours.verdicts[self._new]

    @property
    def _width(self) -> int:
        """Full builds take turns in one folder, where only what has changed is made again."""
        observer = self._sampler.observer
        if observer.provider.machines > 1:
            return observer.provider.machines
        is_lean = self._sampler.first[self._old].level in SHORTCUTS
        return min(observer.cores, _MOST_AT_ONCE) if is_lean else 1

    def _try(self, donors: Sequence[str]) -> None:
        jobs = {donor: self._graft(donor) for donor in donors}
        names = {donor: f"{self._files.pattern} of {donor} on {self._old}" for donor in donors}
        self._sampler.jobs.update({names[donor]: job for donor, job in jobs.items()})
        self._sampler.add(names.values(), self._behaviours.cases)
        self._verdicts |= {donor: self._behaviours.verdict(name) for donor, name in names.items()}

    def _graft(self, donor: str) -> Job:
        base, theirs = self._base, self._tree(donor)
        paths = filter(self._files.match, base.differences(theirs))
        graft = base.changed({path: theirs.files.get(path) for path in paths})
        return Job(graft, configured_as=base if graft.files.keys() == base.files.keys() else None)

    def _tree(self, revision: str) -> Tree:
        return self._sampler.observer.provider.tree(Job(revision))


def _between(low: int, high: int, count: int) -> list[int]:
    """Up to so many places, evenly spread."""
    return sorted({low + (high - low) * k // (count + 1) for k in range(1, count + 1)} - {low})
