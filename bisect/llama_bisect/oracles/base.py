"""What the engine asks of anything that can be watched."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

from llama_bisect.inputs.cases import Case
from llama_bisect.inputs.chat import Request, messages_of
from llama_bisect.inputs.metric import Metric
from llama_bisect.jobs import Job, Needs
from llama_bisect.observations import Observation, Probe
from llama_bisect.oracles.converting import tell_the_side
from llama_bisect.reports.document import Block
from llama_bisect.resources import Resources
from llama_bisect.results import Bisection, Change, Departure
from llama_bisect.settings import Settings
from llama_build import Build, InputError
from llama_build.sources import History

Sides = Sequence[tuple[str, Observation]]
"""One case as several named sides saw it."""
Observe = Callable[[Case], Sequence[Observation]]
"""Has the good and the bad endpoint run a case."""

# If a boundary's two sides are really alike, and give either answer by chance, one more
# observation of each confirms it with a chance of p * (1 - p) at most, which is 1 in 4 whatever
# the rate p is. Six rounds leave luck 1 chance in 4,096.
ROUNDS_AGAINST_LUCK = 6


@dataclass(frozen=True)
class Aspect:
    """One way of comparing observations."""

    key: Callable[[Observation], Hashable]
    """Equal keys are the same behaviour."""
    failure: Callable[[Observation], Hashable | None]
    """The kind of failure, such as a signal, that kept an observation from showing anything."""


@dataclass(frozen=True)
class Repeats:
    """How to make sure that a revision answers a case alike every time."""

    rounds: int
    """Each is a new process."""
    copies: int = 1
    """Of the case, within a round."""


@dataclass(frozen=True)
class Paths:
    """Which files make a commit a likely cause."""

    likely: Sequence[re.Pattern[str]] = ()
    related: Sequence[re.Pattern[str]] = ()
    grafted: Sequence[re.Pattern[str]] = ()
    """Those that can be taken from one revision into another, and are cheap to build there."""


class Oracle(ABC):
    """Making one raises `InputError` if the settings do not suit it."""

    name: ClassVar[str]
    aspect: ClassVar[Aspect]
    own_cases: ClassVar[Sequence[Case]] = ()
    """What it watches if it takes no input."""
    runs_alone: ClassVar[bool] = False
    """No two observations may overlap on one machine."""
    keeps_order: ClassVar[bool] = False
    """Nor on several."""
    can_guess: ClassVar[bool] = False
    """It needs full builds, but a lean one tends to give the same answer."""
    endpoint_rounds: ClassVar[int] = 0
    """How often to repeat the endpoints before anything else is built."""
    second_look: ClassVar[tuple[int, float]] = (5, 2)
    """How many runs to rest "no change" on, and for how many seconds to go on with them."""
    cases_are_cheap: ClassVar[bool] = True
    """Thousands can be tried, to shrink an input."""
    can_be_audited: ClassVar[bool] = False
    if_unstable: ClassVar[str] = ""
    """Advice for a revision that answers differently twice."""

    def __init__(self, resources: Resources) -> None:
        self.resources, self.settings = resources, resources.settings

    @classmethod
    def is_asked_for(cls, settings: Settings) -> bool:
        return settings.watch == cls.name

    # Inputs

    @abstractmethod
    def check_cases(self, cases: Sequence[Case]) -> None:
        """Raise `InputError` unless a bisect can follow these."""

    def check_metric(self, metric: Metric) -> None:
        """Raise `InputError` unless `observe` can measure it."""
        if metric.reads_output:
            raise InputError("this --metric reads what a command prints, so it goes with --exec")

    def chat_case(self, request: Request) -> Case:
        """Rendered once, here."""
        self.resources.reopen_model()
        return self.resources.template().render(messages_of(request))

    def corpus(self, jobs: Sequence[Job], seed: int) -> list[tuple[Case, float]]:
        """For an audit of these revisions: cases, each with how common its kind is."""
        return []

    def default_cases(self, job: Job, seed: int) -> list[Case]:
        """What a timeline watches if the user gives no input."""
        return [case for case, _ in self.corpus([job], seed)]

    # Observing

    @abstractmethod
    def prepare(self, ends: Sequence[str] = ()) -> None:
        """Start a command, which may search between `ends`. Fail now if something is missing."""

    @abstractmethod
    def needs(self, job: Job) -> Needs:
        """May raise `Untestable`."""

    @abstractmethod
    def observe(self, build: Build, job: Job, needs: Needs) -> Probe:
        """Raise `LeftOut` if the build lacks something, and `HostError` if this machine does."""

    @property
    @abstractmethod
    def paths(self) -> Paths: ...

    def other_suspects(self, history: History) -> set[str]:
        """Likely causes that their paths alone do not show, for a search that must miss none."""
        return set()

    # Judging

    @classmethod
    def aspect_among(cls, sides: Iterable[Observation]) -> Aspect:
        """`aspect`, less what not all of these revisions can tell."""
        return cls.aspect

    @classmethod
    def differing(cls, probes: Sequence[Probe]) -> list[int]:
        """The cases on which not all agree."""
        cases = enumerate(zip(*(probe.results for probe in probes), strict=True))
        return [at for at, sides in cases if len(set(map(cls.aspect_among(sides).key, sides))) > 1]

    def finer_aspect(self, good: Probe, bad: Probe, index: int) -> Aspect | None:
        """For a case on which the endpoints agree: a closer look that tells them apart."""
        return None

    def can_be_good(self, seen: Observation) -> bool:
        return seen.ok

    @property
    def knows_what_is_right(self) -> bool:
        """`can_be_good` then says so, with no expectation and no good revision."""
        return False

    def can_judge(self, seen: Observation) -> bool:
        """For `check`, which has no bad endpoint to say which failures count."""
        return seen.was_tried

    def is_slight(self, one: Observation, other: Observation) -> bool:
        """Whether neighbours with different keys are too close for a change to lie between them."""
        return False

    def is_beside_the_point(self, seen: Observation, bad: Observation) -> bool:
        """Whether an answer, if not the good one, is too little of the bad one to be the fault."""
        return False

    @abstractmethod
    def repeats(self, case: Case | None, sides: Sequence[Observation]) -> Repeats: ...

    # Telling

    @abstractmethod
    def scope(self, cases: int, closely: bool) -> str:
        """What "no change" covers and what not. `closely` means by the finer aspects too."""

    def advice(self, good: Probe) -> list[str]:
        """What to try when the endpoints agree."""
        return []

    def remarks_on_a_metric(self) -> list[str]:
        """What a user might wrongly take `--metric` to have measured."""
        return []

    def second_opinion(self, observe: Observe) -> list[str]:
        """For endpoints that agree: notes on something close by in which they do not."""
        return []

    def remark_on_agreement(self, good: Probe) -> str | None:
        """Said in place of "both behave the same", if there is a better explanation."""
        return None

    def rounding(self, one: Probe, other: Probe) -> str | None:
        """For endpoints that agree, but not exactly: by how much they differ."""
        return None

    def departure(self, change: Change) -> Departure | None:
        """Where inside the computation a change begins."""
        return None

    def add_details(
        self, change: Change, before: Probe, after: Probe, is_new: Callable[[str, str], bool]
    ) -> None:
        """`is_new(a, b)`: does a's library, with b's converter, show the new behaviour?"""
        if self.settings.convert:
            tell_the_side(self.resources, change, before, after, is_new)

    @abstractmethod
    def options(self, case: Case) -> list[str]:
        """The words that ask for this oracle and this case on the command line."""

    def upstream_command(self, case: Case) -> str:
        return ""

    @staticmethod
    def plots(result: Bisection) -> Iterator[Block]:
        return iter(())

    @staticmethod
    @abstractmethod
    def show(case: Case, sides: Sides) -> Iterator[Block]: ...

    @classmethod
    def show_in_issue(cls, change: Change, place: str) -> Iterator[Block]:
        """A change as upstream's bug form wants it. `place` names the culprit."""
        return cls.show(change.case, [("before", change.before), ("after", change.after)])
