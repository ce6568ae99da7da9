"""Blocks as one self-contained page, with no script."""

import math
from collections.abc import Iterable

import jinja2

from llama_bisect.quoting import printable, visible
from llama_bisect.reports.document import Block, Plot

_TOP, _BOTTOM = 10, 210  # the heights of a plot's highest and lowest lines


class _LogarithmicAxis:
    """A plot has a line for each power of ten. Zero and failures get lines of their own."""

    def __init__(self, plot: Plot) -> None:
        numbers = [number for _, value, limit in plot.points for number in (value, limit)]
        powers = [math.log10(number) for number in numbers if 0 < number < math.inf] or [0]
        lowest, highest = math.floor(min(powers)), math.ceil(max(powers))
        self._power_at_zero = lowest - 1
        self.labels = ["0", *(f"{10.0**power:g}" for power in range(lowest, highest + 1))]
        if math.inf in numbers:
            self.labels.append("fails")

    def height_of_line(self, line: float) -> int:
        top_line = len(self.labels) - 1
        return round(_BOTTOM - (_BOTTOM - _TOP) * min(line, top_line) / top_line)

    def height(self, number: float) -> int:
        return self.height_of_line(math.log10(number) - self._power_at_zero if number else 0)


def to_html(blocks: Iterable[Block]) -> str:
    loader = jinja2.PackageLoader("llama_bisect.reports", "")
    jinja = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    jinja.filters.update(printable=printable, visible=visible, axis=_LogarithmicAxis)
    named = [(type(block).__name__, block) for block in blocks]
    return jinja.get_template("page.html.jinja").render(blocks=named)
