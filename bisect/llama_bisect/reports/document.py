"""The blocks that reports are made of. Every string in them is plain text, not yet escaped."""

from dataclasses import dataclass

from llama_bisect.reports.align import Alignment


@dataclass(frozen=True)
class Heading:
    text: str
    anchor: str = ""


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
    """A published report must not rewrite a prompt or source code, however private it looks."""
    brief: str | None = None
    """What a terminal shows in place of the text."""
    preamble: str = ""
    """In a published report this goes in front of the text, and is exact."""


@dataclass(frozen=True)
class Table:
    header: list[str]
    rows: list[list[str]]
    literal: int | None = None
    """The column that holds users' text, in which every space counts."""
    marked: tuple[int, ...] = ()
    """The rows that matter most."""


@dataclass(frozen=True)
class Tokens:
    names: list[str]
    rows: Alignment


@dataclass(frozen=True)
class Grid:
    """Cases by revision. Within a row, equal numbers are equal behaviour."""

    names: list[str]
    rows: list[tuple[str, list[int]]]

    def as_table(self) -> Table:
        rows = [[case, *(str(number + 1) for number in row)] for case, row in self.rows]
        return Table(["Case", *self.names], rows, literal=0)


@dataclass(frozen=True)
class Cell:
    text: str
    anchor: str = ""
    """That of the heading which tells what differs here, if anything does."""


@dataclass(frozen=True)
class Matrix:
    header: list[str]
    rows: list[tuple[str, list[Cell]]]

    def as_table(self) -> Table:
        return Table(self.header, [[name, *(it.text for it in row)] for name, row in self.rows])


@dataclass(frozen=True)
class Plot:
    """Values on a logarithmic scale, each beside the limit that it is held against."""

    title: str
    quantity: str
    limit_name: str
    points: list[tuple[str, float, float]]
    """A label, a value and its limit. The value is infinite for a failure."""

    def as_table(self) -> Table:
        rows = [[label, f"{value:.2g}", f"{limit:.2g}"] for label, value, limit in self.points]
        return Table([self.title, self.quantity, self.limit_name], rows)


@dataclass(frozen=True)
class Strip:
    """One revision's runs, placed on an axis from 0 to 1. `middle` is their median or rate."""

    label: str
    is_good: bool
    caption: str
    middle: float
    places: list[float]


@dataclass(frozen=True)
class Samples:
    """Runs by revision, between the ends `low` and `high`. A rate's strips have no places."""

    quantity: str
    low: str
    high: str
    strips: list[Strip]

    def as_table(self) -> Table:
        return Table(["Revision", self.quantity], [[it.label, it.caption] for it in self.strips])


Block = Heading | Paragraph | Facts | Code | Table | Tokens | Grid | Matrix | Plot | Samples
