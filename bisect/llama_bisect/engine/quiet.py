"""Place the steps of a quiet number: one run tells each revision's side, and new runs prove a step.

Those single runs only say where to look. If anything does not fit, nothing is found, and the search
for numbers that vary takes over.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

from llama_bisect.engine.guides import Priors
from llama_bisect.engine.judging import ALLOWED_DOUBT
from llama_bisect.engine.measuring import LEAST_SHARE, PairedRuns
from llama_bisect.engine.noisy import Found, SearchOfRuns, cause_among
from llama_bisect.engine.sampler import Pair
from llama_bisect.observations import NOT_RUN
from llama_bisect.quoting import short
from llama_bisect.search.boundaries import Boundary, analyse, main_line
from llama_bisect.search.priors import choose

logger = logging.getLogger(__name__)

_RUNS_OF_A_PROOF = 7  # of each side, which leaves a doubt of 1 in 1,716
_MOST_LEVELS = 4  # with more, the loss has probably crept in


@dataclass
class QuietSearch(SearchOfRuns):
    def __post_init__(self) -> None:
        self._case = self.whole.quantity.symptom.case
        self._start = self.whole.effect.before
        self._levels = [0.0, 1.0]
        """The values that revisions have had, as shares of the way from the old end to the new."""
        self._level_of: dict[str, float | None] = {self.whole.old: 0.0, self.whole.new: 1.0}

    def find(self, known: Sequence[Found]) -> list[Found]:
        """All steps, oldest first. The runs that proved other symptoms' `known` ones are reused."""
        proofs = {(it.across.old, it.across.new): it.across.pairs for it in known if it.across}
        steps = []
        for boundary in self._boundaries():
            if not (step := self._prove(boundary, proofs)):
                return []
            steps.append(step)
        if abs(sum(step.share for step in steps) - 1) > LEAST_SHARE:
            return []
        cause = cause_among(steps)
        return [replace(step, is_cause=step is cause) for step in steps] if cause else []

    def _boundaries(self) -> list[Boundary]:
        sampler, old, new = self.sampler, self.whole.old, self.whole.new
        history = sampler.observer.source.history(old, new)
        line = main_line(history.parents, old, new)
        weights = Priors(sampler.observer, history, ()).weights
        hints = {step[end] for step in self.cheaper.steps(line) for end in (0, -1)}
        while (state := analyse(history.parents, line, self._level_of)).needed or state.gaps:
            at_hand = {*sampler.built, *sampler.first, *hints}
            [revision, *_] = state.needed or choose(state.gaps[0], self._level_of, weights, at_hand)
            if revision not in hints:
                self.so_far.likely = None
            if sampler.repeats >= self.last_run or not self._place(revision):
                return []
        return state.boundaries

    def _place(self, revision: str) -> bool:
        """Give a revision its level. False if the number is not so quiet after all."""
        sampler = self.sampler
        if revision not in sampler.first:
            logger.info("Testing %s", short(revision))
        sampler.add([revision], [self._case])  # it warms the build up, and does not count
        first, *later = sampler.samples[revision][self._case]
        if first.outcome in NOT_RUN:
            logger.info("%s: %s (skipped)", short(revision), first.summary)
            self._level_of[revision] = None
            self.skipped.add(revision)
            return True
        share = self._share(revision, is_new=not later)
        if share is None:
            return False
        level = min(self._levels, key=lambda level: abs(level - share))
        if not _are_close(level, share):
            # The machine may have changed its pace, so the old end must still be where it was.
            is_steady = _are_close(0, self._share(self.whole.old))
            is_steady = is_steady and _are_close(share, self._share(revision))
            if not is_steady or len(self._levels) == _MOST_LEVELS:
                return False
            self._levels.append(level := share)
        self._level_of[revision] = level
        return True

    def _share(self, revision: str, is_new: bool = True) -> float | None:
        """How much of the whole change a new run shows, or else the last one."""
        quantity = self.whole.quantity
        if is_new:
            self.sampler.repeat([revision], [self._case])
        value = quantity.of({self._case: self.sampler.samples[revision][self._case][-1]})
        return None if value is None else quantity.difference(self._start, value) / self.whole.size

    def _prove(
        self, boundary: Boundary, proofs: dict[tuple[str, str], Sequence[Pair]]
    ) -> Found | None:
        quantity, new, sides = self.whole.quantity, boundary.after, []
        for old in boundary.before:
            if (old, new) not in proofs:
                logger.info("Confirming %s", short(new))
                proofs[old, new] = self.sampler.shuffled(old, new, [self._case], _RUNS_OF_A_PROOF)
            runs = PairedRuns(old, new, quantity, proofs[old, new], ALLOWED_DOUBT, is_shuffled=True)
            expected = (self._level_of[new] or 0) - (self._level_of[old] or 0)
            if not runs.is_established or not _are_close(expected, runs.size / self.whole.size):
                return None
            sides.append(runs)
        across, share = sides[0], sides[0].size / self.whole.size
        confidence = 1 - across.doubt
        return Found(quantity.symptom, boundary, confidence=confidence, across=across, share=share)


def _are_close(share: float, other: float | None) -> bool:
    return other is not None and abs(share - other) <= LEAST_SHARE
