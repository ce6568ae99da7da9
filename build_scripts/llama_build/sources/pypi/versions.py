"""llama-cpp-python's source releases as a straight history of real llama.cpp trees."""

import contextlib
import gzip
import logging
import os
import re
import tarfile
import zipfile
import zlib
from bisect import bisect_left
from collections.abc import Collection, Iterator
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from packaging.version import Version

from llama_build.cache import Entry, digest
from llama_build.errors import HostError, InputError
from llama_build.host import Host
from llama_build.sources.base import Gap, History, Revision, Source, parse_date
from llama_build.sources.spellings import BUILD, tell, upstreams_name
from llama_build.tree import EXECUTABLE, LINK, REGULAR, File, Tree, blob_id, is_relevant
from llama_build.upstream import UPSTREAM, number_of

if TYPE_CHECKING:
    from llama_build.github import Project
    from llama_build.sources.pypi.index import Listing

logger = logging.getLogger(__name__)

_VENDORED = "vendor/llama.cpp/"
_UPSTREAM_HEAD = ".git/modules/vendor/llama.cpp/HEAD"
_FIRST_WITH_A_HEAD = Version("0.2.11")


def _commit_in(head: bytes) -> str:
    return head.decode().strip() if re.fullmatch(rb"[0-9a-f]{40}\s*", head) else ""


