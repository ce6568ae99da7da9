"""What the engine asks of anything that gives builds."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from llama_bisect.observations import Job, Needs
from llama_bisect.settings import Settings
from llama_build import Build, Host, Level, Patch, Tree
from llama_build.cache import digest
from llama_build.devices import Devices

T = TypeVar("T")


@dataclass(frozen=True)
class Outbox:
    """A folder for the files that work beside a build makes. They end up on this machine."""

    path: Path


@dataclass(frozen=True)
class Attachment:
    """Files that work beside a build reads. Their `key` differs whenever their contents do."""

    key: str
    files: tuple[Path, ...]


class Provider(ABC):
    has_sources = True
    patches: Sequence[Patch] = ()
    """The patches that every revision gets."""

    def __init__(self, host: Host, settings: Settings) -> None:
        self._host, self._settings, self._devices = host, settings, Devices(host)
        self.local: Provider = self
        """The provider whose builds are on this machine."""

    def _hint_prefix(self, full: bool, backend: str | None = None) -> str:
        """With a revision after it, the key under which a cache notes that it has been built."""
        kind = (backend or self._settings.backend, full, self._settings.watch)
        texts = [patch.text for patch in self.patches]
        return digest(kind, sorted(self._settings.defines.items()), texts)[:12] + "-"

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

    def require_device(self, build: Build) -> None:
        """Raise `HostError` if the build would fall back to the CPU."""
        self._devices.require(build)

    @property
    def devices(self) -> list[str]:
        """The models of the GPUs that its builds found on this machine."""
        return self._devices.names

    def anticipate(self, revisions: Sequence[str]) -> None:  # noqa: B027
        """Hear which revisions may be asked for after the next one."""

    @property
    def versions(self) -> dict[str, str]:
        """The versions of the tools that made the builds."""
        return {}

    # Where the builds are. Unless a cluster has them, that is here.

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
