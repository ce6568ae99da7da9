"""What every source offers."""

import re
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from datetime import UTC, datetime

from llama_build.errors import InputError
from llama_build.tree import Tree


@dataclass(frozen=True)
class Revision:
    id: str
    """A full commit id, or a release's version."""
    parents: tuple[str, ...] = ()
    subject: str = ""
    author: str = ""
    date: str = ""
    link: str = ""
    upstream: str = ""
    """For a release, the llama.cpp commit that it holds, if it says."""


@dataclass(frozen=True)
class History:
    """The revisions after one and up to another, oldest first."""

    parents: dict[str, tuple[str, ...]]
    touched: dict[str, list[str]] = field(default_factory=dict)
    """The paths that each revision changes, where the source knows that without a download."""


@dataclass(frozen=True)
class Gap:
    """A build of upstream's that a source lacks, and the nearest revisions that it has."""

    build: str
    older: str | None
    newer: str | None
    backend: str = "cpu"

    def __str__(self) -> str:
        return " or ".join(filter(None, [self.older, self.newer]))


class Source(ABC):
    name: str
    """What to pass as `--repo` to get this source again."""

    @abstractmethod
    def resolve(self, revision: str) -> str:
        """The id that a user's words mean, or `InputError`."""

    def locate(self, revision: str) -> str | Gap:
        """As `resolve`, for an end of a range, in whose place a neighbour can stand."""
        return self.resolve(revision)

    @abstractmethod
    def describe(self, revision: str) -> Revision: ...

    @abstractmethod
    def merge_base(self, one: str, other: str) -> str: ...

    @abstractmethod
    def history(self, old: str, new: str) -> History:
        """`old` is an ancestor of `new`, and is left out."""

    @abstractmethod
    def tree(self, revision: str) -> Tree: ...

    def earlier(self, revision: str) -> list[str]:
        """Along first parents, nearest first."""
        line = [revision]
        while parents := self.describe(line[-1]).parents:
            line.append(parents[0])
        return line[1:]

    def commits_between(self, old: str, new: str) -> int | None:
        """How many commits lead from a revision to the next, if one stands for several."""
        return None

    def work_tree(self) -> Tree:
        raise InputError("there is no work tree to check: run this inside a llama.cpp clone")


def parse_date(text: str) -> datetime | None:
    """Read an ISO date or time, in UTC unless it says otherwise. A day means its end."""
    if not re.fullmatch(r"\d{4}-\d\d-\d\d([T ].+)?", text):
        return None
    try:
        moment = datetime.fromisoformat(text if len(text) > 10 else f"{text}T23:59:59")
    except ValueError as error:
        raise InputError(f"{text} is not a date: {error}") from error
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)
