"""List and download llama-cpp-python's source releases through the user's package index."""

import os
import re
import sys
from functools import lru_cache
from pathlib import Path
from typing import TypedDict, cast

import httpx2
import unearth

from llama_build.errors import HostError, Untestable
from llama_build.host import Host
from llama_build.net import TIMEOUT, Asset, Downloader

_PROJECT = "llama-cpp-python"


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
    finder.session.timeout = TIMEOUT  # type: ignore[attr-defined]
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


def _downloader(host: Host) -> Downloader:
    """It has the index's login, from its URL, `.netrc` or the keyring."""
    return Downloader(host, cast(httpx2.Client, _finder(host).session).auth)


def download(host: Host, listing: Listing, target: Path) -> None:
    try:
        _downloader(host).take(Asset(listing["url"], listing["sha256"]), target)
    except Untestable as error:  # a release is on the index whole, or not at all
        raise HostError(f"cannot download from the package index: {error}") from error


def read_early_file(host: Host, listing: Listing, path: str) -> bytes:
    """Download a release only as far as this file. The answer is empty if it has none."""
    wanted = re.compile(re.escape(path))
    try:
        return _downloader(host).skim(listing["url"], wanted, wanted).get(path, b"")
    except Untestable as error:
        raise HostError(f"cannot download from the package index: {error}") from error
