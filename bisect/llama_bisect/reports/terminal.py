"""Blocks on a terminal. All text goes in as `Text`, so none of it is taken for markup."""

import math
from collections import Counter
from collections.abc import Iterable

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from llama_bisect.quoting import printable, quoted
from llama_bisect.reports import document
from llama_bisect.reports.align import Token

_MOST_ROWS, _MOST_TOKENS = 40, 16
_AXIS = 40  # characters
_DIFF_STYLES = {"+": "green", "-": "red"}


def _table(header: Iterable[str]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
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


def _tokens(block: document.Tokens) -> Table:
    table = _table(["", *block.names])
    for row in block.rows.excerpt(_MOST_ROWS):
        if isinstance(row, int):
            table.add_row("", Text(f"       … {row} more rows", "dim"))
        else:
            mark, style = ("≠", "yellow") if row.differs else ("", None)
            table.add_row(mark, *map(_cell, row.cells), style=style)
    return table


def _drawn(strip: document.Strip) -> str:
    """Draw a rate as a bar. Otherwise a dot is a run, a colon several, and a stroke the median."""
    if not strip.places:
        return "#" * math.ceil(strip.middle * _AXIS)
    counts = Counter(round(place * (_AXIS - 1)) for place in strip.places)
    marks = [" .:"[min(2, counts[at])] for at in range(_AXIS)]
    marks[round(strip.middle * (_AXIS - 1))] = "|"
    return "".join(marks)


def _samples(block: document.Samples) -> Table:
    axis = block.low + block.high.rjust(_AXIS - len(block.low))
    table = _table(["Revision", axis, block.quantity])
    for strip in block.strips:
        drawing = Text(_drawn(strip), "green" if strip.is_good else "yellow")
        table.add_row(Text(printable(strip.label)), drawing, strip.caption)
    return table


def show(blocks: Iterable[document.Block], console: Console) -> None:
    def line(*parts: str | tuple[str, str]) -> None:
        console.print(Text.assemble(*parts), soft_wrap=True)

    for block in blocks:
        match block:
            case document.Heading(text):
                line("\n", (printable(text), "bold cyan"))
            case document.Paragraph(text, strong):
                line((printable(text), "bold" if strong else ""))
            case document.Facts(items):
                width = max((len(printable(name)) for name, _ in items), default=0)
                for name, value in items:
                    line((f"  {printable(name):<{width}}  ", "dim"), printable(value))
            case document.Code(brief=""):
                pass
            case document.Code(code, language, brief=brief):
                styles = _DIFF_STYLES if language == "diff" else {}
                for text in (brief or code).split("\n"):
                    line("  ", (printable(text), styles.get(text[:1], "")))
            case document.Table(header, rows, marked=marked):
                table = _table(header)
                for at, row in enumerate(rows):
                    style = "yellow" if at in marked else None
                    table.add_row(*(Text(printable(cell)) for cell in row), style=style)
                console.print(table)
            case document.Matrix():
                show([block.as_table()], console)
            case document.Samples():
                console.print("", _samples(block))
            case document.Tokens():
                console.print("", _tokens(block), "")
