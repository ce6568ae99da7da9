"""Read `llama-bench`'s results, in any era and as Markdown, CSV, JSON or JSON Lines."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from llama_bisect.aspects import Number
from llama_bisect.inputs.embedded_json import split_at_objects

# Where the linker happens to put code and data moves speed and memory by about this much.
LEAST_CHANGE = 0.01
_NO_SETTING = re.compile(
    r"test.*|t/s|size|params|model(_(type|size|n_params|filename))?|n_(prompt|gen|depth)|.*_[nt]s"
)
_SPEED = re.compile(r"\d+(\.\d+)?")

Cells = dict[str, str]


@dataclass(frozen=True)
class _Row:
    test: str
    speed: str
    model: str
    cells: Cells


def _tables(text: str, separator: str, speed_column: str) -> Iterator[Cells]:
    header: list[str] = []
    for line in text.splitlines():
        if separator not in line or len(line) > csv.field_size_limit():
            continue
        cells = [cell.strip() for cell in next(csv.reader([line], delimiter=separator))]
        if speed_column in cells:
            header = cells
        elif len(cells) == len(header):
            yield dict(zip(header, cells, strict=True))


def _test_name(cells: Cells) -> str:
    """As the Markdown has it."""
    sizes = {"pp": cells.get("n_prompt", "0"), "tg": cells.get("n_gen", "0")}
    name = "+".join(kind + size for kind, size in sizes.items() if size != "0")
    depth = cells.get("n_depth", "0")
    return name if depth == "0" else f"{name} @ d{depth}"


def _rows(text: str) -> Iterator[_Row]:
    for cells in _tables(text, "|", "t/s"):
        test = re.sub(r"(pp|tg) ", r"\1", cells.get("test", ""))  # "pp 512" until May 2024
        yield _Row(test, cells["t/s"], cells.get("model", ""), cells)
    records = list(_tables(text, ",", "avg_ts"))
    for part in split_at_objects(text):
        if isinstance(part, dict) and "avg_ts" in part:
            records.append({key: str(value) for key, value in part.items()})
    for cells in records:
        yield _Row(_test_name(cells), cells["avg_ts"], cells.get("model_type", ""), cells)


def read_bench(text: str) -> dict[Number, float]:
    """A row is known by its test and its turn, since eras word the other columns differently."""
    rows = [(row, speed) for row in _rows(text) if (speed := _SPEED.match(row.speed))]
    columns = dict.fromkeys(name for row, _ in rows for name in row.cells)
    settings = [name for name in columns if not _NO_SETTING.fullmatch(name)]
    varied = [name for name in settings if len({row.cells.get(name) for row, _ in rows}) > 1]
    turns: Counter[str] = Counter()
    speeds = {}
    for row, speed in rows:
        turns[row.test] += 1
        name = row.test if turns[row.test] == 1 else f"{row.test} #{turns[row.test]}"
        chosen = [f"{column}={row.cells[column]}" for column in varied if column in row.cells]
        about = ", ".join([row.model, *chosen])
        number = Number(name, unit="t/s", about=about, better=1, least_change=LEAST_CHANGE)
        speeds[number] = float(speed[0])
    return speeds
