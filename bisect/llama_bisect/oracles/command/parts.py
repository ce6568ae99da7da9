"""The aspects into which a command's output is split."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from llama_bisect.aspects import FAILURE, Aspect, Key, Lines, Weight
from llama_bisect.oracles.command.ties import Generations, by_chance, is_reworded

# Rounding moves a quantised model's vectors by 3%, and a perplexity or a score by less than 1%.
_OF_A_VECTOR, _OF_A_NUMBER, _LEAST_VECTOR = 0.05, 0.01, 8
LINES: Key[Sequence[str]] = Key("lines")
"""The lines of an output that are compared: all but replies, banners and llama.cpp's log."""


@dataclass(frozen=True)
class Said:
    """A part of an output, with what may explain a difference in it."""

    value: Any
    numbers: Sequence[Sequence[float]] = ()
    """Vectors that may differ by rounding. The value then holds all else, such as their lengths."""
    generations: Generations | None = field(default=None, compare=False)
    """Those that the value follows from, if it does."""

    def __bool__(self) -> bool:
        return bool(self.value or self.numbers)


def _error(one: Sequence[float], other: Sequence[float]) -> float:
    """How far apart two vectors are, relative to their size. A few small numbers count as 1."""
    size = max(math.hypot(*one), math.hypot(*other), len(one) < _LEAST_VECTOR)
    return math.dist(one, other) / size if size else 0


@dataclass(frozen=True, eq=False)
class Part(Aspect[Said]):
    given: Aspect[Any] | None = FAILURE
    is_verbatim: bool = False
    """It is a piece of the output as that was printed."""

    def _errors(self, one: Said, other: Said) -> list[tuple[float, float]]:
        """For each vector, its error and the most that rounding makes of that."""
        return [
            (_error(old, new), _OF_A_NUMBER if len(old) < _LEAST_VECTOR else _OF_A_VECTOR)
            for old, new in zip(one.numbers, other.numbers, strict=True)
        ]

    def is_same(self, one: Said, other: Said) -> bool:
        shapes = [list(map(len, said.numbers)) for said in (one, other)]
        if one.value != other.value or shapes[0] != shapes[1]:
            return False
        return all(error <= most for error, most in self._errors(one, other))

    def distance(self, one: Said, other: Said) -> float:
        return max(self._errors(one, other), default=[0])[0] if self.is_same(one, other) else 1

    def _may_follow(self, one: Said, other: Said) -> bool:
        """Another draw, or another wording of the prompt, hardly ever makes a part empty."""
        return self.may_vary or bool(one.value) == bool(other.value)

    def is_slight(self, one: Said, other: Said) -> bool:
        """What follows from a prompt's wording is left to `Rewording`, which weighs less."""
        if self.is_same(one, other) or self.rounding(one, other):
            return True
        return self._may_follow(one, other) and is_reworded(one.generations, other.generations)

    def rounding(self, one: Said, other: Said) -> str:
        if one == other:
            return ""
        if self.is_same(one, other):
            return f"the numbers in {self.name} moved by {self.distance(one, other):.2%}"
        return by_chance(one.generations, other.generations) if self._may_follow(one, other) else ""


class ReliedOn(Part):
    """It is below the substance, but a client can fail on it, whatever its request."""


class Names(Part):
    """Its value is a set."""

    def loses(self, good: Said, bad: Said) -> bool:
        return bool(good.value - bad.value)


class Line(Part):
    def lacks_the_fault(self, value: Said, good: Said, bad: Said) -> bool:
        """If the bad side has lost it, how it changed before that does not matter."""
        return bool(value) and not bad


class Rewording(Part):
    """All that was generated, as far as it changes because the prompt is worded otherwise."""

    def is_slight(self, one: Said, other: Said) -> bool:
        return not is_reworded(one.generations, other.generations)

    def rounding(self, one: Said, other: Said) -> str:
        return ""


@dataclass(frozen=True, eq=False)
class Matches(Part):
    def lacks_the_fault(self, value: Said, good: Said, bad: Said) -> bool:
        return Lines(self.name).lacks_the_fault(value.value, good.value, bad.value)


def generated(name: str) -> Part:
    """Any change rewrites the rest of such a part, so no step can be told to be the one meant."""
    return Part(name, Weight.SUBSTANCE, each_step_counts=True)
