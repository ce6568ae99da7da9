"""The blocks that reports are made of. Every string in them is plain text, not yet escaped."""

from dataclasses import dataclass

from llama_bisect.reports.align import Alignment, Row


@dataclass(frozen=True)
class Heading:
    text: str


@dataclass(frozen=True)
class Paragraph:
    text: str
    strong: bool = False


@dataclass(frozen=True)
class Facts:
    items: list[tuple[str, str]]


@dataclass(frozen=True)
class Code:
    text: str
    language: str = ""
    exact: bool = False
    """It is a prompt or source code, so a published report must not rewrite what looks private."""


@dataclass(frozen=True)
class Table:
    header: list[str]
    rows: list[list[str]]
    literal: int | None = None
    """The column that holds users' text, in which every space counts."""


@dataclass(frozen=True)
class Tokens:
    names: list[str]
    rows: Alignment


@dataclass(frozen=True)
class Grid:
    """Cases by revision. Within a row, equal numbers are equal behaviour."""

    names: list[str]
    rows: list[tuple[str, list[int]]]


@dataclass(frozen=True)
class Plot:
    """Values on a logarithmic scale, each beside the limit that it is held against."""

    title: str
    quantity: str
    limit_name: str
    points: list[tuple[str, float, float]]
    """A label, a value and its limit. The value is infinite for a failure."""


@dataclass(frozen=True)
class Strip:
    label: str
    values: tuple[float, ...]
    is_good: bool


@dataclass(frozen=True)
class Samples:
    """Every run's value, by revision."""

    quantity: str
    are_events: bool
    """The values are 1 and 0."""
    strips: list[Strip]


Block = Heading | Paragraph | Facts | Code | Table | Tokens | Grid | Plot | Samples


def excerpt(rows: Alignment, most: int, context: int = 2) -> list[Row | int]:
    """Up to about `most` rows, favouring differences. A number stands for rows left out."""
    keep: set[int] = set()
    if len(rows) > most:
        for index, row in enumerate(rows):
            if len(keep) >= most:
                break
            if row.differs:
                keep.update(range(max(0, index - context), min(len(rows), index + context + 1)))
    shown: list[Row | int] = []
    at = 0
    for index in sorted(keep) or range(min(len(rows), most)):
        shown += [index - at, rows[index]] if index > at else [rows[index]]
        at = index + 1
    if at < len(rows):
        shown.append(len(rows) - at)
    return shown
