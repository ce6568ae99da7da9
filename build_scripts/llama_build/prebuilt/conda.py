"""conda-forge's builds. Each is an environment, whose files are hard links to shared packages."""

import json
import logging
import re
import sys
from base64 import b64encode
from pathlib import Path
from threading import Event
from typing import Any
from urllib.parse import unquote, urlsplit

import rattler

from llama_build.cache import digest
from llama_build.errors import HostError, InputError, Untestable, blame_host, first_error
from llama_build.host import Host
from llama_build.native.options import Build, Level
from llama_build.net import Asset
from llama_build.prebuilt import conda_child
from llama_build.prebuilt.base import Listing, Published
from llama_build.prebuilt.conda_child import Package
from llama_build.prebuilt.conda_settings import channel_url
from llama_build.process import import_path
from llama_build.progress import Progress
from llama_build.urls import without_secrets

logger = logging.getLogger(__name__)

_PACKAGE = "llama.cpp"
# How a package's build string starts. The source for all that is known of the packages is
# `recipe/recipe.yaml` in conda-forge's `llama.cpp-feedstock`.
_KIND = re.compile(r"cpu|cuda\d\d|vulkan|mps|rocm")
_BACKENDS = {"mps": "metal", "rocm": "hip"}
_VERSION = re.compile(r"[1-9]\d*|1!\d+\.\d+\.\d+")  # a build, or one of upstream's releases


def _unsolvable(revision: str, cause: str) -> HostError | Untestable:
    # A name with two underscores stands for something of the machine's, such as a driver.
    if lacking := re.search(r"\b__([a-z]+)[^,\n]*", cause):
        need = "an NVIDIA driver" if lacking[1] == "cuda" else "something"
        return HostError(f"{revision} needs {need} that this machine lacks ({lacking[0]})")
    return Untestable(f"its dependencies are gone: {_one_line(cause)}")


def _one_line(message: str) -> str:
    return without_secrets(" ".join(message.split()))[:400]


