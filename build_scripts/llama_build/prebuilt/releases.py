"""Upstream's own binaries."""

import contextlib
import fnmatch
import logging
import os
import shutil
from collections.abc import Iterable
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


def _share(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # the file system has no hard links
        shutil.copy2(source, target)


def _finish(folder: Path, archive: str) -> None:
    if files.HAS_LINKS:  # scripts then find the libraries where other builds have them
        (folder / "lib").symlink_to("bin")
    (folder / "build.log").write_text(f"Unpacked from {archive}\n")


class UpstreamBuilds(Published):
    name, publisher = "releases", "upstream"

    def __init__(self, host: Host, backend: str = "cpu", cuda_version: int | None = None) -> None:
        super().__init__(host, backend, cuda_version, Project.address())
        self._accepted: dict[str, Entry] = {}
        self._last_endings: dict[str, str] = {}
        """For each backend, what followed the tag in the name of the archive last used."""
        self._last_runtimes: dict[str, Asset] = {}

    def _list(self) -> Listing:
        return self._project.builds()

    def _variants(self, backend: str) -> list[str]:
        known = upstream.ARCHIVES[files.SYSTEM].get(backend, ())
        cuda = self._cuda_version if backend == "cuda" else None
        return [variant.format(files.processor(), cuda=cuda) for variant in known]

    def _patterns(self, revision: str, backend: str) -> list[str]:
        """Return the patterns that the archive's name may match, best first."""
        stems = [f"llama-{revision}-bin-{variant}" for variant in self._variants(backend)]
        extensions = (".zip",) if files.SYSTEM == "windows" else (".tar.gz", ".zip")
        return [stem + extension for stem in stems for extension in extensions]

    def _matching(self, names: Iterable[str], revision: str, backend: str) -> list[str]:
        patterns = self._patterns(revision, backend)
        return [name for pattern in patterns for name in fnmatch.filter(sorted(names), pattern)]

    def builds_by_commit(self) -> dict[str, str]:
        """List the builds anew, since a clone may hold commits that the cached listing lacks."""
        self._refresh()
        return {commit: name for name, commit in self._listing.items()}

    def history(self, old: str, new: str) -> History:
        """With no paths at all, a timeline would download each of thousands of builds."""
        parents = super().history(old, new).parents
        return History(parents, {name: [] for name in parents})

    def _may_have(self, revision: str, backend: str) -> bool:
        return True

    def _has(self, revision: str) -> bool:
        if self._host.cache.keys("builds", self._key(revision, self._backend)):
            return True
        listed = self._project.assets(revision)
        return listed is None or bool(self._matching(listed, revision, self._backend))

    def require(self, backend: str) -> None:
        if not self._variants(backend):
            raise InputError(f"upstream publishes no {backend} builds for {files.SYSTEM}")

    def _key(self, revision: str, backend: str) -> str:
        return digest("bare", self._address, self._listing[revision], self._variants(backend))[:20]

    def _guesses(self, revision: str, backend: str) -> list[Asset]:
        """Archives that the release may have. Their names seldom change from one to the next."""
        names = [name for name in self._patterns(revision, backend) if "*" not in name]
        if ending := self._last_endings.get(backend):
            names.insert(0, f"llama-{revision}{ending}")
        return [self._project.asset(revision, name) for name in dict.fromkeys(names)]

    def _store_first(self, archives: Iterable[Asset], unwanted: Event) -> Asset | None:
        for archive in archives:
            with contextlib.suppress(Missing):
                self._downloader.store(archive, unwanted)
                return archive
        return None

    def _store(self, revision: str, backend: str) -> tuple[Asset, Asset | None]:
        """Download the best archive. Return it, with that of the CUDA runtime for it."""
        listed = self._project.assets(revision)
        if listed is None:
            archives = self._guesses(revision, backend)
        else:
            archives = [listed[name] for name in self._matching(listed, revision, backend)]
        archive, patterns = self._store_first(archives, Event()), self._patterns(revision, backend)
        if not archive and listed is None and any("*" in pattern for pattern in patterns):
            raise HostError(
                f"the name of the {backend} build of {revision} cannot be guessed, and its files"
                f" cannot be listed: {self._project.how_to_list(revision)}"
            )
        if not archive:
            raise Untestable(f"its release has no {' or '.join(patterns)}")
        if listed is None:  # the runtime is then that of the neighbour whose name was followed
            return archive, self._last_runtimes.get(backend)
        self._project.remember(revision, listed)
        runtimes = filter(None, map(listed.get, upstream.runtime_archives(archive.name)))
        return archive, next(runtimes, None)

    def prefetch(self, revision: str, backend: str, unwanted: Event) -> None:
        """Half of these downloads are never used, so none may cost a request that counts."""
        self._store_first(self._guesses(revision, backend), unwanted)

    def fetch(self, revision: str, backend: str, with_headers: bool = True) -> Build:
        key = self._key(revision, backend)
        with self._host.cache.making("builds", key):
            if key not in self._accepted:
                try:
                    entry = self._cached(revision, key) or self._make(revision, backend)
                except Untestable:
                    self._project.forget(revision)  # its upload may still be going on
                    raise
                self._accepted[key] = entry
        entry = self._accepted[key]
        self._last_endings[backend] = entry.facts["archive"][0].removeprefix(f"llama-{revision}")
        prefix, linked_to, runtimes = entry.path, None, []
        if with_headers and Build(prefix, Level.DOWNLOADED).library.exists():
            prefix, linked_to = self._with_headers(revision, entry), entry.path
        if runtime := entry.facts["runtime"]:
            self._last_runtimes[backend] = Asset(self._address + runtime[0], runtime[1])
            runtimes = [self._runtime(self._last_runtimes[backend])]
        folders = [prefix / "bin", *runtimes]
        return Build(prefix, Level.DOWNLOADED, backend, folders, linked_to=linked_to)

    def _with_headers(self, revision: str, bare: Entry) -> Path:
        """It is an entry of its own, so that the download outlasts a failure to get them."""

        def make(folder: Path) -> None:
            self._project.write_headers(revision, folder / "include")
            shutil.copytree(bare.path / "bin", folder / "bin", symlinks=True, copy_function=_share)
            _finish(folder, bare.facts["archive"][0])

        return self._host.cache.ensure("builds", digest("headers and", bare.path.name), make).path

    def _cached(self, revision: str, key: str) -> Entry | None:
        cache = self._host.cache
        for entry in filter(None, (cache.get("builds", k) for k in cache.keys("builds", key))):
            if not self._project.contradicts(revision, *entry.facts["archive"]):
                return entry
            logger.warning("The cached %s is not the published one, and is fetched again", revision)
            cache.discard(entry)
        return None

    def _make(self, revision: str, backend: str) -> Entry:
        archive, runtime = self._store(revision, backend)
        with self._host.cache.temporary() as folder:
            sha256 = self._unpack(archive, folder)
            _finish(folder, archive.name)
            facts = {
                "archive": [archive.name, sha256],
                "runtime": runtime and [runtime.url.removeprefix(self._address), runtime.sha256],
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
