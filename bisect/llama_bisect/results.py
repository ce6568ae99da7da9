"""What the commands return."""

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from llama_bisect.aspects import Weight
from llama_bisect.inputs.cases import Case
from llama_bisect.observations import Departure, Observation, Probe
from llama_bisect.quoting import short
from llama_build import Level, Revision
from llama_build.hunks import Hunk
from llama_build.upstream import UPSTREAM


class Status(enum.StrEnum):
    FOUND = "found"
    RANGE = "range"
    SEVERAL = "several"
    NO_CHANGE = "no-change"
    ROUNDING = "rounding"
    NEVER_RIGHT = "never-right"
    SWAPPED = "swapped"
    GOOD_FAILS = "good-fails"
    MODEL_TOO_NEW = "model-too-new"
    UNTESTABLE = "untestable"
    UNSTABLE = "unstable"


@dataclass(kw_only=True)
class Result:
    notes: list[str] = field(default_factory=list)
    versions: dict[str, str] = field(default_factory=dict)
    stats: dict[str, float] = field(default_factory=dict)
    proven: bool = True
    """False if it rests on lean builds, or on other binaries than those that were asked about."""


@dataclass(frozen=True)
class Column:
    name: str
    probe: Probe
    revision: Revision | None = None


@dataclass(kw_only=True)
class Comparison(Result):
    cases: list[Case]
    columns: list[Column]
    differing: list[int] = field(default_factory=list)
    """For `compare`, the cases on which not all columns agree."""
    was_compared: bool = True
    """False if the columns agree only because the last one gave nothing to compare."""


class Tokenization(Comparison):
    @property
    def results(self) -> tuple[Observation, ...]:
        return self.columns[-1].probe.results


@dataclass(kw_only=True)
class Check(Comparison):
    """The cases that failed, if any did."""

    verdict: str
    """`good`, `bad` or `skip`."""


@dataclass(frozen=True)
class Replayed:
    name: str
    before: float | None = None
    after: float | None = None
    """The relative errors of its result against the two saved outputs."""
    failure: str = ""

    @property
    def like(self) -> str | None:
        """`before` or `after`, if it is much nearer to one of them, and else `neither`."""
        if self.before is None or self.after is None:
            return None
        if min(self.before, self.after) * 2 >= max(self.before, self.after):
            return "neither"
        return "before" if self.before < self.after else "after"


@dataclass(kw_only=True)
class Replay(Result):
    finding: str = ""
    revisions: list[Replayed] = field(default_factory=list)


class Scale(enum.StrEnum):
    RATE = "rate"
    RATIO = "ratio"
    DIFFERENCE = "difference"


def figure(value: float) -> str:
    """Four digits, without an exponent for a large number."""
    return f"{value:.0f}" if 1000 <= abs(value) < 1e15 else f"{value:.4g}"


def as_confidence(chance: float) -> str:
    """Rounded down."""
    return f"{math.floor(chance * 10_000 + 1e-6) / 100:g}%"


@dataclass(frozen=True)
class Effect:
    """How a number, or the rate of an event, differs between two revisions."""

    quantity: str
    scale: Scale
    before: float
    after: float
    pairs: int
    """How often each of the two was run."""
    change: float
    """`after` over `before` for a ratio, and otherwise their difference."""
    interval: tuple[float, float] | None = None
    """Holds the true change with 95% confidence. None for a rate."""
    unit: str = ""
    about: str = ""
    """For a row of `llama-bench`, its model and the settings that set it apart."""

    def worded(self, change: float) -> str:
        if self.scale == Scale.RATIO:
            return f"{change - 1:+.1%}"
        return f"{change:+.4g}"

    @property
    def summary(self) -> str:
        if self.scale == Scale.RATE:
            before, after = (
                f"{round(rate * self.pairs)} of {self.pairs} runs ({rate:.0%})"
                for rate in (self.before, self.after)
            )
            return f"from {before} to {after}"
        course = f"from {figure(self.before)} to {figure(self.after)} {self.unit}".strip()
        return f"{course}: {self.worded(self.change)} ({self.uncertainty})"

    @property
    def uncertainty(self) -> str:
        if not self.interval or math.inf in self.interval:
            return f"from {self.pairs} runs of each, too few for an interval"
        low, high = map(self.worded, self.interval)
        return f"95% interval {low} to {high}, from {self.pairs} runs of each"


@dataclass
class Example:
    case: Case
    before: Observation
    after: Observation


@dataclass
class Explanation(Example):
    """Its case is the smallest input that was found to show the change."""

    hunks: list[Hunk] = field(default_factory=list)
    """Applied to the parent, these give the new behaviour."""
    total_hunks: int = 0
    complete: bool = True
    """False if the budget ran out, so that fewer hunks might do."""
    departure: Departure | None = None
    needs: list[str] | None = None
    """The flags without which the fault goes. None where nothing takes flags."""
    line: str = ""
    """The command line with no others, but for its model, its input and its limits."""
    cured_by: list[str] = field(default_factory=list)
    """Each is flags or variables under which the side with the fault behaves as the other."""


