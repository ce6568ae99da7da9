"""What a run and its workers tell each other. Both ends must have the same version of this tool."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from llama_bisect.observations import Job, Needs
from llama_bisect.settings import Settings
from llama_build import Level
from llama_build.cache import digest

SECONDS_BETWEEN_CALLS = 1
"""A run that waits for a worker tells it this often that it is still there."""
SECONDS_OF_SILENCE = 20
"""A worker that hears nothing of a run for this long stops the work that it does for it."""


@dataclass(frozen=True)
class Session:
    """One run's claim on its workers."""

    id: str
    version: str
    settings: Settings
    """Only those that say how to get a build."""


@dataclass(frozen=True)
class Capability:
    """What a worker can do for a session, on one backend."""

    kind: str
    """Workers of one kind have the same processor, GPU, system and compiler."""
    versions: dict[str, str]
    built: set[str]
    """The `hints` of the orders that it has served."""


@dataclass(frozen=True)
class Order:
    """All that a worker needs to get one build."""

    job: Job
    needs: Needs
    level: Level
    hints: tuple[str, ...]
    """Names by which to find a worker that has this build, or one much like it."""

    @property
    def key(self) -> str:
        lender = self.job.configured_as and self.job.configured_as.key
        return digest(self.hints, lender, self.level, self.needs)


@dataclass(frozen=True)
class Reply:
    value: Any = None
    error: Exception | None = None
    counts: Counter[str] = field(default_factory=Counter)
    files: dict[str, bytes] = field(default_factory=dict)
    """Those that the work left in its `Outbox`."""


class Lacking(Exception):
    """The worker must first be sent the blobs whose ids are the one argument."""


class Expired(Exception):
    """The worker took the run for dead, and stopped."""