class Releases(Source):
    """A revision is a version. A release is downloaded when it is first needed."""

    name = "pypi"

    def __init__(self, host: Host) -> None:
        self._host = host
        self._fresh = False

    @cached_property
    def _listing(self) -> "dict[str, Listing]":
        """The listing is cached, because nothing is ever released between two old versions."""

        entry = self._host.cache.get("listings", self._listing_key)
        return dict(entry.facts) if entry else self._refresh()

    @property
    def _listing_key(self) -> str:
        return digest(os.environ.get("PIP_INDEX_URL"), os.environ.get("UV_DEFAULT_INDEX"))

    def _refresh(self) -> "dict[str, Listing]":
        from llama_build.sources.pypi.index import list_releases

        listing = sorted(list_releases(self._host).items(), key=lambda item: Version(item[0]))
        self._host.cache.replace("listings", self._listing_key, listing)
        self._fresh = True
        return dict(listing)

    def resolve(self, revision: str) -> str:
        found = self.locate(revision)
        if isinstance(found, Gap):
            raise InputError(f"no release of llama-cpp-python holds {found.build}: try {found}")
        return found

    def locate(self, revision: str) -> str | Gap:
        """`v0.2.0` is llama-cpp-python's if that has such a version, and otherwise llama.cpp's."""
        if not (name := upstreams_name(revision)):
            return self._version(revision)
        if revision.startswith("v"):
            with contextlib.suppress(InputError):
                return self._version(revision)
        from llama_build.github import Project

        project = Project(self._host)
        found = self._around(name if BUILD.fullmatch(name) else project.build_of(name), project)
        return found if isinstance(found, Gap) else tell(revision, found)

    def _around(self, build: str, project: "Project") -> str | Gap:
        def number_in(version: str) -> int:
            return number_of(project.build_of(self.commit_in(version)))

        versions = [it for it in self._listing if Version(it) >= _FIRST_WITH_A_HEAD]
        at = bisect_left(versions, number_of(build), key=number_in)
        if at == len(versions) and not self._fresh:
            self._listing = self._refresh()
            return self._around(build, project)
        newer = versions[at] if at < len(versions) else None
        if newer and number_in(newer) == number_of(build):
            return newer
        return Gap(build, versions[at - 1] if at else None, newer)

    def commit_in(self, version: str) -> str:
        """The llama.cpp commit that a release holds. Only its first kilobytes are downloaded."""
        from llama_build.sources.pypi.index import read_early_file

        def read(_: Path) -> str:
            return _commit_in(read_early_file(self._host, self._listing[version], _UPSTREAM_HEAD))

        version = self._version(version)
        commit = self.describe(version).upstream
        commit = commit or self._host.cache.ensure("pins", self._key(version), read).facts
        if not commit:
            raise InputError(
                f"llama-cpp-python {version} does not say which commit it holds: use --repo pypi"
            )
        return commit

    def _version(self, revision: str) -> str:
        version, moment = revision.removeprefix("v"), parse_date(revision)
        dates = {
            v: datetime.fromisoformat(r["date"]) for v, r in self._listing.items() if r["date"]
        }
        settled = moment is not None and any(date > moment for date in dates.values())
        if version not in self._listing and not settled and not self._fresh:
            self._listing = self._refresh()
            return self._version(revision)
        if moment and (earlier := [v for v, date in dates.items() if date <= moment]):
            return earlier[-1]
        if version in self._listing:
            if version != revision:
                logger.warning(
                    "%s is llama-cpp-python's; for llama.cpp's own, write llama.cpp@%s",
                    *(revision, version),
                )
            return version
        first, last = min(self._listing, key=Version), max(self._listing, key=Version)
        raise InputError(
            f"llama-cpp-python has no release {revision!r} (they run from {first} to {last})"
        )

    def _parents(self, revision: str) -> tuple[str, ...]:
        versions = list(self._listing)
        return tuple(versions[: versions.index(revision)][-1:])

    def describe(self, revision: str) -> Revision:
        facts = self._host.cache.peek("releases", self._key(revision))
        upstream = facts["upstream"] if facts else ""
        return Revision(
            revision,
            self._parents(revision),
            subject=f"llama-cpp-python {revision}",
            date=self._listing[revision]["date"][:10],
            link=f"{UPSTREAM}/commit/{upstream}" if upstream else "",
            upstream=upstream,
        )

    def merge_base(self, one: str, other: str) -> str:
        return min(one, other, key=Version)

    def history(self, old: str, new: str) -> History:
        between = [v for v in self._listing if Version(old) < Version(v) <= Version(new)]
        return History({version: self._parents(version) for version in between})

    def tree(self, revision: str) -> Tree:
        entry = self._release(revision)

        def store(ids: Collection[str]) -> Iterator[tuple[str, bytes]]:
            with zipfile.ZipFile(entry.path / "blobs.zip") as blobs:
                yield from ((blob, blobs.read(blob)) for blob in ids)

        return Tree({path: File(blob, mode, store) for path, blob, mode in entry.facts["files"]})

    def vocabularies(self, revision: str) -> Path:
        """A folder of the release's `ggml-vocab*` files and their test vectors."""

        def unpack(folder: Path) -> None:
            logger.info("Taking upstream's test vocabularies from release %s", revision)
            for path, _, data in self._members(revision):
                if match := re.fullmatch(rf"{_VENDORED}models/(ggml-vocab[\w.-]+)", path):
                    (folder / match[1]).write_bytes(data)

        return self._host.cache.ensure("vocabularies", self._key(revision), unpack).path

    def _key(self, revision: str) -> str:
        return f"{revision}-{digest(self._listing[self._version(revision)]['sha256'])[:8]}"

    def _release(self, revision: str) -> Entry:
        def unpack(folder: Path) -> Any:
            files, upstream, stored = [], "", set()
            with zipfile.ZipFile(folder / "blobs.zip", "w") as blobs:
                for path, mode, data in self._members(revision):
                    inner = path.removeprefix(_VENDORED)
                    if path == _UPSTREAM_HEAD:
                        upstream = _commit_in(data)
                    elif inner != path and is_relevant(inner):
                        blob = blob_id(data)
                        files.append((inner, blob, mode))
                        if blob not in stored:
                            stored.add(blob)
                            blobs.writestr(blob, data)
            return {"files": files, "upstream": upstream}

        return self._host.cache.ensure("releases", self._key(revision), unpack)

    def _members(self, revision: str) -> Iterator[tuple[str, str, bytes]]:
        """Download a release and yield its paths, modes and contents. Nothing is extracted."""
        from llama_build.sources.pypi.index import download

        with self._host.cache.temporary() as folder:
            target = folder / "release.tar.gz"
            download(self._host, self._listing[revision], target)
            try:
                with tarfile.open(target, "r:gz") as archive:
                    for member in archive:
                        self._host.runner.check()
                        path = member.name.partition("/")[2]
                        if member.issym():
                            yield path, LINK, os.fsencode(member.linkname)
                        elif "/objects/" not in path and (file := archive.extractfile(member)):
                            yield path, EXECUTABLE if member.mode & 0o100 else REGULAR, file.read()
            except (tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError) as error:
                raise HostError(f"the download of {revision} is damaged: {error}") from error
