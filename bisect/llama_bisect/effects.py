"""How a number, or the rate of an event, differs between two revisions."""

import enum
import math
from dataclasses import dataclass


class Scale(enum.StrEnum):
    RATE = "rate"
    RATIO = "ratio"
    DIFFERENCE = "difference"


def figure(value: float) -> str:
    """Four digits, without an exponent for a large number."""
    return f"{value:.0f}" if 1000 <= abs(value) < 1e15 else f"{value:.4g}"


def as_confidence(chance: float) -> str:
    """Rounded down."""
    return f"{math.floor(chance * 10_000 + 1e-6) / 100:g}%"


@dataclass(frozen=True)
class Effect:
    quantity: str
    scale: Scale
    before: float
    after: float
    pairs: int
    """How often each of the two was run."""
    change: float
    """`after` over `before` for a ratio, and otherwise their difference."""
    interval: tuple[float, float] | None = None
    """Holds the true change with 95% confidence. None for a rate."""
    unit: str = ""
    about: str = ""
    """For a row of `llama-bench`, its model and the settings that set it apart."""

    def worded(self, change: float) -> str:
        if self.scale == Scale.RATIO:
            return f"{change - 1:+.1%}"
        return f"{change:+.4g}"

    @property
    def summary(self) -> str:
        if self.scale == Scale.RATE:
            before, after = (
                f"{round(rate * self.pairs)} of {self.pairs} runs ({rate:.0%})"
                for rate in (self.before, self.after)
            )
            return f"from {before} to {after}"
        course = f"from {figure(self.before)} to {figure(self.after)} {self.unit}".strip()
        return f"{course}: {self.worded(self.change)} ({self.uncertainty})"

    @property
    def uncertainty(self) -> str:
        if not self.interval or math.inf in self.interval:
            return f"too few runs for an interval: {self.pairs} of each"
        low, high = map(self.worded, self.interval)
        return f"95% interval {low} to {high}, from {self.pairs} runs of each"
