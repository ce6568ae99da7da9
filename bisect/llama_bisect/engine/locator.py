"""Drive the search under noise. It walks the history as the exact search does."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from llama_bisect.engine.contrast import Reckoning
from llama_bisect.engine.errors import Interrupted
from llama_bisect.engine.guide import touching
from llama_bisect.engine.sampler import Sampler
from llama_bisect.observations import NOT_RUN
from llama_bisect.quoting import short
from llama_bisect.search.boundaries import Boundary, analyse, main_line
from llama_bisect.search.culprit import find_culprit
from llama_bisect.search.posterior import Posterior, Tally
from llama_bisect.search.priors import weigh

logger = logging.getLogger(__name__)

ALLOWED_DOUBT = 0.001
_RANGE_DOUBT = 0.01
_MOST_VOID = 5  # a revision is skipped once so many runs say nothing, for each that says something


@dataclass(frozen=True)
class Location:
    boundary: Boundary
    confidence: float
    is_final: bool
    """False if the runs ended first."""


def all_between(sampler: Sampler, old: str, new: str) -> Boundary:
    return Boundary((old,), new, tuple(sampler.observer.source.history(old, new).parents), False)


def _known_tallies(total: Reckoning) -> dict[bool, Tally]:
    """What the runs of the two ends say about hits before (False) and past (True) the change."""
    count = len(total.values)
    if total.gauge.is_rate:
        before, after = (int(sum(side)) for side in zip(*total.values, strict=True))
    else:  # noise takes as many runs over the middle from one side as from the other
        after = sum(difference / total.size > 0.5 for difference in total.differences)
        before = count - after
    return {False: Tally(before, count - before), True: Tally(after, count - after)}


class Locator:
    """Finds one change between two revisions that differ by `total`."""

    def __init__(
        self, sampler: Sampler, old: str, new: str, total: Reckoning, last_run: int
    ) -> None:
        """It stops when the sampler's count reaches `last_run`."""
        self._sampler, self._total, self._last_run = sampler, total, last_run
        self._old, self._new = old, new
        self._history = history = sampler.observer.source.history(old, new)
        paths = sampler.observer.oracle.paths
        likely, related = touching(history, paths.likely), touching(history, paths.related)
        self._weights = weigh(history.parents, likely, related)
        self._is_past: dict[str, bool | None] = {old: False, new: True}
        self._tallies = _known_tallies(total)
        self._void: Counter[str] = Counter()
        self._valid: Counter[str] = Counter()
        self._certainty = 1.0
        """That all decisions so far are right."""
        self._range = old, new, 1.0

    def locate(self) -> Location:
        try:
            return self._walk()
        except KeyboardInterrupt:
            raise Interrupted([self._range[:2]]) from None

    def _walk(self) -> Location:
        parents, doubt = self._history.parents, ALLOWED_DOUBT
        line = main_line(parents, self._old, self._new)
        while (state := analyse(parents, line, self._is_past)).needed or state.gaps:
            doubt /= 2  # however many decisions there are, their doubts add up to no more
            if state.needed:  # on which side is it?
                is_decided = self._decide([self._old, state.needed[0], self._new], doubt)
            else:
                is_decided = self._decide(state.gaps[0], doubt, is_gap=True)
            if not is_decided:
                old, new, confidence = self._range
                return Location(all_between(self._sampler, old, new), confidence, is_final=False)
        judged = {name: past for name, past in self._is_past.items() if past is not None}
        boundary = find_culprit(state.boundaries, parents, self._is_past, judged, self._new)
        return Location(boundary, self._certainty, is_final=True)

    def _decide(self, line: Sequence[str], doubt: float, is_gap: bool = False) -> bool:
        """Judge the revisions on both sides of a line's change. False if the runs end first."""
        sampler, last = self._sampler, bool(self._is_past[line[-1]])
        weights = self._weights if is_gap else dict.fromkeys(line, 1.0)
        posterior = Posterior(line, weights, self._tallies[not last], self._tallies[last])
        for revision in line[1:-1]:
            if revision in self._is_past:
                posterior.skip(revision)
        while True:
            if is_gap and last:
                likely = posterior.likely_range(_RANGE_DOUBT)
                self._range = line[likely.start], line[likely.end], self._certainty * likely.chance
            if posterior.is_certain(doubt):
                break
            if sampler.count >= self._last_run:
                return False
            self._observe(posterior.choose_next(sampler.prices, sampler.built), posterior)
        found = posterior.likeliest
        self._is_past.setdefault(line[found.start], not last)
        self._is_past.setdefault(line[found.end], last)
        self._tallies[not last], self._tallies[last] = posterior.sides
        self._certainty *= found.chance
        return True

    def _observe(self, revision: str, posterior: Posterior) -> None:
        sampler = self._sampler
        if revision not in sampler.first:
            left = posterior.likeliest.end - posterior.likeliest.start - 1
            logger.info(
                "Testing %s (revisions left: about %d, runs so far: %d)",
                *(short(revision), left, sampler.count),
            )
        was_not_run = sampler.warm_up(revision).outcome in NOT_RUN
        is_hit = None if was_not_run else self._is_hit(revision)
        if is_hit is not None:
            self._valid[revision] += 1
            posterior.record(revision, is_hit)
            return
        self._void[revision] += 1
        if was_not_run or self._void[revision] >= _MOST_VOID * max(1, self._valid[revision]):
            logger.info("%s: skipped (%s)", short(revision), sampler.warm_up(revision).summary)
            self._is_past[revision] = None
            sampler.skipped.add(revision)
            posterior.skip(revision)

    def _is_hit(self, revision: str) -> bool | None:
        """A number is a hit if it has gone more than half of the way from the old end's."""
        gauge = self._total.gauge
        if gauge.is_rate:
            value = gauge.value(self._sampler.run(revision))
            return None if value is None else bool(value)
        fixed, value = map(gauge.value, self._sampler.run_pair(self._old, revision))
        if fixed is None or value is None:
            return None
        return gauge.difference(fixed, value) / self._total.size > 0.5
