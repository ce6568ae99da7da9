"""What the engine asks of anything that gives builds."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import ClassVar

from llama_bisect.jobs import Job, Needs
from llama_build import Build, Level, Patch, Tree


class Provider(ABC):
    has_sources: ClassVar[bool] = True
    patches: Sequence[Patch] = ()
    """Those that every revision gets."""

    @abstractmethod
    def prepare(self, backends: Iterable[str] = ()) -> None:
        """Fail now, before any long build, if this machine lacks something."""

    @abstractmethod
    def tree(self, job: Job) -> Tree:
        """The job's sources. May raise `Untestable`."""

    @abstractmethod
    def levels(self, job: Job, needs: Needs) -> Sequence[Level]:
        """The kinds of build that may serve, cheapest first."""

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
