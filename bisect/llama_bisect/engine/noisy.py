"""Narrow down a symptom whose runs vary: place each step of it, and confirm that on new runs."""

import logging
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from llama_bisect.engine.guides import CheaperSearch, Priors
from llama_bisect.engine.judging import ALLOWED_DOUBT, Effort, judge
from llama_bisect.engine.measuring import LEAST_SHARE, PairedRuns
from llama_bisect.engine.sampler import Sampler, Symptom
from llama_bisect.engine.search import SoFar
from llama_bisect.observations import NOT_RUN
from llama_bisect.quoting import short
from llama_bisect.search.boundaries import Boundary, analyse, find_culprit, main_line
from llama_bisect.search.posterior import Posterior, Tally

logger = logging.getLogger(__name__)

_RANGE_DOUBT = 0.01
_MOST_VOID = 5  # a revision is skipped once so many runs say nothing, for each that says something
_SLACK_OF_A_RATE = 0.6  # it is known from about a dozen events, so this much of it may be luck
_ERRORS_OF_A_REST = 2 / 6.6  # two standard errors; an interval reaches over three to each side
_UNDOES = 2 / 3  # a later step the other way, of so much of its size, undoes a step
# The search is sure already if runs behave as it assumes. This guards against their not doing so.
_CONFIRMING_DOUBT = 0.01
_HIGHEST_CONFIDENCE = 0.9999  # beyond that, the assumptions are the greater risk


@dataclass(frozen=True)
class Found:
    """A place where a symptom changes."""

    symptom: Symptom
    boundary: Boundary
    is_cause: bool = False
    """This is the change that makes the endpoints differ in it."""
    is_fix: bool = False
    confidence: float = 1.0
    across: PairedRuns | None = None
    share: float = 1.0
    shortfall: str = ""
    """Why it is a range, unless skipped revisions are why."""


def measure(sampler: Sampler, old: str, new: str, like: PairedRuns, effort: Effort) -> PairedRuns:
    symptom = like.quantity.symptom
    return judge(sampler, old, new, [symptom.case], effort, like.quantity).measured[symptom]


def measure_part(
    sampler: Sampler, old: str, new: str, whole: PairedRuns, doubt: float = _CONFIRMING_DOUBT
) -> PairedRuns:
    """A part is harder to see than the whole, so it gets up to three times the pairs."""
    pairs, least = len(whole.pairs), LEAST_SHARE * abs(whole.size)
    effort = Effort(0, least_pairs=pairs, most_pairs=3 * pairs, allowed_doubt=doubt)
    return measure(sampler, old, new, whole, replace(effort, negligible=least))


def cause_among(steps: Sequence[Found]) -> Found | None:
    """The largest that goes the whole's way, and that no later one undoes."""
    lasting = [
        step
        for at, step in enumerate(steps)
        if step.share > 0 and all(later.share > -_UNDOES * step.share for later in steps[at + 1 :])
    ]
    return max(lasting, key=lambda step: step.share, default=None)


@dataclass
class SearchOfRuns:
    """`whole` is an established difference between a revision and a descendant of it."""

    sampler: Sampler
    whole: PairedRuns
    cheaper: CheaperSearch
    so_far: SoFar
    last_run: int
    """The sampler's count of repeats at which narrowing stops."""
    skipped: set[str] = field(default_factory=set)


