"""Blocks on a terminal. All text goes in as `Text`, so none of it is taken for markup."""

import math
from collections import Counter
from collections.abc import Iterable

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from llama_bisect.quoting import printable, quoted
from llama_bisect.reports.align import Token
from llama_bisect.reports.document import (
    Block,
    Code,
    Facts,
    Heading,
    Paragraph,
    Samples,
    Table,
    Tokens,
    excerpt,
)
from llama_bisect.reports.strips import Line, lay_out

_MOST_ROWS, _MOST_TOKENS = 40, 16
_AXIS = 40  # characters
_DIFF_STYLES = {"+": "green", "-": "red"}


def _table(header: Iterable[str]) -> RichTable:
    table = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for name in header:
        table.add_column(Text(printable(name)), overflow="fold")
    return table


def _cell(tokens: tuple[Token, ...]) -> Text:
    lines = [
        f"{token:>6} {'?' if piece is None else quoted(piece)}"
        for token, piece in tokens[:_MOST_TOKENS]
    ]
    if len(tokens) > _MOST_TOKENS:
        lines.append(f"       … {len(tokens) - _MOST_TOKENS} more")
    return Text("\n".join(lines))


def _tokens(block: Tokens) -> RichTable:
    table = _table(["", *block.names])
    for row in excerpt(block.rows, _MOST_ROWS if len(block.names) > 1 else 10 * _MOST_ROWS):
        if isinstance(row, int):
            table.add_row("", Text(f"       … {row} more rows", "dim"))
        elif row.differs:
            table.add_row("≠", *map(_cell, row.cells), style="yellow")
        else:
            table.add_row("", *map(_cell, row.cells))
    return table


def _drawn(line: Line, is_bar: bool) -> Text:
    """A dot for a run, a colon for several, and a stroke for the median."""

    def column(place: float) -> int:
        return round(place * (_AXIS - 1))

    counts = Counter(map(column, line.places))
    marks = [" .:"[min(2, counts[at])] for at in range(_AXIS)]
    marks[column(line.middle)] = "|"
    drawing = "#" * math.ceil(line.middle * _AXIS) if is_bar else "".join(marks)
    return Text(drawing, "green" if line.is_good else "yellow")


def _samples(block: Samples) -> RichTable:
    layout = lay_out(block)
    axis = layout.low + layout.high.rjust(_AXIS - len(layout.low))
    table = _table(["Revision", axis, block.quantity])
    for line in layout.lines:
        table.add_row(Text(printable(line.label)), _drawn(line, block.are_events), line.caption)
    return table


def show(blocks: Iterable[Block], console: Console) -> None:
    def line(*parts: str | tuple[str, str]) -> None:
        console.print(Text.assemble(*parts), soft_wrap=True)

    for block in blocks:
        if isinstance(block, Heading):
            line("\n", (printable(block.text), "bold cyan"))
        elif isinstance(block, Paragraph):
            line((printable(block.text), "bold" if block.strong else ""))
        elif isinstance(block, Facts):
            width = max((len(printable(name)) for name, _ in block.items), default=0)
            for name, value in block.items:
                line((f"  {printable(name):<{width}}  ", "dim"), printable(value))
        elif isinstance(block, Code):
            styles = _DIFF_STYLES if block.language == "diff" else {}
            for text in block.text.split("\n"):
                line("  ", (printable(text), styles.get(text[:1], "")))
        elif isinstance(block, Table):
            table = _table(block.header)
            for row in block.rows:
                table.add_row(*(Text(printable(cell)) for cell in row))
            console.print(table)
        elif isinstance(block, Samples):
            console.print("", _samples(block))
        elif isinstance(block, Tokens):
            console.print("", _tokens(block), "")
