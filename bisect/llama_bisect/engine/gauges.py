"""What to count or measure in runs that vary."""

import math
import statistics
import sys
from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import ClassVar

from llama_bisect.effects import Effect, Scale
from llama_bisect.observations import NOT_RUN, Observation, Reading
from llama_bisect.oracles.base import Aspect, Oracle


class Gauge(ABC):
    is_rate: ClassVar[bool]
    """A run's value then says something alone, while a number needs a partner run beside it."""
    slack: ClassVar[float]
    """A step whose share of the whole change is this near to 1 is taken to be all of it."""
    least_change = 0.0
    """A smaller size is no change, however sure."""

    @abstractmethod
    def value(self, seen: Observation) -> float | None:
        """None if the run says nothing."""

    def difference(self, before: float, after: float) -> float:
        return after - before

    @abstractmethod
    def middle(self, values: Sequence[float]) -> float: ...

    def rank(self, size: float) -> tuple[bool, float]:
        """Of several gauges on the same runs, the highest is followed."""
        return False, abs(size)

    def following(self, ends: Sequence[Observation]) -> "Gauge":
        """The gauge for the revisions between endpoints that gave these runs."""
        return self

    @abstractmethod
    def effect(
        self, pairs: Sequence[tuple[float, float]], size: float, interval: tuple[float, float]
    ) -> Effect: ...


class Rate(Gauge):
    is_rate = True
    slack = 0.6  # a rate is known from about a dozen events
    quantity: ClassVar[str]

    def middle(self, values: Sequence[float]) -> float:
        return statistics.fmean(values)

    def effect(
        self, pairs: Sequence[tuple[float, float]], size: float, interval: tuple[float, float]
    ) -> Effect:
        before, after = map(self.middle, zip(*pairs, strict=True))
        return Effect(self.quantity, Scale.RATE, before, after, len(pairs), size)


def fails(oracle: Oracle, aspect: Aspect, seen: Observation) -> bool:
    return aspect.failure(seen) is not None or not oracle.can_be_good(seen)


@dataclass(frozen=True)
class Failures(Rate):
    oracle: Oracle
    aspect: Aspect
    kinds: frozenset[Hashable] | None = None
    """Those of the endpoints, once they are known. Any other hides the answer."""
    quantity = "failures"

    def value(self, seen: Observation) -> float | None:
        if seen.outcome in NOT_RUN:
            return None
        if not fails(self.oracle, self.aspect, seen):
            return 0
        return 1 if self.kinds is None or self.aspect.failure(seen) in self.kinds else None

    def rank(self, size: float) -> tuple[bool, float]:
        return size != 0, abs(size)  # as in the exact search, a failure comes before an answer

    def following(self, ends: Sequence[Observation]) -> Gauge:
        return Failures(self.oracle, self.aspect, frozenset(map(self.aspect.failure, ends)))


@dataclass(frozen=True)
class OtherAnswers(Rate):
    oracle: Oracle
    aspect: Aspect
    usual: Hashable
    """The key of what the good revision mostly answers."""
    quantity = "other answers"

    def value(self, seen: Observation) -> float | None:
        if fails(self.oracle, self.aspect, seen):
            return None
        return int(self.aspect.key(seen) != self.usual)


@dataclass(frozen=True)
class Number(Gauge):
    """Compared by the logarithm of the ratio, which a machine's drift leaves alone."""

    example: Reading
    is_positive: bool
    """False if an endpoint gives zero or less, and so there is no ratio."""
    least_change: float = 0.0
    is_rate = False
    slack = 0.15

    def value(self, seen: Observation) -> float | None:
        return next((item.value for item in seen.readings if item.name == self.example.name), None)

    def difference(self, before: float, after: float) -> float:
        if not self.is_positive:
            return after - before
        least = math.sqrt(sys.float_info.min)
        return math.log(max(after, least)) - math.log(max(before, least))

    def moved(self, value: float, difference: float) -> float:
        return value * math.exp(difference) if self.is_positive else value + difference

    def middle(self, values: Sequence[float]) -> float:
        return statistics.median(values)

    def effect(
        self, pairs: Sequence[tuple[float, float]], size: float, interval: tuple[float, float]
    ) -> Effect:
        """The second figure is derived, since two medians may each catch another load."""
        before = self.middle([first for first, _ in pairs])
        scale, after = Scale.DIFFERENCE, self.moved(before, size)
        if self.is_positive:
            scale, size = Scale.RATIO, math.exp(size)
            interval = math.exp(interval[0]), math.exp(interval[1])
        name, unit, about = self.example.name, self.example.unit, self.example.about
        return Effect(name, scale, before, after, len(pairs), size, interval, unit, about)
