"""conda-forge's builds. Each is an environment, whose files are hard links to shared packages."""

import asyncio
import logging
import re
from collections.abc import Callable, Coroutine, Sequence
from functools import cached_property
from pathlib import Path
from threading import Event
from typing import Any, TypeVar

import rattler
from rattler.exceptions import GatewayError, InstallerError, SolverError

from llama_build.cache import digest
from llama_build.errors import HostError, InputError, Untestable
from llama_build.host import Host
from llama_build.native.options import Build, Level
from llama_build.prebuilt.base import Listing, Published
from llama_build.prebuilt.conda_settings import channel_url
from llama_build.prebuilt.downloads import Asset
from llama_build.progress import Progress
from llama_build.sources.urls import without_secrets

logger = logging.getLogger(__name__)

T = TypeVar("T")
Record = rattler.RepoDataRecord

_PACKAGE = "llama.cpp"
# How a package's build string starts. Most CPU builds since March 2026 have Vulkan too.
_KINDS = {"cpu": "cpu", "cuda": "cuda", "vulkan": "vulkan", "mps": "metal", "rocm": "hip"}


def _asset(record: Record) -> Asset:
    return Asset(record.url, record.sha256.hex() if record.sha256 else "")


def _one_line(error: Exception) -> str:
    return without_secrets(" ".join(str(error).split()))[:400]


class CondaForge(Published):
    name = publisher = "conda-forge"

    def __init__(self, host: Host, backend: str = "cpu") -> None:
        self._channel, self._system = channel_url(), rattler.Subdir.current()
        super().__init__(host, backend, f"{self._channel}/{self._system}")

    def _wait(self, start: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """In a thread of its own, since our caller may be running an event loop."""
        try:
            return self._host.runner.abandonable(lambda: asyncio.run(start()))
        except GatewayError as error:
            where = without_secrets(self._channel)
            raise HostError(f"cannot read the channel {where}: {_one_line(error)}") from error

    def _folder(self, name: str) -> Path:
        """One that rattler fills, and checks itself."""
        return self._host.cache.ensure("conda", name, lambda _: None, growing=True).path

    @cached_property
    def _gateway(self) -> rattler.Gateway:
        client = rattler.Client.default_client()
        return rattler.Gateway(self._folder("listings") / "data", client=client)

    def _list(self) -> Listing:
        """For each build and backend, a spec that finds its packages."""
        logger.info("Listing conda-forge's builds")
        found = self._wait(
            lambda: self._gateway.query([self._channel], [self._system], [_PACKAGE], False)
        )
        listing: Listing = {}
        for record in (record for records in found for record in records):
            kind = next(filter(str(record.build).startswith, _KINDS), None)
            if kind and re.fullmatch(r"[1-9]\d*", str(record.version)):
                specs = listing.setdefault(f"b{record.version}", {})
                specs[_KINDS[kind]] = f"{_PACKAGE} =={record.version} {kind}*"
                if kind == "cpu" and any("libvulkan" in need for need in record.depends):
                    specs.setdefault("vulkan", specs["cpu"])
        if not listing:
            where = without_secrets(self._address)
            raise HostError(f"cannot read the channel {where}, or it has no {_PACKAGE}")
        return listing

    def _may_have(self, revision: str, backend: str) -> bool:
        return backend in self._listing[revision]

    def require(self, backend: str) -> None:
        if not self._numbered(backend):
            raise InputError(f"conda-forge has no {backend} builds for {self._system}")

    def _key(self, revision: str, backend: str) -> str:
        return digest(self._address, self._listing[revision][backend])

    def _solve(self, revision: str, backend: str) -> list[Record]:
        def solve() -> Coroutine[Any, Any, list[Record]]:
            spec, machine = self._listing[revision][backend], rattler.VirtualPackage.detect()
            return rattler.solve([self._channel], [spec], self._gateway, virtual_packages=machine)

        try:
            return self._wait(solve)
        except SolverError as error:
            # A name with two underscores stands for something of the machine's, such as a driver.
            if lacking := re.search(r"\b__([a-z]+)[^,\n]*", str(error)):
                need = "an NVIDIA driver" if lacking[1] == "cuda" else "something"
                raise HostError(
                    f"{revision} needs {need} that this machine lacks ({lacking[0]})"
                ) from error
            raise Untestable(f"its dependencies are gone: {_one_line(error)}") from error

    @cached_property
    def _packages(self) -> rattler.PackageCache:
        layer = rattler.PackageCacheLayer(self._folder("packages") / "data")
        return rattler.PackageCache.from_layers(
            [layer.with_validation_mode(rattler.ValidationMode.full())]
        )

    def _lacking(self, records: Sequence[Record]) -> list[Record]:
        index = self._wait(self._packages.index)
        return [record for record in records if not index.contains_record(record)]

    def _store(self, records: Sequence[Record], unwanted: Event) -> None:
        def store(record: Record) -> None:
            try:
                self._downloader.store(_asset(record), unwanted)
            except Untestable as error:
                if record.name.normalized == _PACKAGE:
                    raise
                raise HostError(f"cannot get a dependency: {error}") from error

        self._host.each(store, sorted(self._lacking(records), key=lambda r: -(r.size or 0)))

    def prefetch(self, revision: str, backend: str, unwanted: Event) -> None:
        self._store(self._solve(revision, backend), unwanted)

    def fetch(self, revision: str, backend: str) -> Build:
        if not self._may_have(revision, backend):
            self.require(backend)
            nearest = self._nearest(revision, backend)
            raise Untestable(f"conda-forge has no {backend} build of {revision}: try {nearest}")
        cache, key = self._host.cache, self._key(revision, backend)

        def make(folder: Path) -> None:
            records = self._solve(revision, backend)
            self._store(records, Event())
            with Progress(f"Unpacking {revision}"):
                self._install(records, folder, cache.folder_of("builds") / key)
            (folder / "build.log").write_text("".join(f"{r.file_name}\n" for r in records))

        # Its libraries find one another. On a search path they would break the user's programs.
        return Build(cache.ensure("builds", key, make).path, Level.DOWNLOADED, backend, [])

    def _install(self, records: list[Record], folder: Path, final_place: Path) -> None:
        def install() -> Coroutine[Any, Any, None]:
            return rattler.install(
                records,
                folder,
                execute_link_scripts=False,
                show_progress=False,
                client=rattler.Client.default_client(),
                alternative_target_prefix=final_place,
                package_cache=self._packages,
            )

        with (
            self._host.locked(self._folder("packages") / "lock"),
            self._host.cache.temporary() as archives,
        ):
            for record in self._lacking(records):
                path = archives / Path(record.file_name).name
                self._downloader.take(_asset(record), path)
                record.url = path.as_uri()
            try:
                self._wait(install)
            except InstallerError as error:
                raise HostError(f"cannot unpack conda-forge's build: {_one_line(error)}") from error
