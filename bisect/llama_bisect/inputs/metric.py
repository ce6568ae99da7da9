"""`--metric`: which number to take from a run."""

import math
import re
from dataclasses import dataclass

from llama_bisect.aspects import Number
from llama_bisect.inputs.bench import LEAST_CHANGE, read_bench
from llama_build import HostError, InputError

_NAMED = ("time", "memory", "bench")


@dataclass(frozen=True)
class Metric:
    text: str
    """`time`, `memory`, `bench`, or a regular expression."""

    def __post_init__(self) -> None:
        if self.text in _NAMED:
            return
        try:
            groups = re.compile(self.text).groups
        except re.error as error:
            raise InputError(f"--metric is not a regular expression: {error}") from error
        if groups != 1:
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
        """Empty if what was printed holds no number."""
        if self.text == "time":
            return {Number("time", unit="s", better=-1, least_change=LEAST_CHANGE): seconds}
        if self.text == "memory":
            if not peak_bytes:
                raise HostError("this system does not tell how much memory a process has used")
            memory = Number("peak memory", unit="MiB", better=-1, least_change=LEAST_CHANGE)
            return {memory: peak_bytes / 2**20}
        if self.text == "bench":
            return read_bench(printed)
        try:
            value = float(re.findall(self.text, printed, re.MULTILINE)[-1])
        except (IndexError, ValueError):
            return {}
        return {Number("the number"): value} if math.isfinite(value) else {}
