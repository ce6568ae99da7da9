"""Where on a line is a change, if each run only hints at its side?

A run is a hit at one rate before the change, and at another from it on. Neither rate is known.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

from llama_bisect.search.paired import log_chance
from llama_bisect.search.priors import choose


class Tally(NamedTuple):
    hits: int = 0
    misses: int = 0

    def plus(self, other: "Tally") -> "Tally":
        return Tally(self.hits + other.hits, self.misses + other.misses)

    @property
    def rate(self) -> float:
        return (self.hits + 0.5) / (self.hits + self.misses + 1)


@dataclass(frozen=True)
class Stretch:
    """The change comes after `start`, and no later than `end`. Both are places on the line."""

    start: int
    end: int
    chance: float


@dataclass(frozen=True)
class Prices:
    """What a run and a build cost, in seconds."""

    run: float
    build: float


def _entropy(chance: float) -> float:
    if not 0 < chance < 1:
        return 0.0
    return -chance * math.log2(chance) - (1 - chance) * math.log2(1 - chance)


class Posterior:
    """`before` and `after` are runs that are known to be of the line's first and last behaviour."""

    def __init__(
        self, line: Sequence[str], weights: Mapping[str, float], before: Tally, after: Tally
    ) -> None:
        self._line, self._weights = line, weights
        self._place = {revision: place for place, revision in enumerate(line)}
        self._prior_below = [0.0, *accumulate(weights[revision] for revision in line[1:])]
        self._tallies = {0: before, len(line) - 1: after}
        self._tried = set(self._tallies)
        self._to_build: dict[tuple[int, int], int] = {}
        self._update()

    def record(self, revision: str, is_hit: bool) -> None:
        place = self._try(revision)
        self._tallies[place] = self._tallies.get(place, Tally()).plus(Tally(is_hit, not is_hit))
        self._update()

    def skip(self, revision: str) -> None:
        self._tallies.pop(self._try(revision), None)
        self._update()

    def _try(self, revision: str) -> int:
        place = self._place[revision]
        if place not in self._tried:
            self._tried.add(place)
            self._to_build.clear()
        return place

    def _update(self) -> None:
        """The runs cannot tell apart the places between two revisions that have been run."""
        places = sorted(self._tallies)
        tallies = [self._tallies[place] for place in places]
        befores = list(accumulate(tallies[:-1], Tally.plus))
        afters = list(accumulate(reversed(tallies[1:]), Tally.plus))[::-1]
        bounds = list(pairwise(places))
        logs = [
            math.log(self._prior(*bound)) + log_chance(*before) + log_chance(*after)
            for bound, before, after in zip(bounds, befores, afters, strict=True)
        ]
        highest = max(logs)
        odds = [math.exp(log - highest) for log in logs]
        total, best = sum(odds), logs.index(highest)
        self._stretches = [
            Stretch(*bound, odd / total) for bound, odd in zip(bounds, odds, strict=True)
        ]
        self.likeliest = self._stretches[best]
        self.sides = befores[best], afters[best]
        """All runs, as the likeliest stretch divides them."""

    def _prior(self, start: int, end: int) -> float:
        return self._prior_below[end] - self._prior_below[start]

    def _chance_up_to(self, place: int) -> float:
        """That the revision there is past the change."""
        chance = 0.0
        for stretch in self._stretches:
            if stretch.start < place:
                share = self._prior(stretch.start, min(place, stretch.end))
                chance += stretch.chance * share / self._prior(stretch.start, stretch.end)
        return chance

    def is_certain(self, allowed_doubt: float) -> bool:
        """Whether the likeliest stretch is likely enough, and holds nothing more to try."""
        best = self.likeliest
        is_likely = best.chance >= 1 - allowed_doubt
        return is_likely and self._tried.issuperset(range(best.start, best.end))

    def likely_range(self, allowed_doubt: float) -> Stretch:
        """What remains when the unlikeliest stretches are dropped from both ends."""
        kept, dropped = list(self._stretches), 0.0
        while len(kept) > 1:
            outer = min(0, -1, key=lambda end: kept[end].chance)
            if dropped + kept[outer].chance > allowed_doubt:
                break
            dropped += kept.pop(outer).chance
        return Stretch(kept[0].start, kept[-1].end, 1 - dropped)

    def choose_next(self, prices: Prices, built: Collection[str]) -> str:
        """The revision that tells most for each second. Ask only while `is_certain` is false."""
        worth = {}
        chances = accumulate(stretch.chance for stretch in self._stretches[:-1])
        for stretch, chance in zip(self._stretches, chances, strict=False):
            worth[stretch.end] = self._bits_of_a_run(chance) / prices.run
        if (place := self._new_place(built)) is not None:
            # A build is paid for once, and is then run until its side is known.
            chance = self._chance_up_to(place)
            bits, bits_of_a_run = _entropy(chance), self._bits_of_a_run(chance)
            building = 0 if self._line[place] in built else prices.build
            running = prices.run * bits / bits_of_a_run if bits_of_a_run > 0 else math.inf
            worth = {place: bits / (building + running), **worth}
        runs = {place: sum(tally) for place, tally in self._tallies.items()}
        best, end = max(worth, key=worth.__getitem__), min(0, max(runs), key=runs.__getitem__)
        # Beyond some point, a revision's side is in doubt only because the ends' own rates are.
        return self._line[end if runs.get(best, 0) > 4 * runs[end] else best]

    def _bits_of_a_run(self, chance_past: float) -> float:
        before, after = (side.rate for side in self.sides)
        noise = chance_past * _entropy(after) + (1 - chance_past) * _entropy(before)
        return _entropy(chance_past * after + (1 - chance_past) * before) - noise

    def _new_place(self, built: Collection[str]) -> int | None:
        """What the exact search would test, in the likeliest stretch that has anything to test."""
        for stretch in sorted(self._stretches, key=lambda stretch: -stretch.chance):
            bounds = stretch.start, stretch.end
            if not self._tried.issuperset(range(*bounds)):
                if bounds not in self._to_build:
                    self._to_build[bounds] = self._middle(*bounds, built)
                return self._to_build[bounds]
        return None

    def _middle(self, start: int, end: int, built: Collection[str]) -> int:
        tried = dict.fromkeys(self._line[place] for place in self._tried)
        [revision] = choose(self._line[start : end + 1], tried, self._weights, built)
        return self._place[revision]
