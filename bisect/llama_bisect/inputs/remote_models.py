"""Fetch a model that is not on this machine: its metadata, or if need be all of it."""

import logging
import re
import uuid
from pathlib import Path
from urllib.parse import urlsplit

from llama_bisect.inputs.gguf_metadata import Entries, entries_of, write_without_tensors
from llama_bisect.inputs.model_names import Remote, shard_names
from llama_build import Host, HostError, InputError
from llama_build.cache import digest
from llama_build.convert.folders import fetch_from_the_hub
from llama_build.net import Asset, Downloader, Missing, Part, shown

logger = logging.getLogger(__name__)

_FIRST_PART, _GROWTH = 1 << 20, 1.25
_MOST_METADATA = 256 << 20


def _metadata(downloader: Downloader, remote: Remote, first: Part) -> Entries:
    data, name = first.data, shown(remote.url)
    while not (entries := entries_of(data, name)):
        if len(data) > _MOST_METADATA:
            raise InputError(f"{name} has over {_MOST_METADATA >> 20} MiB of metadata")
        end = max(_FIRST_PART, int(len(data) * _GROWTH))
        more = downloader.part(remote.url, len(data), end, remote.headers)
        if not more.data:
            raise InputError(f"{name} is a truncated GGUF")
        if more.version != first.version:
            raise HostError(f"{name} changed while it was being read: run this again")
        data += more.data
    logger.info("Fetched the first %.1f MB of %s", len(data) / 1e6, name)
    return entries


def _from_the_hub(host: Host, repo: str, first: str) -> Path:
    shards = [fetch_from_the_hub(host, repo, name) for name in shard_names(first)]
    return shards[0]


def _whole(host: Host, downloader: Downloader, remote: Remote, key: str) -> Path:
    last_part = urlsplit(remote.url).path.rpartition("/")[2]
    names = shard_names(last_part)
    own_names = shard_names(re.sub(r"[^\w.-]|^\.*$", "_", last_part))

    def download(folder: Path) -> None:
        for name, own_name in zip(names, own_names, strict=True):
            url = remote.url.replace(last_part, name)
            downloader.take(Asset(url, version=key), folder / own_name)

    return host.cache.ensure("models", key, download, growing=True).path / own_names[0]


def _fetch(host: Host, remote: Remote, with_weights: bool) -> Path:
    downloader, name = Downloader(host), shown(remote.url)
    first = downloader.part(remote.url, 0, 4, remote.headers)
    if first.data != b"GGUF":
        raise InputError(f"{name} is not a GGUF file")
    key = digest(name, first.size, first.version or uuid.uuid4().hex, with_weights)

    def keep_metadata(folder: Path) -> None:
        write_without_tensors(folder / "metadata.gguf", _metadata(downloader, remote, first))
        host.counts["downloads"] += 1

    if not with_weights:
        return host.cache.ensure("models", key, keep_metadata).path / "metadata.gguf"
    if not host.cache.get("models", key):
        logger.warning("Fetching %s (%s MB)", name, f"{first.size / 1e6:,.0f}")
    if remote.on_the_hub:
        return _from_the_hub(host, *remote.on_the_hub)
    return _whole(host, downloader, remote, key)


def fetch_model(host: Host, remote: Remote, with_weights: bool) -> Path:
    """Models are uploaded anew under their old names, so the server is asked at every run."""
    try:
        return _fetch(host, remote, with_weights)
    except Missing as error:
        raise InputError(str(error)) from error
