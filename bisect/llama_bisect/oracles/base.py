"""What the engine asks of anything that can be watched.

An oracle observes a build and describes itself. Its observations' aspects say how they compare.
It holds no state that depends on the order of calls.
"""

import pkgutil
import re
import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Self

from llama_bisect.aspects import Aspect
from llama_bisect.inputs.cases import Case
from llama_bisect.inputs.metric import Metric
from llama_bisect.inputs.random_model import is_random
from llama_bisect.observations import Departure, Job, Needs, Observation, Probe, Variant
from llama_bisect.oracles import ORACLES, WATCHABLE, WORKLOADS, variants
from llama_bisect.resources import Resources
from llama_bisect.settings import Settings
from llama_build import Build, InputError
from llama_build.system.shells import users_shell

INLINE = 2000  # bytes of text, or ids, that still make a readable argument
LEAST_FOR_A_LEAN_PROGRAM = 16  # revisions; it costs a third of a full one, and a proof takes four


@dataclass(frozen=True)
class Description:
    topic: str
    """What the other oracles list as `unwatched` while this one is not in use."""
    watched: str
    unwatched: Sequence[str]
    advice: str = ""
    """The one thing to try next if the endpoints agree."""
    preface: str = ""
    """What the user must hear before any answer."""
    if_rounding: str = ""
    if_unstable: str = ""
    likely: Sequence[re.Pattern[str]] = ()
    related: Sequence[re.Pattern[str]] = ()
    """A commit that touches such paths is a likely cause, or a possible one."""
    grafted: Sequence[re.Pattern[str]] = ()
    """Each is a group of paths that can be taken from one revision into another, and is cheap to
    build there. The likeliest comes first.
    """
    runs: int = 5
    seconds: float = 2
    """ "No change" rests on so many runs of the bad revision, or as many as start in this time."""
    least_for_lean: int = 2
    """A lean search pays for itself in a range of at least so many revisions."""
    can_be_lean: bool = True
    only_failures: bool = False
    """A run that does not fail is right, so no good revision need say what is."""
    nearby: Case | None = None
    """If the endpoints agree, it is worth telling whether they differ in this."""


@dataclass(frozen=True)
class Clue:
    """Where within a probe two revisions part."""

    place: str
    files: Sequence[re.Pattern[str]]
    """Groups of paths that can be to blame for a difference there, the likeliest first."""
    until: int
    aspect: Aspect[Any]
    """A job with that `until` observes this alone."""


class Oracle(ABC):
    """It serves one command, which may search between `ends` and measure a `metric`."""

    takes_texts: ClassVar[bool] = True
    takes_requests: ClassVar[bool] = False
    """Each revision renders a chat by itself."""
    needs_weights: ClassVar[bool] = False
    runs_alone: ClassVar[bool] = False
    """No two runs may overlap on one machine."""
    answers_once: ClassVar[bool] = False
    """Its first answer is final, so it is never asked again."""
    cases_are_cheap: ClassVar[bool] = False
    """Thousands can be tried, to shrink an input."""

    def __init__(
        self, resources: Resources, ends: Sequence[Job] = (), metric: Metric | None = None
    ) -> None:
        self.resources, self.settings = resources, resources.settings
        self.ends, self.metric = ends, metric

    @abstractmethod
    def cases(self, given: Sequence[Case]) -> list[Case]:
        """What it watches of the user's inputs. Raises `InputError` if the settings do not suit."""

    def corpus(self, jobs: Sequence[Job], seed: int) -> list[tuple[Case, float]]:
        """Cases for a user who gives none, each with how common its kind is."""
        return []

    @abstractmethod
    def needs(self, job: Job) -> Needs:
        """May raise `Untestable`."""

    @abstractmethod
    def observe(self, build: Build, job: Job, needs: Needs) -> Probe:
        """Raises `LeftOut` if the build lacks something, and `HostError` if this machine does."""

    @abstractmethod
    def describe(self, reached: frozenset[str] | None) -> Description:
        """`reached` is what lean builds had to be given, or None on other builds."""

    @abstractmethod
    def reproduce(self, case: Case, seen: Observation) -> tuple[list[str], str]:
        """Our options for a case, and a command that shows it with llama.cpp's programs alone."""

    def clue(self, aspect: Aspect[Any], before: Observation, after: Observation) -> Clue | None:
        return None

    def departure(self, before: Observation, after: Observation) -> Departure | None:
        return None

    @property
    def computes(self) -> bool:
        """Whether the user's model is run, so that a backend's switches can matter."""
        return self.needs_weights

    @property
    def flags(self) -> list[str] | None:
        """Those of llama.cpp that a `Variant` can drop. None if it takes none."""
        takes_some = self.computes or variants.line_of(self.settings)
        return variants.flags_in(self.settings) if takes_some else None

    @property
    def switches(self) -> list[str]:
        """What a `Variant` can add to cure a fault."""
        return variants.switches_for(self.settings, self.computes) if self.flags is not None else []

    def variables_of(self, build: Build) -> list[str]:
        read = partial(variants.variables_of, build)
        return self.resources.provider.run_beside(build, read) if self.computes else []

    def varied(self, variant: Variant) -> Self:
        resources = self.resources.sharing_builds(variants.varied(self.settings, variant))
        return type(self)(resources, self.ends, self.metric)

    def line_with(self, flags: Sequence[str]) -> str:
        """Its line with only these of its `flags`, if it has a line."""
        variant = Variant(dropped=frozenset(self.flags or ()).difference(flags))
        return variants.line_of(variants.varied(self.settings, variant))


