"""What upstream's project on GitHub, or a mirror of it, says about its releases."""

import logging
import os
import re
from pathlib import Path

from llama_build import upstream
from llama_build.cache import digest
from llama_build.errors import HostError, InputError
from llama_build.host import Host
from llama_build.net import Asset, Downloader
from llama_build.sources import UPSTREAM
from llama_build.urls import without_secrets

logger = logging.getLogger(__name__)

API = "https://api.github.com/repos/ggml-org/llama.cpp"
_MIRROR = "LLAMA_BISECT_RELEASES_MIRROR"
# An annotated tag is followed by its commit, as NAME^{}.
_TAG = re.compile(r"([0-9a-f]{40})[ \t]refs/tags/(b[1-9][0-9]*)(?:\^\{\})?$", re.MULTILINE)
_OWN_INCLUDE = re.compile(r'^\s*#\s*include\s*"([\w-]+\.h)"', re.MULTILINE)
_HEADER_FOLDERS = {"include/": "ggml/include/", "": ""}  # of llama.h, and then of ggml's


class Project:
    """Only `assets` uses the API, which allows 60 requests an hour without a token."""

    def __init__(self, host: Host, downloader: Downloader) -> None:
        self._host, self._downloader = host, downloader
        self._is_limited = self._is_unreachable = False

    @staticmethod
    def address() -> str:
        address = os.environ.get(_MIRROR, "").rstrip("/") or UPSTREAM
        if not address.startswith(("http://", "https://")):
            raise InputError(f"{_MIRROR} must be an http:// or https:// address")
        return address

    def how_to_list(self, tag: str) -> str:
        if self.address() == UPSTREAM:
            return "set GITHUB_TOKEN, or wait for the API's limit to pass"
        return f"the mirror does not give releases/tags/{tag}"

    def tags(self) -> dict[str, str]:
        """Each build's commit. git's own listing has them all, where the API stops at 1,000."""
        listing = self._downloader.read(f"{self.address()}/info/refs?service=git-upload-pack")
        found = _TAG.findall((listing or b"").decode(errors="replace").replace("\r", ""))
        if not found:
            fault = "is missing" if listing is None else "has no line `FULL_HASH refs/tags/bN`"
            raise HostError(f"{without_secrets(self.address())}/info/refs {fault}")
        return {tag: commit for commit, tag in found}

    def asset(self, tag: str, name: str, sha256: str = "") -> Asset:
        return Asset(f"{self.address()}/releases/download/{tag}/{name}", sha256)

    def assets(self, tag: str) -> dict[str, Asset] | None:
        """A release's files by name, or None if they cannot be listed."""
        cache, key = self._host.cache, digest(self.address(), tag)
        with cache.making("assets", key):
            digests = cache.peek("assets", key) or self._ask_for_digests(tag)
        if digests is None:
            return None
        return {name: self.asset(tag, name, sha256) for name, sha256 in digests.items()}

    def remember(self, tag: str, assets: dict[str, Asset]) -> None:
        """Cache a listing that has proved right. Any other may be of an unfinished release."""
        digests = {name: asset.sha256 for name, asset in assets.items()}
        self._host.cache.ensure("assets", digest(self.address(), tag), lambda _: digests)

    def contradicts(self, tag: str, name: str, sha256: str) -> bool:
        """Whether a release is known not to hold this file. A listing that agrees is kept."""
        if self._is_unreachable:
            return False
        try:
            assets = self.assets(tag)
        except HostError:  # a build that is in the cache needs no network
            self._is_unreachable = True
            return False
        if assets is None:
            return False
        if name not in assets or assets[name].sha256 not in ("", sha256):
            return True
        self.remember(tag, assets)
        return False

    def _ask_for_digests(self, tag: str) -> dict[str, str] | None:
        if self._is_limited:
            return None
        is_github = self.address() == UPSTREAM
        token = is_github and (os.environ.get("GITHUB_TOKEN") or os.environ.get("GH_TOKEN"))
        answer = self._downloader.ask(
            f"{API if is_github else self.address()}/releases/tags/{tag}",
            {"Authorization": f"Bearer {token.strip()}"} if token else None,
        )
        if answer.status_code == 401 and token:
            raise HostError("GitHub refuses the token in GITHUB_TOKEN or GH_TOKEN")
        if answer.status_code in (403, 429) or answer.headers.get("x-ratelimit-remaining") == "0":
            logger.warning(
                "GitHub's API limit is reached, so archives are checked only against their own"
                " checksums for now; GITHUB_TOKEN raises the limit"
            )
            self._is_limited = True
        if answer.status_code == 404 and is_github:
            return {}
        if not answer.is_success:
            return None
        try:
            files = answer.json()["assets"]
            return {f["name"]: (f.get("digest") or "").removeprefix("sha256:") for f in files}
        except (ValueError, LookupError, TypeError) as error:
            raise HostError(
                f"the listing of release {tag} is not what GitHub's API gives"
            ) from error

    def write_headers(self, tag: str, folder: Path) -> None:
        """`llama.h` and what it includes, which no archive holds."""
        root = f"{self.address()}/raw/{tag}/"
        for own_folder, others_folder in _HEADER_FOLDERS.items():
            if text := self._downloader.read(f"{root}{own_folder}llama.h"):
                folder.mkdir()
                self._write_with_includes(folder / "llama.h", text, root + others_folder)
                return
        raise HostError(f"{without_secrets(root)} has no include/llama.h and no llama.h")

    def _write_with_includes(self, path: Path, text: bytes, others: str) -> None:
        path.write_bytes(text)
        for name in _OWN_INCLUDE.findall(text.decode(errors="replace")):
            if path.with_name(name).exists() or upstream.BACKEND_HEADER.fullmatch(name):
                continue
            included = self._downloader.read(others + name)
            if included is None:
                raise HostError(f"{without_secrets(others)}{name} is missing")
            self._write_with_includes(path.with_name(name), included, others)
