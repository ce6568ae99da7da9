"""What a revision is asked to do, and what it did."""

import enum
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from llama_bisect.aspects import FAILURE, IDS, PIECES, Aspect, Key
from llama_bisect.inputs.cases import Case
from llama_bisect.inputs.flags import as_flags
from llama_bisect.inputs.model import ModelFile
from llama_bisect.inputs.settings import Value
from llama_bisect.quoting import counted, short
from llama_build import Build, Level, Patch, Tree, Untestable, upstream

T = TypeVar("T")


class Outcome(enum.StrEnum):
    OK = "ok"
    CRASH = "crash"
    TIMEOUT = "timeout"
    ERROR = "error"
    """llama.cpp returned an error code."""
    NAN = "nan"
    """The model's output holds NaN or infinity."""
    INCONSISTENT = "inconsistent"
    """The model's output is not that of the same ids when they run fresh and alone."""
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
class Observation:
    """One run of one case: named values, of which those under an `Aspect` are compared."""

    outcome: Outcome
    values: Mapping[Key[Any], Any] = field(default_factory=dict, repr=False)
    signal: str = ""
    """How a crash ended, such as `SIGSEGV` or `exit 1`."""
    detail: str = ""
    summary: str = ""
    """One line for logs. By default it is the failure, or the number of ids."""

    def __post_init__(self) -> None:
        ending = "" if self.ok else f"{self.outcome} {self.signal}".strip()
        if not self.summary:
            failed = ": ".join(filter(None, [ending, self.detail]))
            summary = counted(len(self.ids), "token") if self.ok else failed
            object.__setattr__(self, "summary", summary)
        if self.outcome in SETUP_FAILURES:  # one cause must not pass for another
            cause = upstream.cause_of_refusal(self.detail)
            ending += re.sub(r"\S*/\S*|\d+", "", cause)
        if self.outcome not in NOT_RUN:
            object.__setattr__(self, "values", {FAILURE: ending, **self.values})

    def get(self, key: Key[T]) -> T | None:
        return self.values.get(key)

    @property
    def aspects(self) -> list[Aspect[Any]]:
        return [key for key in self.values if isinstance(key, Aspect)]

    def agrees(self, other: "Observation", aspect: Aspect[Any]) -> bool | None:
        """None if the two cannot be compared in this aspect."""
        if aspect not in self.values or aspect not in other.values:
            return None
        if aspect.given and not self.agrees(other, aspect.given):
            return None
        return aspect.is_same(self.values[aspect], other.values[aspect])

    @property
    def ok(self) -> bool:
        return self.outcome == Outcome.OK

    @property
    def was_tried(self) -> bool:
        """Whether the revision got as far as the case."""
        return self.outcome not in NOT_RUN and self.outcome not in SETUP_FAILURES

    @property
    def failure(self) -> str:
        return self.get(FAILURE) or ""

    @property
    def ids(self) -> tuple[int, ...]:
        return self.get(IDS) or ()

    @property
    def pieces(self) -> tuple[bytes, ...]:
        return tuple(piece or b"" for piece in self.get(PIECES) or ())


@dataclass(frozen=True)
class Probe:
    """One revision's observations, in the order of the cases."""

    results: tuple[Observation, ...]
    level: Level | None = None
    notes: tuple[str, ...] = ()
    model: ModelFile | None = None
    log: str = ""
    """The tool's words, if building or converting failed."""
    recalled: Collection[int] = ()
    """The indexes of the results that may have come from the cache, and so are no new samples."""

    def only(self, indexes: Iterable[int]) -> "Probe":
        return replace(self, results=tuple(self.results[index] for index in indexes))


@dataclass(frozen=True)
class Variant:
    """How a job's flags and variables differ from those that the user gave."""

    dropped: frozenset[str] = frozenset()
    added: str = ""
    variables: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Job:
    subject: str | Tree | Build | None
    """A resolved revision, a tree that is none (such as a graft), a user's own build, or None for
    the work tree.
    """
    cases: Sequence[Case] = ()
    is_repeat: bool = False
    """It must really run, and is never answered from the cache."""
    baselines: Mapping[Case, Observation] = field(default_factory=dict)
    """For an oracle that holds every revision against one: what that one did with each case."""
    backend: str | None = None
    patch: Patch | None = None
    """It is applied on top of the patches that every revision gets."""
    params: Mapping[str, Value] = field(default_factory=dict)
    """They go before the parameters that every revision gets."""
    variant: Variant | None = None
    converter_from: str | None = None
    """The model is converted by this revision, and not by the subject."""
    configured_as: Tree | None = None
    """The build borrows this tree's compiler flags, which makes its result a guess."""
    until: int | None = None
    """The probe stops at this place, which a `Clue` has named, and so its result is a guess."""

    @property
    def name(self) -> str:
        if isinstance(self.subject, Tree):
            return "a trial tree"
        if isinstance(self.subject, Build):
            name = self.subject.origin
        else:
            name = short(self.subject) if self.subject else "the work tree"
        return " ".join([name, *as_flags(self.params)])


@dataclass(frozen=True)
class Needs:
    """What a job asks of its build."""

    programs: Sequence[str] = ()
    model: ModelFile | None = None
    architecture: str = "llama"
    optimise: bool = False
    """The job is so large that a faster tokenizer repays its longer build."""
    inference: bool = False
    for_a_command: bool = False
    """What the job will ask of the build is unknown."""
    headers: bool = True
    """False if only llama.cpp's own programs will use the library."""
    is_timed: bool = False
    reached: frozenset[str] = frozenset()
    """Symbols that a lean build would lack, such as those that earlier ones did."""
    notes: Sequence[str] = ()


@dataclass(frozen=True)
class TensorError:
    """How far a tensor is from the baseline's, relative to its size, given the same inputs."""

    name: str
    layer: int | None
    operation: str
    type: str
    source_types: tuple[str, ...]
    error: float
    rounding: float


@dataclass(frozen=True)
class Departure:
    """Where inside a computation a change begins."""

    first: TensorError | None
    """The first tensor whose error is above rounding. None if they cannot be told apart."""
    path: str
    """How the ids were fed."""
    layers: tuple[TensorError, ...] = ()
    """The last tensor of each layer."""
    remark: str = ""
    statement: str = ""
    saved: Path | None = None
    """The file with that operation, its inputs and both outputs."""
    is_by_bound: bool = True
    """If not, a parameter or the sum of many operations speaks against it, whatever its bound."""
