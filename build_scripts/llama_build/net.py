"""The one way to download: small answers, parts of files, and whole files that can resume."""

import contextlib
import hashlib
import re
import shutil
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from threading import Event
from typing import TypeVar
from urllib.parse import urlsplit
from urllib.request import url2pathname

import httpx2

from llama_build.cache import digest
from llama_build.errors import HostError, InputError, Untestable
from llama_build.host import Host
from llama_build.progress import Progress
from llama_build.urls import without_secrets

T = TypeVar("T")

TIMEOUT = 120  # a mirror may fetch a file itself before it sends the first byte
_PAUSES = (0.2, 1.0)  # seconds before each further try, if the last one brought nothing
_WORTH_TELLING = 5_000_000  # bytes
_AS_STORED = {"Accept-Encoding": "identity"}  # or sizes and ranges would be of other bytes


@dataclass(frozen=True)
class Asset:
    url: str
    sha256: str = ""
    """The published digest, or empty if there is none."""
    version: str = ""
    """Where there is no digest, this keeps a download from resuming on another upload's bytes."""

    @property
    def name(self) -> str:
        return self.url.partition("?")[0].rpartition("/")[2]


@dataclass(frozen=True)
class Part:
    data: bytes
    size: int
    """The whole file's size, or 0 if the server does not say."""
    version: str
    """It changes with each upload, and is empty if the server has no such mark."""


class Missing(Untestable):
    """The server has no such file, or will not give it to us."""


class Unwanted(Exception):
    """A download was called off. What has arrived is kept."""


def shown(url: str) -> str:
    """A URL without its login and its query, either of which may hold a token."""
    return without_secrets(url).partition("?")[0]


def _cause(error: Exception) -> str:
    if isinstance(error, httpx2.HTTPStatusError):  # its own words quote the URL
        return f"status {error.response.status_code}"
    return without_secrets(str(error)).partition("\n")[0]


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


class Downloader:
    """Thread-safe. Trouble with the network or the server is a `HostError`."""

    def __init__(self, host: Host, auth: httpx2.Auth | None = None) -> None:
        self._host, self._auth = host, auth

    @cached_property
    def _client(self) -> httpx2.Client:
        return httpx2.Client(auth=self._auth, follow_redirects=True, timeout=TIMEOUT)

    def ask(self, url: str, headers: Mapping[str, str] | None = None) -> httpx2.Response:
        """Get a small answer, whatever its status."""
        return self._wait(url, lambda: self._client.get(url, headers=headers))

    def read(self, url: str) -> bytes | None:
        """A small file, or None if there is none."""
        answer = self.ask(url)
        if answer.status_code == 404:
            return None
        if not answer.is_success:
            raise HostError(f"cannot read {shown(url)}: status {answer.status_code}")
        return answer.content

    def part(self, url: str, start: int, end: int, headers: Mapping[str, str]) -> Part:
        """Get a range of a file, which is shorter where the file ends. May raise `Missing`."""
        asked = {**headers, **_AS_STORED, "Range": f"bytes={start}-{end - 1}"}

        def receive() -> Part:
            with self._client.stream("GET", url, headers=asked) as answer:
                if (status := answer.status_code) in (401, 403, 404, 410):
                    raise Missing(f"{shown(url)} is missing, private or gated (status {status})")
                if status == 416:  # the range starts past the end
                    return Part(b"", 0, "")
                answer.raise_for_status()
                offset = start if status == 206 else 0  # some servers know no ranges
                data = bytearray()
                for chunk in answer.iter_bytes():
                    data += chunk
                    if offset + len(data) >= end:
                        break
            given = answer.headers
            size = re.search(r"\d+$", given.get("Content-Range") or given.get("Content-Length", ""))
            version = given.get("ETag") or given.get("Last-Modified") or ""
            wanted = bytes(data[start - offset : end - offset])
            return Part(wanted, int(size[0]) if size else 0, version)

        return self._wait(url, receive)

    def _wait(self, url: str, request: Callable[[], T]) -> T:
        try:
            return self._host.runner.abandonable(request)
        except httpx2.InvalidURL as error:
            raise InputError(f"{shown(url)} is not a URL: {_cause(error)}") from error
        except httpx2.HTTPError as error:
            raise HostError(f"cannot fetch {shown(url)}: {_cause(error)}") from error

    @contextlib.contextmanager
    def _place(self, asset: Asset) -> Iterator[Path]:
        """The asset's folder in the cache, which nobody else uses meanwhile."""
        key = digest(asset.url, asset.sha256, asset.version)
        folder = self._host.cache.ensure("downloads", key, lambda _: None, growing=True).path
        with self._host.locked(folder / "lock"):
            yield folder

    def store(self, asset: Asset, unwanted: Event | None = None) -> None:
        """Get an asset into the cache, for `take`."""
        with self._place(asset) as folder:
            self._complete(asset, folder, unwanted or Event())

    def take(self, asset: Asset, target: Path) -> None:
        """Move an asset out of the cache. Raise `Untestable` if it is missing or damaged."""
        with self._place(asset) as folder:
            self._complete(asset, folder, Event()).rename(target)

    def _complete(self, asset: Asset, folder: Path, unwanted: Event) -> Path:
        whole, part = folder / "whole", folder / "part"
        for _ in range(2):  # the first may have resumed from damaged bytes
            if not whole.exists():
                self._wait(asset.url, lambda: self._persist(asset, part, unwanted))
                part.rename(whole)
                self._host.counts["downloads"] += 1
            if not asset.sha256 or sha256_of(whole) == asset.sha256:
                return whole
            whole.unlink()
        raise Untestable(f"{asset.name} is damaged: it does not have the published digest")

    def _persist(self, asset: Asset, part: Path, unwanted: Event) -> None:
        """Try again for as long as each try brings something."""
        pauses, most = list(_PAUSES), _size(part)
        while True:
            try:
                return self._receive(asset, part, unwanted)
            except httpx2.HTTPError as error:
                if _size(part) > most:
                    most = _size(part)
                    continue
                if not pauses:
                    raise HostError(f"cannot download {asset.name}: {_cause(error)}") from error
                time.sleep(pauses.pop(0))

    def _receive(self, asset: Asset, part: Path, unwanted: Event) -> None:
        if asset.url.startswith("file:"):
            shutil.copyfile(url2pathname(urlsplit(asset.url).path), part)
            return
        headers = dict(_AS_STORED)
        if _size(part):
            headers["Range"] = f"bytes={_size(part)}-"
        with self._client.stream("GET", asset.url, headers=headers) as answer:
            if answer.status_code in (404, 410):
                raise Missing(f"{asset.name} is missing")
            if answer.status_code == 416:  # we hold as much as there is, or more
                part.unlink()
            answer.raise_for_status()
            with part.open("ab" if answer.status_code == 206 else "wb") as file:
                size = int(answer.headers.get("Content-Length", 0))
                total = file.tell() + size if size else 0
                progress = Progress(f"Downloading {asset.name}", total, "bytes", file.tell())
                with progress if size >= _WORTH_TELLING or not size else contextlib.nullcontext():
                    for chunk in answer.iter_raw():
                        file.write(chunk)
                        self._host.runner.check()
                        if unwanted.is_set():
                            raise Unwanted
                        progress.advance(len(chunk))
