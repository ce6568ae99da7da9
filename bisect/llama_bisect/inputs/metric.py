"""`--metric`: which number to take from a run."""

import math
import re
from dataclasses import dataclass

from llama_bisect.inputs.bench import read_bench
from llama_bisect.observations import Reading
from llama_build import HostError, InputError

_NAMED = ("time", "memory", "bench")
# Where the linker happens to put code and data moves speed and memory by about this much.
_LEAST_MEASURED_CHANGE = 0.01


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
    def least_change(self) -> float:
        """A smaller relative change is none."""
        return _LEAST_MEASURED_CHANGE if self.text in _NAMED else 0

    @property
    def if_missing(self) -> str:
        if self.text == "bench":
            return "it prints no llama-bench results as Markdown, CSV or JSON"
        return "--metric captures no number in what it prints"

    def is_better(self, value: float, other: float) -> bool:
        """False for a regular expression, of whose number nothing is known."""
        if self.text == "bench":
            return value > other
        return self.text in _NAMED and value < other

    def read(self, seconds: float, peak_bytes: int, printed: str = "") -> tuple[Reading, ...]:
        """Empty if what was printed holds no number."""
        if self.text == "time":
            return (Reading("time", seconds, "s"),)
        if self.text == "memory":
            if not peak_bytes:
                raise HostError("this system does not tell how much memory a process has used")
            return (Reading("peak memory", peak_bytes / 2**20, "MiB"),)
        if self.text == "bench":
            return read_bench(printed)
        try:
            value = float(re.findall(self.text, printed, re.MULTILINE)[-1])
        except (IndexError, ValueError):
            return ()
        return (Reading("the number", value),) if math.isfinite(value) else ()
