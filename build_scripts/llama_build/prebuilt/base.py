"""Published builds as a straight history, in which a revision is a build number."""

import contextlib
import logging
import re
from abc import abstractmethod
from bisect import bisect_left
from functools import cached_property
from itertools import islice, pairwise
from threading import Event
from typing import Any

from llama_build.backends import require_known
from llama_build.cache import digest
from llama_build.errors import HostError, InputError
from llama_build.github import Project
from llama_build.host import Host
from llama_build.native.cuda import version_for_this_gpu
from llama_build.native.options import Build
from llama_build.net import Downloader
from llama_build.sources.base import Gap, History, Revision, Source
from llama_build.sources.spellings import BUILD, tell, upstreams_name
from llama_build.tree import Tree
from llama_build.upstream import BEFORE_ANY_RELEASE, UPSTREAM, number_of

logger = logging.getLogger(__name__)

Listing = dict[str, Any]
"""Facts about each build, by its tag."""
_PRODUCTS = "NAME@VERSION for ollama, localai, node-llama-cpp or llama-cpp-python"
_MOST_TRIED = 5  # neighbours of a build without an archive, each of which costs a request


class Published(Source):
    """A range holds only those builds that may have `backend`."""

    publisher: str

    def __init__(self, host: Host, backend: str, cuda_version: int | None, address: str) -> None:
        self._host, self._backend, self._address = host, backend, address
        self._downloader, self._project = Downloader(host), Project(host)
        self._is_fresh, self._chosen_cuda = False, cuda_version
        self._numbers: dict[str, str] = {}

    @cached_property
    def _cuda_version(self) -> int:
        """All builds of a search have the same, or a change of toolkit would pass for a commit."""
        return self._chosen_cuda or version_for_this_gpu(self._host)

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
    def fetch(self, revision: str, backend: str, with_headers: bool = True) -> Build:
        """Raise `Untestable` if the build is missing or broken."""

    @abstractmethod
    def _key(self, revision: str, backend: str) -> str:
        """The key of the build's entry in the cache, up to any `-`."""

    def _has(self, revision: str) -> bool:
        """Whether a build that is listed can be had. This may cost a request."""
        return True

    def fetched(self, backend: str) -> set[str]:
        keys = {key.partition("-")[0] for key in self._host.cache.keys("builds")}
        return {name for name in self._numbered(backend) if self._key(name, backend) in keys}

    @cached_property
    def _listed(self) -> Listing:
        """The listing is cached, so that a repeated command needs no network."""
        entry = self._host.cache.get("listings", digest("builds of", self.name, self._address))
        return dict(entry.facts) if entry else self._list_anew()

    def _list_anew(self) -> Listing:
        listed, self._is_fresh = self._list(), True
        self._host.cache.replace("listings", digest("builds of", self.name, self._address), listed)
        return listed

    @cached_property
    def _listing(self) -> Listing:
        """The builds in their order. A release is among them once its number has been needed."""
        named = {self._numbers.get(name, name): facts for name, facts in self._listed.items()}
        return {name: named[name] for name in sorted(filter(BUILD.fullmatch, named), key=number_of)}

    def _refresh(self) -> None:
        if not self._is_fresh:
            self._listed = self._list_anew()
            vars(self).pop("_listing", None)

    def _number_the_releases(self, wanted: str) -> None:
        """Only GitHub knows their builds, and a search of older builds does not need it."""
        if number_of(wanted) <= BEFORE_ANY_RELEASE:
            return
        releases = [it for it in self._listed if it.startswith("v") and it not in self._numbers]
        self._numbers |= {name: name for name in releases}
        try:
            for name in releases:
                with contextlib.suppress(InputError):
                    self._numbers[name] = self._project.build_of(name)
        except HostError as error:
            logger.warning("%s", error)
        if left_out := [name for name in releases if self._numbers[name] == name]:
            logger.warning("Left out, for want of a build number: %s", ", ".join(left_out))
        if releases:
            vars(self).pop("_listing", None)

    def _numbered(self, backend: str) -> list[str]:
        return [name for name in self._listing if self._may_have(name, backend)]

    def _build_named(self, revision: str) -> str:
        """Its name, such as `b8224`, whether it is published or not."""
        if backend := re.fullmatch(r"b?[0-9]+@(.+)", revision):
            require_known(backend[1])
        if not (name := upstreams_name(revision)):
            raise InputError(
                f"with --repo {self.name} a revision is a build such as b8224, a release such as"
                f" v0.9.0, a commit, or {_PRODUCTS}, not {revision[:200]!r}; branches and dates"
                " need a git source"
            )
        if not BUILD.fullmatch(name):
            name = self._project.build_of(name)
        if not BUILD.fullmatch(revision):
            tell(revision, name)
        self._number_the_releases(name)
        if name not in self._listing:
            self._refresh()
            self._number_the_releases(name)
        return name

    def resolve(self, revision: str) -> str:
        if (name := self._build_named(revision)) in self._listing:
            return name
        self.require(self._backend)
        raise InputError(
            f"{self.publisher} has no build {name}: try {self._nearest(name, self._backend)}"
        )

    def locate(self, revision: str) -> str | Gap:
        name = self._build_named(revision)
        self.require(self._backend)
        names = self._numbered(self._backend)
        if name in names and self._has(name):
            return name
        before, after = self.earlier(name), [it for it in names if number_of(it) > number_of(name)]
        older, newer = (
            next(filter(self._has, islice(side, _MOST_TRIED)), None) for side in (before, after)
        )
        return Gap(name, older, newer, self._backend)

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
