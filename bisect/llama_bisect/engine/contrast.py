"""Hold two revisions against each other in pairs of runs, until it is clear whether they differ."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from llama_bisect.effects import Effect
from llama_bisect.engine.gauges import Gauge
from llama_bisect.engine.sampler import Pair, Sampler
from llama_bisect.quoting import short
from llama_bisect.search import paired

logger = logging.getLogger(__name__)

_INTERVAL_DOUBT = 0.05
_PATIENCE = 300  # seconds
_SECONDS_FOR_PRECISION = 60  # until then, a difference that is sure is measured more closely
# While the pairs lean towards a difference, they go on for up to so many times the usual number.
_OVERTIME = 10
_SECONDS_BETWEEN_NEWS = 15


@dataclass(frozen=True)
class Effort:
    """How many pairs to run before giving up."""

    least: int
    most: int
    """If that takes no longer than `_PATIENCE`."""
    allowed_doubt: float
    negligible: float = 0.0
    """Give up sooner if the size is known to be no more than this."""


@dataclass(frozen=True)
class Reckoning:
    """What one gauge makes of some pairs."""

    gauge: Gauge
    pairs: Sequence[Pair]
    allowed_doubt: float

    @cached_property
    def values(self) -> list[tuple[float, float]]:
        both = ((self.gauge.value(old), self.gauge.value(new)) for old, new in self.pairs)
        return [(old, new) for old, new in both if old is not None and new is not None]

    @cached_property
    def differences(self) -> list[float]:
        return [self.gauge.difference(*pair) for pair in self.values]

    @cached_property
    def size(self) -> float:
        return self.gauge.middle(self.differences) if self.values else 0

    @cached_property
    def doubt(self) -> float:
        return paired.doubt(self.differences)

    @cached_property
    def interval(self) -> tuple[float, float]:
        return paired.median_interval(self.differences, _INTERVAL_DOUBT)

    @property
    def is_established(self) -> bool:
        return self.doubt <= self.allowed_doubt and abs(self.size) > self.gauge.least_change

    @property
    def error(self) -> float:
        """About one standard error of the size: these intervals reach over three to each side."""
        return 0 if self.gauge.is_rate else (self.interval[1] - self.interval[0]) / 6.6

    @property
    def is_precise(self) -> bool:
        return self.gauge.is_rate or self.interval[1] - self.interval[0] <= abs(self.size)

    @property
    def is_promising(self) -> bool:
        return self.doubt <= 1 and abs(self.size) > self.gauge.least_change

    def is_within(self, size: float) -> bool:
        if self.gauge.is_rate:  # the median of rare events is always 0
            return False
        return max(map(abs, self.interval)) <= max(size, self.gauge.least_change)

    @property
    def effect(self) -> Effect:
        return self.gauge.effect(self.values, self.size, self.interval)


@dataclass(frozen=True)
class Contrast:
    old: str
    new: str
    followed: Reckoning
    """The gauge that changed most."""
    others: Sequence[Reckoning]

    @property
    def effects(self) -> list[Effect]:
        rows = [] if self.followed.gauge.is_rate else self.others
        return [each.effect for each in (self.followed, *rows) if each.values]

    def with_rows_of(self, other: "Contrast") -> "Contrast":
        """The same, with the other's further gauges read on these pairs."""
        pairs = self.followed.pairs
        return replace(self, others=[replace(each, pairs=pairs) for each in other.others])

    def reversed(self) -> "Contrast":
        pairs = [(new, old) for old, new in self.followed.pairs]
        followed, *others = (replace(each, pairs=pairs) for each in (self.followed, *self.others))
        return Contrast(self.new, self.old, followed, others)


def _ranked(reckonings: Sequence[Reckoning]) -> list[Reckoning]:
    return sorted(reckonings, key=lambda each: each.gauge.rank(each.size), reverse=True)


def _is_over(reckonings: Sequence[Reckoning], effort: Effort, seconds: float) -> bool:
    leader, count = _ranked(reckonings)[0], len(reckonings[0].pairs)
    if leader.is_established and (leader.is_precise or seconds > _SECONDS_FOR_PRECISION):
        return True
    if all(each.is_within(effort.negligible) for each in reckonings):
        return True
    if count < effort.least or (count < effort.most and seconds < _PATIENCE):
        return False
    if any(each.is_established for each in reckonings):
        return True
    return count >= _OVERTIME * effort.most or not any(each.is_promising for each in reckonings)


def contrast(
    sampler: Sampler, old: str, new: str, gauges: Sequence[Gauge], effort: Effort
) -> Contrast:
    """The runs are new ones, so that none which led us here is counted as proof."""
    logger.info("Running %s and %s in turns", short(old), short(new))
    sampler.warm_up(old)
    sampler.warm_up(new)
    clock = sampler.observer.clock
    start = told = clock()
    pairs: list[Pair] = []
    while True:
        batch = max(1, len(pairs) // 16)  # each look goes over all pairs
        pairs = pairs + [sampler.run_pair(old, new) for _ in range(batch)]
        each_doubt = effort.allowed_doubt / len(gauges)
        reckonings = [Reckoning(gauge, pairs, each_doubt) for gauge in gauges]
        if _is_over(reckonings, effort, clock() - start):
            break
        if clock() - told > _SECONDS_BETWEEN_NEWS:
            logger.info(
                "Not clear yet after %d pairs; the usual limit is %d", len(pairs), effort.most
            )
            told = clock()
    followed = max(_ranked(reckonings), key=lambda each: (each.is_established, bool(each.values)))
    return Contrast(old, new, followed, [each for each in reckonings if each is not followed])
