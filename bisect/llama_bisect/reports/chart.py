"""Where the parts of a plot lie in its picture."""

import math
from dataclasses import dataclass

from llama_bisect.reports.document import Plot

_WIDTH, _HEIGHT, _LEFT, _TOP, _BOTTOM = 900, 290, 60, 10, 210
_MOST_LABELS = 45


@dataclass(frozen=True)
class Dot:
    label: str
    value: str
    x: int
    y: int
    limit: int
    is_above: bool
    is_labelled: bool


@dataclass(frozen=True)
class Chart:
    ticks: list[tuple[str, int]]
    dots: list[Dot]
    width: int = _WIDTH
    height: int = _HEIGHT
    left: int = _LEFT
    bottom: int = _BOTTOM


def _scale(plot: Plot) -> tuple[int, list[str]]:
    """The lowest line's power of ten, and each line's label. Zero and failures get their own."""
    numbers = [number for _, value, limit in plot.points for number in (value, limit)]
    powers = [math.log10(number) for number in numbers if 0 < number < math.inf] or [0]
    lowest, highest = math.floor(min(powers)), math.ceil(max(powers))
    labels = ["0", *(f"{10.0**power:g}" for power in range(lowest, highest + 1))]
    if math.inf in numbers:
        labels.append("fails")
    return lowest - 1, labels


def chart(plot: Plot) -> Chart:
    lowest, labels = _scale(plot)
    top_line = len(labels) - 1

    def height_of_line(line: float) -> int:
        return round(_BOTTOM - (_BOTTOM - _TOP) * min(line, top_line) / top_line)

    def height(number: float) -> int:
        return height_of_line(math.log10(number) - lowest if number else 0)

    spacing = (_WIDTH - _LEFT) / len(plot.points)
    label_every = math.ceil(len(plot.points) / _MOST_LABELS)
    dots = [
        Dot(
            label=label,
            value=f"{value:.2g}",
            x=round(_LEFT + spacing * (index + 0.5)),
            y=height(value),
            limit=height(limit),
            is_above=value > limit,
            is_labelled=index % label_every == 0,
        )
        for index, (label, value, limit) in enumerate(plot.points)
    ]
    return Chart([(label, height_of_line(line)) for line, label in enumerate(labels)], dots)