@dataclass
class NoisySearch(SearchOfRuns):
    def __post_init__(self) -> None:
        whole, samples = self.whole, self.sampler.samples
        case = whole.quantity.symptom.case
        failures = {seen.failure for end in (whole.old, whole.new) for seen in samples[end][case]}
        quantity = replace(whole.quantity, failures=frozenset({"", *failures}))
        self.whole = replace(whole, quantity=quantity)

    def find(self, known: Sequence[Found]) -> list[Found]:
        """All steps, oldest first.

        The pairs that confirmed another symptom's `known` steps may already account for it.
        """
        whole = self.whole
        for other in known:
            if other.across and not other.shortfall:
                across = replace(other.across, quantity=whole.quantity)
                if self._counts(across, whole) and not self._leaves_a_rest(across, whole):
                    return [
                        replace(self._step(other.boundary, other.confidence, across), is_cause=True)
                    ]
        steps = self._within(whole)
        if steps and not cause_among(steps):  # they cancel out, so look behind them
            steps += self._remainder(steps[-1].boundary.after, whole.new)
        if cause := cause_among(steps):
            return [replace(step, is_cause=step is cause) for step in steps]
        shortfall = (
            f"no single one was confirmed to make {LEAST_SHARE:.0%} of the difference for good,"
            " so it may have crept in"
        )
        everything = self._step(self.all_between(whole.old, whole.new), 1 - whole.doubt, whole)
        return [*steps, replace(everything, is_cause=True, shortfall=shortfall)]

    def all_between(self, old: str, new: str) -> Boundary:
        between = self.sampler.observer.source.history(old, new).parents
        return Boundary((old,), new, tuple(between), proven=False)

    def _step(self, boundary: Boundary, confidence: float, across: PairedRuns) -> Found:
        symptom, share = across.quantity.symptom, across.size / self.whole.size
        confidence = min(confidence, _HIGHEST_CONFIDENCE)
        return Found(symptom, boundary, False, False, confidence, across, share)

    def _within(self, total: PairedRuns) -> list[Found]:
        boundary, confidence, is_final = _Locator(self, total).locate()
        if not is_final:
            step = self._step(boundary, confidence, total)
            return [replace(step, shortfall="the runs ended first; raise --max-runs")]
        steps = []
        if across := self._confirm(boundary, total):
            steps.append(self._step(boundary, confidence, across))
            if not self._leaves_a_rest(across, total):
                return steps
        earlier = self._remainder(total.old, boundary.before[0])
        return [*earlier, *steps, *self._remainder(boundary.after, total.new)]

    def _leaves_a_rest(self, step: PairedRuns, total: PairedRuns) -> bool:
        """Looking for a rest that is only noise would take longer than all else."""
        rest, slack = abs(total.size - step.size), LEAST_SHARE
        if step.quantity.is_rate:
            slack = _SLACK_OF_A_RATE
        noise = _ERRORS_OF_A_REST * math.hypot(step.width, total.width)
        return rest > max(slack * abs(self.whole.size), noise)

    def _confirm(self, boundary: Boundary, total: PairedRuns) -> PairedRuns | None:
        if (*boundary.before, boundary.after) == (total.old, total.new):
            return total
        logger.info("Confirming %s", short(boundary.after))
        sides = []
        for before in boundary.before:
            sides.append(measure_part(self.sampler, before, boundary.after, self.whole))
            if not self._counts(sides[-1], total):
                return None
        return sides[0]

    def _remainder(self, old: str, new: str) -> list[Found]:
        if old == new or self.sampler.observer.source.merge_base(old, new) != old:
            return []
        rest = measure_part(self.sampler, old, new, self.whole, ALLOWED_DOUBT)
        if not self._counts(rest, rest):
            return []
        steps, share = self._within(rest), rest.size / self.whole.size
        if share < 0 and sum(step.share for step in steps) > share / 2:
            # It may undo an earlier step, which must not be blamed for want of this one's place.
            somewhere = self._step(self.all_between(old, new), 1 - rest.doubt, rest)
            return [replace(somewhere, shortfall="no single step was confirmed")]
        return steps

    def _counts(self, part: PairedRuns, total: PairedRuns) -> bool:
        is_large = abs(part.size) >= LEAST_SHARE * abs(self.whole.size)
        return part.is_established and is_large and part.size / total.size > 0