def watched(settings: Settings) -> dict[str, type[Oracle]]:
    names = list(dict.fromkeys(settings.watch))
    if unknown := [name for name in names if name not in WATCHABLE] or not names:
        raise InputError(f"cannot watch {unknown!r}: choose from {', '.join(WATCHABLE)}")
    if settings.command:
        if names != ["tokens"]:
            raise InputError("give --exec or --watch, not both")
        if settings.model or settings.convert or settings.reference or settings.overrides:
            raise InputError("--exec takes no model, reference or override: put those in it")
        names = ["person" if settings.command.ask else "command"]
    if settings.serve and "template" not in names:
        raise InputError("the setting serve goes with --watch template; Command has its own")
    kinds = {name: pkgutil.resolve_name(ORACLES[name]) for name in names}
    is_for_outputs = settings.params or settings.workloads or settings.tolerance is not None
    if is_for_outputs and not any(kind.needs_weights for kind in kinds.values()):
        hint = "; give a server's flags to --serve" * ("template" in names)
        raise InputError(f"--param, --workload and --tolerance go with --watch output{hint}")
    if is_random(settings.model) and not all(kind.needs_weights for kind in kinds.values()):
        raise InputError("a random model goes with --watch output alone")
    require_workloads(settings.workloads)
    return kinds


def require_workloads(names: Sequence[str]) -> Sequence[str]:
    if unknown := [name for name in names if name not in WORKLOADS]:
        raise InputError(f"there is no workload {unknown[0]!r}: choose from {', '.join(WORKLOADS)}")
    return names


def without_a_baseline(watch: Sequence[str]) -> list[str]:
    """With no revision to hold an output against, it is held against itself."""
    return ["consistency" if name == "output" else name for name in watch]


def as_argument(text: bytes) -> str | None:
    """None if it is too long, or the user's shell would not pass it on unchanged."""
    word = text.decode(sys.getfilesystemencoding(), "surrogateescape")
    return word if len(text) <= INLINE and users_shell().can_pass(word) else None


def case_options(case: Case, given: Sequence[str] = ()) -> list[str]:
    """The words that give a case on the command line. By default, its text is among them."""
    if not given and (text := as_argument(case.text)) is not None:
        given = ["--text", text]
    words = list(given or case.origin or ["--file", "PROMPT_FILE"])
    if case.ids is not None and words[0] != "--cases" and len(case.ids) <= INLINE:
        words += ["--expect", str(list(case.ids)).replace(" ", "")]
    flags = {"--no-add-special": case.add_special, "--no-parse-special": case.parse_special}
    return [*(flag for flag, is_on in flags.items() if not is_on), *words]
