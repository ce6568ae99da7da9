"""Published builds as a straight history, in which a revision is a build number."""

import re
from abc import abstractmethod
from bisect import bisect_left
from functools import cached_property
from itertools import pairwise
from threading import Event
from typing import Any

from llama_build.backends import require_known
from llama_build.cache import digest
from llama_build.errors import InputError
from llama_build.host import Host
from llama_build.native.options import Build
from llama_build.net import Downloader
from llama_build.sources import UPSTREAM
from llama_build.sources.base import History, Revision, Source
from llama_build.sources.spellings import stated_version, tell
from llama_build.tree import Tree
from llama_build.upstream import number_of

Listing = dict[str, Any]
"""Facts about each build, by its name."""


class Published(Source):
    """A range holds only those builds that may have `backend`."""

    publisher: str

    def __init__(self, host: Host, backend: str, address: str) -> None:
        self._host, self._backend, self._address = host, backend, address
        self._downloader = Downloader(host)
        self._is_fresh = False

    @abstractmethod
    def _list(self) -> Listing: ...

    @abstractmethod
    def _may_have(self, revision: str, backend: str) -> bool: ...

    @abstractmethod
    def require(self, backend: str) -> None:
        """Raise `InputError` if nothing is published for this system and backend."""

    @abstractmethod
    def prefetch(self, revision: str, backend: str, unwanted: Event) -> None:
        """Download what `fetch` would, until `unwanted` is set."""

    @abstractmethod
    def fetch(self, revision: str, backend: str) -> Build:
        """Raise `Untestable` if the build is missing or broken."""

    @abstractmethod
    def _key(self, revision: str, backend: str) -> str:
        """The key of the build's entry in the cache, up to any `-`."""

    def fetched(self, backend: str) -> set[str]:
        keys = {key.partition("-")[0] for key in self._host.cache.keys("builds")}
        return {name for name in self._numbered(backend) if self._key(name, backend) in keys}

    @cached_property
    def _listing(self) -> Listing:
        """The listing is cached, so that a repeated command needs no network."""
        entry = self._host.cache.get("listings", digest(self.name, self._address))
        return dict(entry.facts) if entry else self._refresh()

    def _refresh(self) -> Listing:
        listing = sorted(self._list().items(), key=lambda item: number_of(item[0]))
        self._host.cache.replace("listings", digest(self.name, self._address), listing)
        self._is_fresh = True
        return dict(listing)

    def _numbered(self, backend: str) -> list[str]:
        return [name for name in self._listing if self._may_have(name, backend)]

    def resolve(self, revision: str) -> str:
        if stated := stated_version(revision):
            if not stated.build:
                raise InputError(
                    f"{revision!r} has no real build number, and its commit needs a git source:"
                    " leave out --repo, or name a clone; for conda, `conda list` has the number"
                )
            return tell(revision, self.resolve(stated.build))
        if backend := re.fullmatch(r"b?[0-9]+@(.+)", revision):
            require_known(backend[1])
        if not re.fullmatch(r"b?[0-9]{1,6}", revision):
            raise InputError(
                f"with --repo {self.name} a revision is a build number such as b8224, not"
                f" {revision!r}; commits, tags and dates need a git source"
            )
        name = f"b{number_of(revision)}"
        if name not in self._listing and not self._is_fresh:
            self._listing = self._refresh()
        if name in self._listing:
            return name
        self.require(self._backend)
        raise InputError(
            f"{self.publisher} has no build {name}: try {self._nearest(name, self._backend)}."
            " To keep a fault in the range, move its ends outwards"
        )

    def _nearest(self, revision: str, backend: str) -> str:
        names = self._numbered(backend)
        at = bisect_left(names, number_of(revision), key=number_of)
        return " or ".join(names[max(0, at - 1) : at + 1])

    def earlier(self, revision: str) -> list[str]:
        names = self._numbered(self._backend)
        return names[: bisect_left(names, number_of(revision), key=number_of)][::-1]

    def commits_between(self, old: str, new: str) -> int:
        return number_of(new) - number_of(old)

    def describe(self, revision: str) -> Revision:
        return Revision(
            revision,
            tuple(self.earlier(revision)[:1]),
            subject=f"{self.publisher}'s build {revision}",
            link=f"{UPSTREAM}/releases/tag/{revision}",
            upstream=revision,
        )

    def merge_base(self, one: str, other: str) -> str:
        return min(one, other, key=number_of)

    def history(self, old: str, new: str) -> History:
        inside = range(number_of(old) + 1, number_of(new))
        line = [
            old,
            *(name for name in self._numbered(self._backend) if number_of(name) in inside),
            new,
        ]
        return History({name: (parent,) for parent, name in pairwise(line)})

    def tree(self, revision: str) -> Tree:
        raise InputError(f"--repo {self.name} has no sources: this needs a git source or pypi")
