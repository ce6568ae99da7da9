"""What the engine asks of anything that gives builds."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from llama_bisect.observations import Job, Needs
from llama_build import Build, Level, Patch, Tree

T = TypeVar("T")


@dataclass(frozen=True)
class Outbox:
    """A folder for the files that work beside a build makes. They end up on this machine."""

    path: Path


class Provider(ABC):
    has_sources = True
    patches: Sequence[Patch] = ()
    """Those that every revision gets."""

    @abstractmethod
    def prepare(self, backends: Iterable[str] = ()) -> None:
        """Fail now, before any long build, if this machine lacks something."""

    @abstractmethod
    def tree(self, job: Job) -> Tree:
        """The job's sources. May raise `Untestable`."""

    @abstractmethod
    def levels(self, backend: str | None) -> Sequence[Level]:
        """The kinds of build that it has, cheapest first. The last is the one that proves."""

    @abstractmethod
    def build(self, job: Job, needs: Needs, level: Level) -> Build:
        """May raise `Untestable`, or `LeftOut` if this level will not do."""

    @abstractmethod
    def already_built(self, full: bool) -> set[str]:
        """Revisions that probably cost nothing to observe."""

    @abstractmethod
    def require_device(self, build: Build) -> None:
        """Raise `HostError` if the build would fall back to the CPU."""

    def anticipate(self, revisions: Sequence[str]) -> None:  # noqa: B027
        """These may be asked for after the next one."""

    @abstractmethod
    def cli_is_a_chat(self, revision: str) -> bool: ...

    @property
    def versions(self) -> dict[str, str]:
        """Of what the builds were made with."""
        return {}

    # Where the builds are. Unless a cluster has them, that is here.

    @property
    def local(self) -> "Provider":
        """The one whose builds are on this machine."""
        return self

    @property
    def machines(self) -> int:
        return 1

    def run_beside(self, build: Build, work: Callable[[], T]) -> T:
        """Do what needs the build's files. `work` can be pickled, but for what `sending` names."""
        return work()

    def one_machine(self) -> AbstractContextManager[None]:
        """Within this, all runs are on one machine, or on another from when that one is lost."""
        return nullcontext()

    def close(self) -> None:  # noqa: B027
        """Stop what goes on elsewhere."""