class CondaForge(Published):
    name = publisher = "conda-forge"

    def __init__(self, host: Host, backend: str = "cpu", cuda_version: int | None = None) -> None:
        self._channel, self._system = channel_url(), rattler.Subdir.current()
        self._login = urlsplit(self._channel).netloc.rpartition("@")[0]
        super().__init__(host, backend, cuda_version, f"{self._channel}/{self._system}")

    def _ask(self, job: str, about: str = "", **arguments: object) -> Any:
        """Have a child do one of the jobs of `conda_child`, for the revision `about`."""
        request = json.dumps({"job": job, "arguments": arguments}, default=str).encode()
        command = [sys.executable, "-P", conda_child.__file__]
        done = self._host.runner.run(command, env=import_path(), stdin=request)
        if done.status:
            blame_host("reading conda-forge", done.status, done.log)
            raise HostError(f"reading conda-forge failed: {_one_line(first_error(done.log))}")
        match json.loads(done.output):
            case {"error": "SolverError", "message": cause}:
                raise _unsolvable(about, cause)
            case {"error": "InstallerError", "message": cause}:
                raise HostError(f"cannot unpack conda-forge's build: {_one_line(cause)}")
            case {"message": cause}:
                where = without_secrets(self._channel)
                raise HostError(f"cannot read the channel {where}: {_one_line(cause)}")
            case answer:
                return answer["result"]

    def _ask_the_channel(self, job: str, about: str = "", **arguments: object) -> list[Package]:
        """rattler writes URLs into its cache, so it gets the login as a header."""
        headers = {}
        if self._login:
            user, _, password = map(unquote, self._login.partition(":"))
            headers["Authorization"] = "Basic " + b64encode(f"{user}:{password}".encode()).decode()
        channel = self._channel.replace(f"//{self._login}@", "//", 1)
        listings = self._folder("listings") / "data"
        return list(
            self._ask(job, about, channel=channel, listings=listings, headers=headers, **arguments)
        )

    def _asset(self, package: Package) -> Asset:
        url = package["url"]
        if self._login and urlsplit(url).hostname == urlsplit(self._channel).hostname:
            url = url.replace("//", f"//{self._login}@", 1)
        return Asset(url, package.get("sha256", ""))

    def _folder(self, name: str) -> Path:
        """Return a folder of the cache that rattler fills, and checks itself."""
        return self._host.cache.ensure("conda", name, lambda _: None, growing=True).path

    def _list(self) -> Listing:
        """For each build and backend, a spec that finds its packages."""
        logger.info("Listing conda-forge's builds")
        listing: Listing = {}
        for package in self._ask_the_channel("search", name=_PACKAGE):
            kind, version = _KIND.match(package["build"]), package["version"]
            if kind and _VERSION.fullmatch(version):
                tag = version.replace("1!", "v") if "!" in version else f"b{version}"
                specs = listing.setdefault(tag, {})
                spec = specs[_BACKENDS.get(kind[0], kind[0])] = f"{_PACKAGE} =={version} {kind[0]}*"
                # Every build for Apple silicon has Metal, and since March 2026 most have Vulkan.
                if str(self._system) == "osx-arm64":
                    specs["cpu"] = specs["metal"] = spec
                if kind[0] == "cpu" and any("libvulkan" in n for n in package.get("depends", ())):
                    specs.setdefault("vulkan", spec)
        if not listing:
            where = without_secrets(self._address)
            raise HostError(f"cannot read the channel {where}, or it has no {_PACKAGE}")
        return listing

    def _spec(self, revision: str, backend: str) -> str:
        kind = f"cuda{self._cuda_version}" if backend == "cuda" else backend
        return str(self._listing[revision].get(kind, ""))

    def _may_have(self, revision: str, backend: str) -> bool:
        return bool(self._spec(revision, backend))

    def require(self, backend: str) -> None:
        if not self._numbered(backend):
            raise InputError(f"conda-forge has no {backend} builds for {self._system}")

    def _key(self, revision: str, backend: str) -> str:
        return digest(self._address, self._spec(revision, backend))

    def _solve(self, revision: str, backend: str) -> list[Package]:
        return self._ask_the_channel("solve", revision, spec=self._spec(revision, backend))

    def _lacking(self, packages: list[Package]) -> list[Package]:
        """The packages that are not unpacked yet, largest first."""
        found = self._ask("lacking", packages=packages, cache=self._folder("packages") / "data")
        return sorted(found, key=lambda package: -package.get("size", 0))

    def _store(self, packages: list[Package], unwanted: Event) -> None:
        def store(package: Package) -> None:
            try:
                self._downloader.store(self._asset(package), unwanted)
            except Untestable as error:
                if package["name"] == _PACKAGE:
                    raise
                raise HostError(f"cannot get a dependency: {error}") from error

        self._host.each(store, self._lacking(packages))

    def prefetch(self, revision: str, backend: str, unwanted: Event) -> None:
        self._store(self._solve(revision, backend), unwanted)

    def fetch(self, revision: str, backend: str, with_headers: bool = True) -> Build:
        if not self._may_have(revision, backend):
            self.require(backend)
            nearest = self._nearest(revision, backend)
            raise Untestable(f"conda-forge has no {backend} build of {revision}: try {nearest}")
        cache, key = self._host.cache, self._key(revision, backend)

        def make(folder: Path) -> None:
            packages = self._solve(revision, backend)
            self._store(packages, Event())
            with Progress(f"Unpacking {revision}"):
                self._install(packages, folder, cache.folder_of("builds") / key)
            (folder / "build.log").write_text("".join(p["fn"] + "\n" for p in packages))

        # Its libraries find one another. On a search path they would break the user's programs.
        return Build(cache.ensure("builds", key, make).path, Level.DOWNLOADED, backend, [])

    def _install(self, packages: list[Package], folder: Path, final_place: Path) -> None:
        shared = self._folder("packages")
        with self._host.locked(shared / "lock"), self._host.cache.temporary() as archives:
            urls = {package["fn"]: without_secrets(package["url"]) for package in packages}
            for package in self._lacking(packages):
                path = archives / Path(package["fn"]).name
                self._downloader.take(self._asset(package), path)
                urls[package["fn"]] = path.as_uri()
            self._ask(
                "install",
                packages=[{**package, "url": urls[package["fn"]]} for package in packages],
                cache=shared / "data",
                folder=folder,
                final_place=final_place,
            )