class _Locator:
    """Places one change between two revisions, on the same walk as the steady search takes."""

    def __init__(self, search: NoisySearch, total: PairedRuns) -> None:
        self._search, self._sampler, self._total = search, search.sampler, total
        self._history = self._sampler.observer.source.history(total.old, total.new)
        self._weights = Priors(self._sampler.observer, self._history, ()).weights
        self._is_past: dict[str, bool | None] = {total.old: False, total.new: True}
        count = len(total.values)
        if total.quantity.is_rate:
            before, after = (int(sum(side)) for side in zip(*total.values, strict=True))
        else:  # noise takes as many runs over the middle from one side as from the other
            after = sum(difference / total.size > 0.5 for difference in total.differences)
            before = count - after
        self._tallies = {False: Tally(before, count - before), True: Tally(after, count - after)}
        self._void: Counter[str] = Counter()
        self._valid = Counter({total.old: count, total.new: count})
        self._certainty = 1.0
        """The chance that all decisions so far are right."""
        self._range = total.old, total.new, 1.0

    def locate(self) -> tuple[Boundary, float, bool]:
        """The place, its confidence, and False if the runs ended first."""
        old, new, parents = self._total.old, self._total.new, self._history.parents
        line, doubt = main_line(parents, old, new), ALLOWED_DOUBT
        while (state := analyse(parents, line, self._is_past)).needed or state.gaps:
            doubt /= 2  # however many decisions there are, their doubts add up to no more
            stretch = [old, state.needed[0], new] if state.needed else state.gaps[0]
            if not self._decide(stretch, doubt, is_gap=not state.needed):
                return self._search.all_between(*self._range[:2]), self._range[2], False
        judged = {name: past for name, past in self._is_past.items() if past is not None}
        boundary = find_culprit(state.boundaries, parents, self._is_past, judged, new)
        return boundary, self._certainty, True

    def _decide(self, line: Sequence[str], doubt: float, is_gap: bool) -> bool:
        """Judge the revisions on both sides of a line's change. False if the runs end first."""
        search, sampler, last = self._search, self._sampler, bool(self._is_past[line[-1]])
        weights = self._weights if is_gap else dict.fromkeys(line, 1.0)
        posterior = Posterior(line, weights, self._tallies[not last], self._tallies[last])
        for revision in self._is_past.keys() & set(line[1:-1]):
            posterior.skip(revision)
        # A guide's hint is tried first, as if it were built. It must not sway the confidence.
        hints = {step[end] for step in search.cheaper.steps(line) for end in (0, -1)}
        at_hand = {*sampler.built, *sampler.first, *hints}
        while True:
            if is_gap and last:
                likely = posterior.likely_range(_RANGE_DOUBT)
                self._range = line[likely.start], line[likely.end], self._certainty * likely.chance
                search.so_far.ranges = [self._range[:2]]
            if posterior.is_certain(doubt):
                break
            if sampler.repeats >= search.last_run:
                return False
            self._observe(posterior.choose_next(sampler.prices, at_hand), posterior, hints)
        found = posterior.likeliest
        self._is_past.setdefault(line[found.start], not last)
        self._is_past.setdefault(line[found.end], last)
        self._tallies[not last], self._tallies[last] = posterior.sides
        self._certainty *= found.chance
        return True

    def _observe(self, revision: str, posterior: Posterior, hints: set[str]) -> None:
        sampler, case = self._sampler, self._total.quantity.symptom.case
        if revision not in sampler.first:
            left = posterior.likeliest.end - posterior.likeliest.start - 1
            progress = f"revisions left: about {left}, runs so far: {sampler.repeats}"
            logger.info("Testing %s (%s)", short(revision), progress)
            if revision not in hints:
                self._search.so_far.likely = None
        sampler.add([revision], [case])  # it warms the build up, and does not count
        first = sampler.samples[revision][case][0]
        is_hit = None if first.outcome in NOT_RUN else self._is_hit(revision, case)
        if is_hit is not None:
            self._valid[revision] += 1
            posterior.record(revision, is_hit)
            return
        self._void[revision] += 1
        is_hopeless = self._void[revision] >= _MOST_VOID * max(1, self._valid[revision])
        if first.outcome in NOT_RUN or is_hopeless:
            logger.info("%s: %s (skipped)", short(revision), first.summary)
            self._is_past[revision] = None
            self._search.skipped.add(revision)
            posterior.skip(revision)

    def _is_hit(self, revision: str, case: int) -> bool | None:
        """A number is a hit if it has gone more than half of the way from the old end's."""
        total, quantity = self._total, self._total.quantity
        if quantity.is_rate:
            value = quantity.of(self._sampler.repeat([revision], [case])[revision])
            return None if value is None else bool(value)
        fixed, value = map(quantity.of, self._sampler.pair(total.old, revision, [case]))
        if fixed is None or value is None:
            return None
        return quantity.difference(fixed, value) / total.size > 0.5
