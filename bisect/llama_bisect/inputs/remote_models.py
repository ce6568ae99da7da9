"""Fetch a model that is not on this machine: its metadata, or if need be all of it."""

import logging
import re
import uuid
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

import httpx2

from llama_bisect.inputs.gguf_metadata import Entries, entries_of
from llama_bisect.inputs.gguf_writing import write_without_tensors
from llama_bisect.inputs.model_names import Remote, shard_names
from llama_build import Host, HostError, InputError, Untestable
from llama_build.cache import digest
from llama_build.convert.folders import fetch_from_the_hub
from llama_build.net import Asset, Downloader
from llama_build.urls import without_secrets

logger = logging.getLogger(__name__)

_FIRST_PART, _GROWTH = 1 << 20, 1.25
_MOST_METADATA = 256 << 20
_TIMEOUT = 120
_PARTIAL, _PAST_THE_END = 206, 416


@dataclass(frozen=True)
class _Part:
    data: bytes
    size: int
    """Of the whole file. 0 if the server does not say."""
    version: str
    """Empty if the server has nothing by which a new upload would show."""


class _File:
    def __init__(self, host: Host, remote: Remote, client: httpx2.Client) -> None:
        self._host, self._remote, self._client = host, remote, client
        self.name = without_secrets(remote.url).partition("?")[0]

    def part(self, start: int, end: int) -> _Part:
        try:
            return self._host.runner.abandonable(lambda: self._receive(start, end))
        except httpx2.InvalidURL as error:
            raise InputError(f"{self.name} is not a URL: {error}") from error
        except httpx2.HTTPError as error:
            cause = without_secrets(str(error)).partition("\n")[0]
            raise HostError(f"cannot fetch {self.name}: {cause}") from error

    def _receive(self, start: int, end: int) -> _Part:
        asked = {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
        headers = {**self._remote.headers, **asked}
        with self._client.stream("GET", self._remote.url, headers=headers) as answer:
            if answer.status_code in (401, 403, 404, 410):
                raise InputError(
                    f"{self.name} is missing, private or gated (status {answer.status_code})"
                )
            if answer.status_code == _PAST_THE_END:
                return _Part(b"", 0, "")
            answer.raise_for_status()
            offset = start if answer.status_code == _PARTIAL else 0  # some servers know no ranges
            data = bytearray()
            for chunk in answer.iter_bytes():
                data += chunk
                if offset + len(data) >= end:
                    break
        given = answer.headers
        size = re.search(r"\d+$", given.get("Content-Range") or given.get("Content-Length") or "")
        version = given.get("ETag") or given.get("Last-Modified") or ""
        return _Part(
            bytes(data[start - offset : end - offset]), int(size[0]) if size else 0, version
        )

    def metadata(self, first: _Part) -> Entries:
        data = first.data
        while not (entries := entries_of(data, self.name)):
            if len(data) > _MOST_METADATA:
                raise InputError(f"{self.name} has over {_MOST_METADATA >> 20} MiB of metadata")
            more = self.part(len(data), max(_FIRST_PART, int(len(data) * _GROWTH)))
            if not more.data:
                raise InputError(f"{self.name} is a truncated GGUF")
            if more.version != first.version:
                raise HostError(f"{self.name} changed while it was being read: run this again")
            data += more.data
        logger.info("Fetched the first %.1f MB of %s", len(data) / 1e6, self.name)
        return entries


def _from_the_hub(host: Host, repo: str, first: str) -> Path:
    shards = [fetch_from_the_hub(host, repo, name) for name in shard_names(first)]
    return shards[0]


def _whole(host: Host, remote: Remote, key: str) -> Path:
    last_part = urlsplit(remote.url).path.rpartition("/")[2]
    names = shard_names(last_part)
    own_names = shard_names(re.sub(r"[^\w.-]|^\.*$", "_", last_part))

    def download(folder: Path) -> None:
        for name, own_name in zip(names, own_names, strict=True):
            url = remote.url.replace(last_part, name)
            try:
                Downloader(host).take(Asset(url, version=key), folder / own_name)
            except Untestable as error:
                raise InputError(str(error)) from error

    return host.cache.ensure("models", key, download, growing=True).path / own_names[0]


def fetch_model(host: Host, remote: Remote, with_weights: bool) -> Path:
    """Models are uploaded anew under their old names, so the server is asked at every run."""
    with httpx2.Client(follow_redirects=True, timeout=_TIMEOUT) as client:
        file = _File(host, remote, client)
        first = file.part(0, 4)
        if first.data != b"GGUF":
            raise InputError(f"{file.name} is not a GGUF file")
        key = digest(file.name, first.size, first.version or uuid.uuid4().hex, with_weights)

        def keep_metadata(folder: Path) -> None:
            write_without_tensors(folder / "metadata.gguf", file.metadata(first))
            host.counts["downloads"] += 1

        if not with_weights:
            return host.cache.ensure("models", key, keep_metadata).path / "metadata.gguf"
    if not host.cache.get("models", key):
        logger.warning("Fetching %s (%s MB)", file.name, f"{first.size / 1e6:,.0f}")
    return (
        _from_the_hub(host, *remote.on_the_hub) if remote.on_the_hub else _whole(host, remote, key)
    )
