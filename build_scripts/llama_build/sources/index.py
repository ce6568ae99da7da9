"""List and download llama-cpp-python's source releases through the user's package index."""

import hashlib
import os
import re
import sys
from functools import lru_cache
from pathlib import Path
from typing import TypedDict

import httpx2
import unearth

from llama_build.errors import HostError
from llama_build.host import Host
from llama_build.progress import Progress

_PROJECT = "llama-cpp-python"
_TIMEOUT = 120  # a mirror may fetch a file itself before it sends the first byte


class Listing(TypedDict):
    url: str
    sha256: str
    date: str


@lru_cache(1)  # pip takes half a second to start
def _pips_index(host: Host) -> str | None:
    settings = host.runner.run([sys.executable, "-m", "pip", "config", "list"]).log
    return next(iter(re.findall(r"^\w+\.index-url='(.+)'$", settings, re.MULTILINE)), None)


def _finder(host: Host) -> unearth.PackageFinder:
    url = os.environ.get("PIP_INDEX_URL") or os.environ.get("UV_DEFAULT_INDEX") or _pips_index(host)
    finder = unearth.PackageFinder(
        index_urls=[url] if url else [], no_binary=[_PROJECT], ignore_compatibility=True
    )
    finder.session.timeout = _TIMEOUT  # type: ignore[attr-defined]
    return finder


def list_releases(host: Host) -> dict[str, Listing]:
    try:
        packages = list(_finder(host).find_all_packages(_PROJECT, allow_yanked=True))
    except httpx2.HTTPError as error:
        raise HostError(f"cannot reach the package index: {error}") from error
    if not packages:
        raise HostError(f"the package index is out of reach, or does not list {_PROJECT}")
    return {
        str(package.version): Listing(
            url=package.link.url_without_fragment,
            sha256=(package.link.hash_option or {}).get("sha256", [""])[0],
            date=package.link.upload_time.isoformat() if package.link.upload_time else "",
        )
        for package in packages
        if package.link.filename.endswith(".tar.gz")
    }


def download(host: Host, listing: Listing, target: Path) -> None:
    name = listing["url"].rpartition("/")[2]
    checksum = hashlib.sha256()
    try:
        with (
            _finder(host).session.get_stream(listing["url"]) as response,
            target.open("wb") as file,
            Progress(f"Downloading {name}", unit="bytes") as progress,
        ):
            response.raise_for_status()
            size = int(response.headers.get("Content-Length", 0))
            for chunk in response.iter_bytes(1 << 20):
                host.runner.check()
                checksum.update(chunk)
                file.write(chunk)
                progress.update(file.tell(), size)
    except httpx2.HTTPError as error:
        raise HostError(f"cannot download {name}: {error}") from error
    if listing["sha256"] not in ("", checksum.hexdigest()):
        raise HostError(f"the download of {name} is damaged: its checksum is wrong")
    host.counts["downloads"] += 1
