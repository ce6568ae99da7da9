"""What one revision did with one case."""

import enum
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from llama_bisect.facts import Facts
from llama_bisect.inputs.model import ModelFile
from llama_bisect.quoting import counted
from llama_build import Level, Untestable


class Outcome(enum.StrEnum):
    OK = "ok"
    CRASH = "crash"
    TIMEOUT = "timeout"
    ERROR = "error"
    """llama.cpp returned an error code."""
    NAN = "nan"
    """The model's output holds NaN or infinity."""
    LOAD_ERROR = "load-error"
    CONVERSION_ERROR = "conversion-error"
    UNSUPPORTED = "unsupported"
    """The era cannot meet the request: an override, or a NUL byte in the text."""
    UNTESTABLE = "untestable"
    """It does not build, or a patch does not fit."""


SETUP_FAILURES = frozenset({Outcome.LOAD_ERROR, Outcome.CONVERSION_ERROR})
NOT_RUN = frozenset({Outcome.UNTESTABLE, Outcome.UNSUPPORTED})


class ConversionFailed(Untestable):
    """A revision's converter did not make a model."""


@dataclass(frozen=True, slots=True)
class Candidate:
    id: int
    piece: bytes
    probability: float


@dataclass(frozen=True, slots=True)
class Inference:
    """What a model computed, held against the baseline: the first revision that ran the case."""

    group: int
    """Shared by outputs that differ by no more than the allowance. The baseline's is 0."""
    bits: str
    """A digest of the logits or vectors."""
    divergences: tuple[tuple[str, float], ...]
    """From the baseline, for each way of feeding the ids."""
    allowance: float
    rounding: float | None
    """The model's own. None if the user gave a tolerance."""
    is_identical: bool
    steps: tuple[tuple[Candidate, ...], ...] = ()
    """The likeliest tokens at each step of its own generation. The first was taken."""
    vector: tuple[float, ...] = ()
    """The start of an embedding."""

    @property
    def divergence(self) -> float:
        return max(value for _, value in self.divergences)

    @property
    def agreement(self) -> str:
        if self.is_identical:
            return "identical"
        return "rounding" if self.allowance and self.divergence <= self.allowance else "different"

    @property
    def summary(self) -> str:
        if self.is_identical:
            return "the baseline's bits"
        verdict = "within" if self.agreement == "rounding" else "beyond"
        return f"divergence {self.divergence:.2g}, {verdict} the allowance"


@dataclass(frozen=True, slots=True)
class Reading:
    """A number that one run gave."""

    name: str
    value: float
    unit: str = ""
    about: str = ""


@dataclass(frozen=True, slots=True)
class Observation:
    outcome: Outcome
    ids: tuple[int, ...] = ()
    pieces: tuple[bytes, ...] = ()
    decoded: bytes | None = None
    """What `llama_detokenize` made of the ids, where the era has it. For a chat, the prompt."""
    detail: str = ""
    signal: str = ""
    """How a crash ended, such as `SIGSEGV` or `exit 1`."""
    decode_failure: str = ""
    """The ids came back, but turning them into text ended like this."""
    output: bytes | None = None
    status: int | None = None
    """A command's standard output and exit status."""
    inference: Inference | None = None
    probe: str = field(default="", compare=False)
    """Lets an oracle find the run that gave this."""
    readings: tuple[Reading, ...] = ()
    """Under a metric. Such a run keeps no answer."""
    log: str = field(default="", compare=False)
    """The last words of a server that died."""
    facts: Facts = field(default=(), repr=False)
    """For the case that is the vocabulary."""
    own_answer: "Observation | None" = None
    """For a reference: what the model's own file gives, if that is something else."""

    @property
    def ok(self) -> bool:
        return self.outcome == Outcome.OK

    @property
    def was_tried(self) -> bool:
        """The revision got as far as the case."""
        return self.outcome not in NOT_RUN and self.outcome not in SETUP_FAILURES

    @property
    def broke(self) -> bool:
        """Crashed or hung, which a lean build cannot be trusted about."""
        return self.outcome in (Outcome.CRASH, Outcome.TIMEOUT) or bool(self.decode_failure)

    @property
    def summary(self) -> str:
        if not self.ok:
            return ": ".join(filter(None, [f"{self.outcome} {self.signal}".strip(), self.detail]))
        if self.facts:
            return "the vocabulary was read"
        if self.readings:
            return ", ".join(f"{r.name} {r.value:.4g} {r.unit}".strip() for r in self.readings)
        if self.status is not None:
            return f"exit status {self.status}"
        if self.inference:
            return self.inference.summary
        count = counted(len(self.ids), "token")
        if self.decode_failure:
            return f"{count}, but decoding failed ({self.decode_failure})"
        return count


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

    def only(self, indexes: Iterable[int]) -> "Probe":
        """The same with only some of the cases."""
        return replace(self, results=tuple(self.results[index] for index in indexes))
