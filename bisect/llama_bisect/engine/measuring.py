"""Make numbers of runs that vary, and say what pairs of such runs show."""

import math
import statistics
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from llama_bisect.aspects import FAILURE, Number, Weight
from llama_bisect.engine.sampler import Pair, Run, Sampler, Symptom
from llama_bisect.observations import Observation
from llama_bisect.results import Effect, Scale
from llama_bisect.search import paired

LEAST_SHARE = 0.15
"""A smaller part of a whole change is neither sought nor blamed."""
_PAIRS_TO_BE_QUIET = 3
_INTERVAL_DOUBT = 0.05
_RUNS_FOR_THE_USUAL = 5


@dataclass(frozen=True)
class Quantity:
    """A `Number` as it is, or 1 for a run that fails or that gives another than the usual answer.

    Positive numbers are compared by the logarithm of their ratio, which a drift leaves alone.
    """

    symptom: Symptom
    scale: Scale
    usual: Observation | None = None
    failures: frozenset[str] = frozenset()
    """The endpoints' own, once they are known. Any other hides the answer."""

    @property
    def is_rate(self) -> bool:
        return self.scale == Scale.RATE

    @property
    def least_change(self) -> float:
        aspect = self.symptom.aspect
        return aspect.least_change if isinstance(aspect, Number) else 0

    def of(self, run: Run) -> float | None:
        """None if the run says nothing."""
        case, aspect = self.symptom
        if case not in run or aspect not in run[case].values:
            return None
        if not self.is_rate:
            return float(run[case].values[aspect])
        if self.usual:
            is_usual = self.usual.agrees(run[case], aspect)
            return None if is_usual is None else int(not is_usual)
        failure = run[case].failure
        return None if self.failures and failure not in self.failures else int(bool(failure))

    def difference(self, before: float, after: float) -> float:
        if self.scale != Scale.RATIO:
            return after - before
        least = math.sqrt(sys.float_info.min)
        return math.log(max(after, least)) - math.log(max(before, least))

    def moved(self, value: float, difference: float) -> float:
        return value * math.exp(difference) if self.scale == Scale.RATIO else value + difference

    def middle(self, values: Sequence[float]) -> float:
        return statistics.fmean(values) if self.is_rate else statistics.median(values)


def quantity_for(sampler: Sampler, symptom: Symptom, old: str, new: str) -> Quantity | None:
    """None for an answer that varies so much that `old` has no usual one."""
    case, aspect = symptom
    if isinstance(aspect, Number):
        lowest = min(sampler.typical(name, case).values[aspect] for name in (old, new))
        return Quantity(symptom, Scale.RATIO if lowest > 0 else Scale.DIFFERENCE)
    if aspect == FAILURE:
        return Quantity(symptom, Scale.RATE)
    while sampler.runs(old, case) < _RUNS_FOR_THE_USUAL:
        sampler.repeat([old], [case])
    answers = [seen for seen in sampler.samples[old][case] if aspect in seen.values]
    for answer in answers[:_RUNS_FOR_THE_USUAL]:
        if sum(bool(answer.agrees(seen, aspect)) for seen in answers) > len(answers) / 2:
            return Quantity(symptom, Scale.RATE, usual=answer)
    return None


@dataclass(frozen=True)
class PairedRuns:
    """What pairs of runs of an old and a new revision say about one quantity."""

    old: str
    new: str
    quantity: Quantity
    pairs: Sequence[Pair]
    allowed_doubt: float
    is_shuffled: bool = False
    """The runs are those of one call of `Sampler.shuffled`."""

    @cached_property
    def values(self) -> list[tuple[float, float]]:
        both = ((self.quantity.of(old), self.quantity.of(new)) for old, new in self.pairs)
        return [(old, new) for old, new in both if old is not None and new is not None]

    @cached_property
    def differences(self) -> list[float]:
        return [self.quantity.difference(*pair) for pair in self.values]

    @cached_property
    def size(self) -> float:
        return self.quantity.middle(self.differences) if self.values else 0

    @cached_property
    def doubt(self) -> float:
        if self.is_shuffled and len(self.values) == len(self.pairs):
            return paired.doubt_if_shuffled(*zip(*self.values, strict=True))
        return 1 if self.is_shuffled else paired.doubt(self.differences)

    @cached_property
    def interval(self) -> tuple[float, float]:
        return paired.median_interval(self.differences, _INTERVAL_DOUBT)

    @property
    def width(self) -> float:
        """Of the interval. For a rate it is 0, since the median of rare events says nothing."""
        return 0 if self.quantity.is_rate else self.interval[1] - self.interval[0]

    @property
    def is_large(self) -> bool:
        """Whether the change is large enough to count, however sure it is."""
        return abs(self.size) > self.quantity.least_change

    @property
    def is_established(self) -> bool:
        return self.doubt <= self.allowed_doubt and self.is_large

    @property
    def is_quiet(self) -> bool:
        """Whether a number has changed by so much more than it varies that one run tells a side."""
        quantity, sides = self.quantity, zip(*self.values, strict=True)
        if quantity.is_rate or len(self.values) < max(_PAIRS_TO_BE_QUIET, len(self.pairs)):
            return False
        spread = max(quantity.difference(min(side), max(side)) for side in sides)
        return self.is_large and spread < LEAST_SHARE * abs(self.size)

    @property
    def goes_one_way(self) -> bool:
        """Whether all pairs so far agree in a change that would count."""
        return self.is_large and all(each * self.size >= 0 for each in self.differences)

    @property
    def is_promising(self) -> bool:
        return round(self.doubt, 9) <= 1 and self.is_large

    @property
    def is_a_gain(self) -> bool:
        aspect = self.quantity.symptom.aspect
        return self.size * (aspect.better if isinstance(aspect, Number) else -1) > 0

    @property
    def weight(self) -> Weight:
        return Weight.FORM if self.is_a_gain else self.quantity.symptom.aspect.weight

    def is_within(self, size: float) -> bool:
        limit = max(size, self.quantity.least_change)
        return not self.quantity.is_rate and max(map(abs, self.interval)) <= limit

    def reversed(self) -> "PairedRuns":
        pairs = [(new, old) for old, new in self.pairs]
        return replace(self, old=self.new, new=self.old, pairs=pairs)

    @property
    def effect(self) -> Effect:
        quantity, aspect, count = self.quantity, self.quantity.symptom.aspect, len(self.values)
        before, after = map(quantity.middle, zip(*self.values, strict=True))
        if not isinstance(aspect, Number):
            name = "unusual answers" if quantity.usual else "failures"
            return Effect(name, Scale.RATE, before, after, count, self.size)
        # The second figure is derived, since two medians may each catch another load.
        after, change, (low, high) = quantity.moved(before, self.size), self.size, self.interval
        if quantity.scale == Scale.RATIO:
            change, low, high = map(math.exp, (change, low, high))
        figures = before, after, count, change, (low, high)
        return Effect(aspect.name, quantity.scale, *figures, aspect.unit, aspect.about)
