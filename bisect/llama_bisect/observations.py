"""What one revision did with one case."""

import enum
import signal
from dataclasses import dataclass

from llama_bisect.inputs.model import ModelFile
from llama_build import Level


class Outcome(enum.StrEnum):
    OK = "ok"
    CRASH = "crash"
    TIMEOUT = "timeout"
    ERROR = "error"
    """The tokenizer returned an error code."""
    LOAD_ERROR = "load-error"
    CONVERSION_ERROR = "conversion-error"
    UNSUPPORTED = "unsupported"
    """The era cannot meet the request: an override, or a NUL byte in the text."""
    UNTESTABLE = "untestable"
    """It does not build, or a patch does not fit."""


@dataclass(frozen=True, slots=True)
class Observation:
    outcome: Outcome
    ids: tuple[int, ...] = ()
    pieces: tuple[bytes, ...] = ()
    decoded: bytes | None = None
    """What `llama_detokenize` made of the ids, where the era has it."""
    detail: str = ""
    signal: str = ""
    """How a crash ended, such as `SIGSEGV` or `exit 1`."""
    decode_failure: str = ""
    """The ids came back, but turning them into text ended like this."""
    output: bytes | None = None
    status: int | None = None
    """A command's standard output and exit status."""

    @property
    def ok(self) -> bool:
        return self.outcome == Outcome.OK

    @property
    def broke(self) -> bool:
        """Crashed or hung, which a lean build cannot be trusted about."""
        return self.outcome in (Outcome.CRASH, Outcome.TIMEOUT) or bool(self.decode_failure)

    @property
    def summary(self) -> str:
        if not self.ok:
            return ": ".join(filter(None, [f"{self.outcome} {self.signal}".strip(), self.detail]))
        if self.status is not None:
            return f"exit status {self.status}"
        count = f"{len(self.ids)} token" + "s" * (len(self.ids) != 1)
        return count + f", but decoding failed ({self.decode_failure})" * bool(self.decode_failure)


@dataclass(frozen=True)
class Probe:
    """One revision's observations, in the order of the cases."""

    results: tuple[Observation, ...]
    level: Level | None = None
    notes: tuple[str, ...] = ()
    model: ModelFile | None = None
    renders_special: bool = True
    """Whether the era can show control tokens' pieces."""
    log: str = ""
    """The tool's words, if building or converting failed."""

    @classmethod
    def failed(cls, count: int, outcome: Outcome, detail: str, log: str = "") -> "Probe":
        return cls((Observation(outcome, detail=detail),) * count, log=log)


def ending(status: int) -> str:
    """Name a process's status, which is negative for a signal."""
    return signal.Signals(-status).name if -status in set(signal.Signals) else f"exit {status}"
