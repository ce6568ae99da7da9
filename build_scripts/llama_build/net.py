"""The one way to download: small answers, parts of files, and whole files that can resume."""

import contextlib
import hashlib
import io
import logging
import re
import shutil
import tarfile
import time
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from functools import cached_property, partial
from pathlib import Path
from threading import Event
from typing import Any, TypeVar
from urllib.parse import urlsplit
from urllib.request import url2pathname

import httpx2

from llama_build.cache import digest
from llama_build.errors import HostError, InputError, Untestable
from llama_build.host import Host
from llama_build.progress import Progress
from llama_build.urls import without_secrets

logger = logging.getLogger(__name__)

T = TypeVar("T")

TIMEOUT = 120  # a mirror may fetch a file itself before it sends the first byte
_PAUSES = (0.2, 1.0)  # seconds before each further try, if the last one brought nothing
_LONGEST_WAIT, _MOST_WAITS = 120, 3  # for a limit; past these, the user is told when to come back
_UNSTATED_WAIT = 60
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


class Limited(HostError):
    """The server takes no more of our requests for longer than is worth waiting."""


class Unwanted(Exception):
    """A download was called off. What has arrived is kept."""


def shown(url: str) -> str:
    """A URL without its login and its query, either of which may hold a token."""
    return without_secrets(url).partition("?")[0]


def _cause(error: Exception) -> str:
    if isinstance(error, httpx2.HTTPStatusError):  # its own words quote the URL
        return f"status {error.response.status_code}"
    return without_secrets(str(error)).partition("\n")[0]


def _seconds_to_wait(answer: httpx2.Response) -> float | None:
    """None unless the answer is a limit. The source is GitHub's "Rate limits for the REST API"."""
    headers = answer.headers
    if answer.status_code not in (403, 429, 503):
        return None
    with contextlib.suppress(ValueError):
        if stated := headers.get("Retry-After"):
            if stated.isdecimal():
                return int(stated)
            return parsedate_to_datetime(stated).timestamp() - time.time()
        if headers.get("X-RateLimit-Remaining") == "0":
            return int(headers.get("X-RateLimit-Reset", "")) - time.time() + 1
    return _UNSTATED_WAIT if answer.status_code == 429 else None


def _raise_if_passing(answer: httpx2.Response) -> httpx2.Response:
    """Raise for an answer that another try may change."""
    if answer.is_server_error or _seconds_to_wait(answer) is not None:
        answer.raise_for_status()
    return answer


class _Stream(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._rest = chunks, b""

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or next(self._chunks, b"")
        size = min(len(buffer), len(self._rest))
        buffer[:size], self._rest = self._rest[:size], self._rest[size:]
        return size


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
        """Get a small answer, whatever its status but for a limit or the server's failure."""
        return self._wait(url, lambda: _raise_if_passing(self._client.get(url, headers=headers)))

    def read(self, url: str, headers: Mapping[str, str] | None = None) -> bytes | None:
        """A small file, or None if there is none."""
        answer = self.ask(url, headers)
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
                if (status := _raise_if_passing(answer).status_code) in (401, 403, 404, 410):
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

    def skim(self, url: str, wanted: re.Pattern[str], last: re.Pattern[str]) -> dict[str, bytes]:
        """Get small files from the start of a gzipped tar, by their paths below its one folder.

        The download ends with the first path that matches `last`. May raise `Missing`.
        """

        def receive() -> dict[str, bytes]:
            found = {}
            with self._client.stream("GET", url, headers=_AS_STORED) as answer:
                if answer.status_code in (404, 410):
                    raise Missing(f"{shown(url)} is missing")
                stream = _Stream(answer.raise_for_status().iter_raw())
                with tarfile.open(fileobj=stream, mode="r|gz") as archive:
                    for member in archive:
                        path = member.name.partition("/")[2]
                        is_wanted = member.isfile() and wanted.fullmatch(path)
                        if is_wanted and (file := archive.extractfile(member)):
                            found[path] = file.read()
                        if last.fullmatch(path):
                            break
            return found

        try:
            return self._wait(url, receive)
        except (tarfile.TarError, zlib.error) as error:
            raise HostError(f"{shown(url)} is damaged: {error}") from error

    def _wait(
        self,
        url: str,
        request: Callable[[], T],
        arrived: Callable[[], int] = int,
        attempt: str = "",
    ) -> T:
        try:
            return self._host.runner.abandonable(partial(self._persist, url, request, arrived))
        except httpx2.InvalidURL as error:
            raise InputError(f"{shown(url)} is not a URL: {_cause(error)}") from error
        except httpx2.HTTPError as error:
            attempt = attempt or f"fetch {shown(url)}"
            raise HostError(f"cannot {attempt}: {_cause(error)}") from error

    def _persist(self, url: str, request: Callable[[], T], arrived: Callable[[], int]) -> T:
        """Wait out a short limit, and try again for as long as each try brings more bytes."""
        pauses, waits, most = list(_PAUSES), 0, arrived()
        while True:
            try:
                return request()
            except httpx2.HTTPError as error:
                answer = error.response if isinstance(error, httpx2.HTTPStatusError) else None
                if answer is not None and (seconds := _seconds_to_wait(answer)) is not None:
                    waits += 1
                    self._wait_out(url, max(0, seconds), waits)
                elif arrived() > most:
                    most = arrived()
                elif pauses:
                    time.sleep(pauses.pop(0))
                else:
                    raise

    def _wait_out(self, url: str, seconds: float, attempt: int) -> None:
        server, end = urlsplit(url).hostname, time.monotonic() + seconds
        if seconds > _LONGEST_WAIT or attempt > _MOST_WAITS:
            raise Limited(
                f"{server} limits requests, and takes no more for about {seconds // 60 + 1:.0f} min"
                f" ({shown(url)}): run this again then. All that was downloaded is kept"
            )
        logger.warning("%s limits requests: waiting %.0f s, as it asks", server, seconds)
        while time.monotonic() < end:
            self._host.runner.check()
            time.sleep(0.1)

    @contextlib.contextmanager
    def _place(self, asset: Asset) -> Iterator[Path]:
        """The asset's folder in the cache, which nobody else uses meanwhile.

        The digest is no part of the key, so a download can start before that is known.
        """
        key = digest(asset.url, asset.version)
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
                receive = partial(self._receive, asset, part, unwanted)
                self._wait(asset.url, receive, partial(_size, part), f"download {asset.name}")
                part.rename(whole)
                self._host.counts["downloads"] += 1
            if not asset.sha256 or sha256_of(whole) == asset.sha256:
                return whole
            whole.unlink()
        raise Untestable(f"{asset.name} is damaged: it does not have the published digest")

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