@dataclass(kw_only=True)
class Change(Example):
    revision: Revision | None
    """None when skipped revisions hide the boundary."""
    previous: Revision
    candidates: list[Revision]
    level: Level | None
    aspects: list[str]
    """The names of those that change here, the heaviest first."""
    weight: Weight
    more_examples: list[Example]
    """One for each other `--watch` that changes here."""
    is_a_cause: bool = False
    """The endpoints differ because of it. Another change is undone, or lies beside the fault."""
    stage: str | None = None
    """Under `diagnose`, one of `STAGES`."""
    in_the_range: str = ""
    """If one of its sides stands in for an end, a link to its commits within the user's range."""
    expected: Observation | None = None
    side: str = "library"
    vocabulary_changes: list[str] = field(default_factory=list)
    changed_cases: list[int] = field(default_factory=list)
    trend: str | None = None
    """Against the reference: `better`, `worse`, `mixed` or `neither`."""
    explanation: Explanation | None = None
    confidence: float = 1.0
    """That the cause is among the candidates. 1 where observations are exact."""
    effects: list[Effect] = field(default_factory=list)
    """Where observations vary: what was followed, then any other rows of `llama-bench`."""
    share: float | None = None
    """Its part of the endpoints' whole difference."""

    @property
    def commits_between(self) -> str | None:
        """Where a revision stands for many commits, a link to those that may be the cause."""
        old, new = self.previous.upstream, self.candidates[-1].upstream
        return f"{UPSTREAM}/compare/{old[:12]}...{new[:12]}" if old and new else None

    @property
    def reconvert(self) -> bool:
        """Whether files converted on one side of the change differ from the other's in effect."""
        return self.side != "library"


STAGES = (
    *("start", "settings", "vocabulary", "prompt", "tokens"),
    *("computation", "sampling", "reply", "speed", "memory"),
)


@dataclass(frozen=True)
class Stage:
    """How the endpoints compare in one of `STAGES`."""

    name: str
    standing: str
    """`differs`, `varies`, `form`, `rounding`, `better`, `same` or `not watched`."""
    detail: str = ""


@dataclass(frozen=True)
class Step:
    revision: str
    behaviour: int | None
    """Numbered in the order met. None for a revision that was skipped."""
    summary: str
    level: Level | None
    seen: Observation | None = None
    """What it did with the first case."""
    samples: tuple[float, ...] = ()
    """Where observations vary, each run's number less the drift, or 1 and 0 for events."""

    def standing(self, path: Sequence["Step"], has_two_sides: bool) -> str:
        """Its behaviour in words. With two sides, the path starts at the good and the bad."""
        if self.behaviour is None:
            return "skipped"
        if has_two_sides and self.behaviour < 2:
            return ("good", "bad")[self.behaviour]
        first = next(other for other in path if other.behaviour == self.behaviour)
        if first is not self:
            return f"like {short(first.revision)}"
        if has_two_sides:
            return "neither good nor bad"
        return "a new behaviour" if self.behaviour else "the first behaviour"


@dataclass(kw_only=True)
class Bisection(Result):
    """The result of `run` and of `timeline`."""

    status: Status
    message: str
    cases: list[Case]
    endpoints: list[Column]
    changes: list[Change] = field(default_factory=list)
    culprit: Change | None = None
    """For `run`, the change that answers the question."""
    is_fix: bool = False
    path: list[Step] = field(default_factory=list)
    order: list[str] = field(default_factory=list)
    """The revisions of the range, oldest first."""
    shown_at: float = 0
    """When this answer was first shown, proven or not, by the observer's clock."""
    effects: list[Effect] = field(default_factory=list)
    """As in a change, but from the good endpoint to the bad."""
    grid: list[Column] = field(default_factory=list)
    """For `timeline`, all cases at the start and after each change."""
    stages: list[Stage] = field(default_factory=list)
    """For `diagnose`."""
    named_ends: list[str] = field(default_factory=list)
    """What the names of the ends became, where that is not plain."""
    model: str = ""
    converted: bool = False
    backend: str = "cpu"
    command: str = ""
    """A command line that gives this result again."""
    public_command: str = ""
    """The same for another machine, which lacks the user's clone."""
    files: dict[str, bytes | None] = field(default_factory=dict)
    """Those that the command reads, with the contents of each that is a small text."""
    upstream_command: str = ""
    """One that shows the behaviour with llama.cpp's own programs, where the oracle knows one."""


class Interrupted(KeyboardInterrupt):
    """Ctrl-C during a search."""

    def __init__(self, ranges: Sequence[tuple[str, str]], likely: Bisection | None = None) -> None:
        super().__init__("; ".join(f"{short(old)}..{short(new)}" for old, new in ranges))
        self.ranges = list(ranges)
        """The pairs of revisions that a change lies between."""
        self.likely = likely
        """The best answer so far, unless the proof has contradicted it. See its `proven`."""


@dataclass(frozen=True)
class Finding:
    kind: str
    """`ids`, `decode`, `vocabulary`, `stop`, `disputed`, or the outcome of a failure."""
    cause: str
    """What the smallest inputs of this group have in common, or the name of its one case."""
    case: Case
    seen: Observation
    expected: Observation
    count: int
    """The cases of the corpus that it accounts for. A case with several causes counts once."""
    upstream_command: str = ""


@dataclass(kw_only=True)
class Audit(Result):
    subject: str
    against: str
    level: Level | None
    cases: int
    mismatches: int
    findings: list[Finding]
    disputed: list[Finding] = field(default_factory=list)
    """Where the model's own file sides with the revision, against transformers."""
    unexplained: int = 0
    """Mismatches that are in no finding."""
    model: str = ""
    commit: str = ""
