"""Upstream's own binaries."""

import fnmatch
import logging
from functools import partial
from pathlib import Path
from threading import Event

from llama_build import upstream
from llama_build.cache import Entry, digest
from llama_build.errors import HostError, InputError, Untestable
from llama_build.github import Project
from llama_build.host import Host
from llama_build.native.options import Build, Level
from llama_build.net import Asset, Missing, sha256_of
from llama_build.prebuilt.archives import unpack
from llama_build.prebuilt.base import Listing, Published
from llama_build.sources.base import History
from llama_build.system import files

logger = logging.getLogger(__name__)

_EXTENSIONS = (".zip",) if files.SYSTEM == "windows" else (".tar.gz", ".zip")


def _variants(backend: str) -> list[str]:
    known = upstream.ARCHIVES[files.SYSTEM].get(backend, ())
    return [variant.format(files.processor()) for variant in known]


def _patterns(revision: str, backend: str) -> list[str]:
    """Return the patterns that the archive's name may match, best first."""
    stems = [f"llama-{revision}-bin-{variant}" for variant in _variants(backend)]
    return [stem + extension for stem in stems for extension in _EXTENSIONS]


class UpstreamBuilds(Published):
    name, publisher = "releases", "upstream"

    def __init__(self, host: Host, backend: str = "cpu") -> None:
        super().__init__(host, backend, Project.address())
        self._project = Project(host, self._downloader)
        self._accepted: dict[str, Entry] = {}

    def _list(self) -> Listing:
        return self._project.tags()

    def builds_by_commit(self) -> dict[str, str]:
        """List the builds anew, since a clone may hold commits that the cached listing lacks."""
        if not self._is_fresh:
            self._listing = self._refresh()
        return {commit: name for name, commit in self._listing.items()}

    def history(self, old: str, new: str) -> History:
        """With no paths at all, a timeline would download each of thousands of builds."""
        parents = super().history(old, new).parents
        return History(parents, {name: [] for name in parents})

    def _may_have(self, revision: str, backend: str) -> bool:
        return True

    def require(self, backend: str) -> None:
        if not _variants(backend):
            raise InputError(f"upstream publishes no {backend} builds for {files.SYSTEM}")

    def _key(self, revision: str, backend: str) -> str:
        return digest(self._address, self._listing[revision], _variants(backend))[:20]

    def _guess(self, revision: str, backend: str) -> dict[str, Asset]:
        names = [name for name in _patterns(revision, backend) if "*" not in name]
        if not names:
            raise HostError(
                f"the names of {backend} builds cannot be guessed, and the files of {revision}"
                f" cannot be listed: {self._project.how_to_list(revision)}"
            )
        return {name: self._project.asset(revision, name) for name in names}

    def _store(self, revision: str, backend: str, unwanted: Event) -> tuple[Asset, Asset | None]:
        """Download the best archive. Return it, with that of the CUDA runtime for it."""
        listed, patterns = self._project.assets(revision), _patterns(revision, backend)
        assets = self._guess(revision, backend) if listed is None else listed
        for name in (
            name for pattern in patterns for name in fnmatch.filter(sorted(assets), pattern)
        ):
            try:
                self._downloader.store(assets[name], unwanted)
            except Missing:
                continue
            if listed:
                self._project.remember(revision, listed)
            runtimes = filter(None, map(assets.get, upstream.runtime_archives(name)))
            return assets[name], next(runtimes, None)
        raise Untestable(f"its release has no {' or '.join(patterns)}")

    def prefetch(self, revision: str, backend: str, unwanted: Event) -> None:
        self._store(revision, backend, unwanted)

    def fetch(self, revision: str, backend: str) -> Build:
        key = self._key(revision, backend)
        with self._host.cache.making("builds", key):
            if key not in self._accepted:
                self._accepted[key] = self._cached(revision, key) or self._make(revision, backend)
        entry = self._accepted[key]
        folders = [entry.path / "bin"]
        if runtime := entry.facts["runtime"]:
            folders.append(self._runtime(self._project.asset(revision, *runtime)))
        return Build(entry.path, Level.DOWNLOADED, backend, folders)

    def _cached(self, revision: str, key: str) -> Entry | None:
        cache = self._host.cache
        for entry in filter(None, (cache.get("builds", k) for k in cache.keys("builds", key))):
            if not self._project.contradicts(revision, *entry.facts["archive"]):
                return entry
            logger.warning("The cached %s is not the published one, and is fetched again", revision)
            cache.discard(entry)
        return None

    def _make(self, revision: str, backend: str) -> Entry:
        archive, runtime = self._store(revision, backend, Event())
        with self._host.cache.temporary() as folder:
            sha256 = self._unpack(archive, folder)
            if files.HAS_LINKS:  # scripts then find the libraries where other builds have them
                (folder / "lib").symlink_to("bin")
            if Build(folder, Level.DOWNLOADED).library.exists():
                self._project.write_headers(revision, folder / "include")
            (folder / "build.log").write_text(f"Unpacked from {archive.name}\n")
            facts = {
                "archive": [archive.name, sha256],
                "runtime": runtime and [runtime.name, runtime.sha256],
            }
            # With the digest in the key, no probe of a wrong archive passes for the right one's.
            key = f"{self._key(revision, backend)}-{sha256[:12]}"
            return self._host.cache.put("builds", key, folder, facts)

    def _runtime(self, archive: Asset) -> Path:
        """Unpack the CUDA runtime, which is large, once for all releases with its version."""
        key = digest(self._address, archive.name.partition("-bin-")[2])
        try:
            entry = self._host.cache.ensure("runtimes", key, partial(self._unpack, archive))
        except Untestable as error:
            raise HostError(f"cannot get the CUDA runtime: {error}") from error
        return entry.path / "bin"

    def _unpack(self, archive: Asset, folder: Path) -> str:
        """Return the archive's digest. Unpacking checks it against its own checksums."""
        with self._host.cache.temporary() as scratch:
            path = scratch / Path(archive.name).name
            self._downloader.take(archive, path)
            unpack(path, folder / "bin")
            return archive.sha256 or sha256_of(path)
