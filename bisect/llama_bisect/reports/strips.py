"""Where samples lie along their axis, as a share of its length."""

import statistics
from dataclasses import dataclass

from llama_bisect.effects import figure
from llama_bisect.quoting import counted
from llama_bisect.reports.document import Samples

_OUTLIERS = 0.02  # at each end; they are drawn on the edge, so that the rest has room


@dataclass(frozen=True)
class Line:
    label: str
    places: list[float]
    """Empty for a rate."""
    middle: float
    """The place of the median, or of the rate."""
    caption: str
    is_good: bool


@dataclass(frozen=True)
class Layout:
    low: str
    high: str
    lines: list[Line]


def _rates(samples: Samples) -> Layout:
    lines = []
    for strip in samples.strips:
        events, runs = round(sum(strip.values)), len(strip.values)
        lines.append(Line(strip.label, [], events / runs, f"{events} of {runs}", strip.is_good))
    return Layout("0%", "100%", lines)


def lay_out(samples: Samples) -> Layout:
    if samples.are_events:
        return _rates(samples)
    values = sorted(value for strip in samples.strips for value in strip.values)
    medians = [statistics.median(strip.values) for strip in samples.strips]
    cut = int(_OUTLIERS * len(values))
    low, high = min(values[cut], *medians), max(values[-1 - cut], *medians)

    def place(value: float) -> float:
        return min(1, max(0, (value - low) / (high - low))) if high > low else 0.5

    lines = []
    for strip, median in zip(samples.strips, medians, strict=True):
        caption = f"{figure(median)} ({counted(len(strip.values), 'run')})"
        places = list(map(place, strip.values))
        lines.append(Line(strip.label, places, place(median), caption, strip.is_good))
    return Layout(figure(low), figure(high), lines)
