"""Blocks as one self-contained page, with no script."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import jinja2

from llama_bisect.quoting import printable, visible
from llama_bisect.reports.document import Block, Plot, excerpt
from llama_bisect.reports.strips import lay_out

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


def to_html(blocks: Iterable[Block]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("llama_bisect.reports", ""),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        printable=printable, visible=visible, excerpt=excerpt, chart=chart, lay_out=lay_out
    )
    named = [(type(block).__name__, block) for block in blocks]
    return environment.get_template("page.html.jinja").render(blocks=named)
