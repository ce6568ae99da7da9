"""`--metric`: which number to take from a run."""

import csv
import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from llama_bisect.aspects import Number
from llama_bisect.inputs.files import split_at_objects
from llama_build import HostError, InputError

# Where the linker happens to put code and data moves speed and memory by about this much.
_LEAST_CHANGE = 0.01
_NO_SETTING = re.compile(
    r"test.*|t/s|size|params|model(_(type|size|n_params|filename))?|n_(prompt|gen|depth)|.*_[nt]s"
)
_SPEED = re.compile(r"\d+(\.\d+)?")

Cells = dict[str, str]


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


def _rows(text: str) -> Iterator[Cells]:
    """The rows in every format, with `test`, `t/s` and `model` as today's Markdown has them."""
    for cells in _tables(text, "|", "t/s"):
        test = re.sub(r"(pp|tg) ", r"\1", cells.get("test", ""))  # "pp 512" until May 2024
        yield {"model": "", **cells, "test": test}
    records = list(_tables(text, ",", "avg_ts"))
    for part in split_at_objects(text):
        if isinstance(part, dict) and "avg_ts" in part:
            records.append({key: str(value) for key, value in part.items()})
    for cells in records:
        sizes = {"pp": cells.get("n_prompt", "0"), "tg": cells.get("n_gen", "0")}
        test = "+".join(kind + size for kind, size in sizes.items() if size != "0")
        if (depth := cells.get("n_depth", "0")) != "0":
            test += f" @ d{depth}"
        yield {**cells, "test": test, "t/s": cells["avg_ts"], "model": cells.get("model_type", "")}


def read_bench(text: str) -> dict[Number, float]:
    """Read `llama-bench`'s results, in any era and as Markdown, CSV, JSON or JSON Lines.

    A row is known by its test and its turn, since eras word the other columns differently.
    """
    rows = [(row, speed) for row in _rows(text) if (speed := _SPEED.match(row["t/s"]))]
    columns = dict.fromkeys(name for row, _ in rows for name in row)
    settings = [name for name in columns if not _NO_SETTING.fullmatch(name)]
    varied = [name for name in settings if len({row.get(name) for row, _ in rows}) > 1]
    turns: Counter[str] = Counter()
    speeds = {}
    for row, speed in rows:
        test = row["test"]
        turns[test] += 1
        name = test if turns[test] == 1 else f"{test} #{turns[test]}"
        about = ", ".join([row["model"], *(f"{key}={row[key]}" for key in varied if key in row)])
        number = Number(name, unit="t/s", about=about, better=1, least_change=_LEAST_CHANGE)
        speeds[number] = float(speed[0])
    return speeds


@dataclass(frozen=True)
class Metric:
    text: str
    """`time`, `memory`, `bench`, or a regular expression."""

    def __post_init__(self) -> None:
        try:
            groups = re.compile(self.text).groups
        except re.error as error:
            raise InputError(f"--metric is not a regular expression: {error}") from error
        if groups != 1 and self.text not in ("time", "memory", "bench"):
            raise InputError(
                "--metric takes time, memory, bench, or a regular expression with one group around"
                r" the number, such as 'PPL = ([\d.]+)'"
            )

    @property
    def reads_output(self) -> bool:
        return self.text not in ("time", "memory")

    @property
    def if_missing(self) -> str:
        if self.text == "bench":
            return "it prints no llama-bench results as Markdown, CSV or JSON"
        return "--metric captures no number in what it prints"

    def read(self, seconds: float, peak_bytes: int, printed: str = "") -> dict[Number, float]:
        """The result is empty if what was printed holds no number."""
        if self.text == "time":
            return {Number("time", unit="s", better=-1, least_change=_LEAST_CHANGE): seconds}
        if self.text == "memory":
            if not peak_bytes:
                raise HostError("this system does not tell how much memory a process has used")
            memory = Number("peak memory", unit="MiB", better=-1, least_change=_LEAST_CHANGE)
            return {memory: peak_bytes / 2**20}
        if self.text == "bench":
            return read_bench(printed)
        try:
            value = float(re.findall(self.text, printed, re.MULTILINE)[-1])
        except (IndexError, ValueError):
            return {}
        return {Number("the number"): value} if math.isfinite(value) else {}
