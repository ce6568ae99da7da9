"""What upstream's project on GitHub, or a mirror of it, says about its builds.

The names of tags and archives are those of upstream's `.github/workflows/release-publish.yml` and
`make-release.yml`. Without a token, GitHub allows about 60 requests an hour to its API, and as many
for single files. Downloads of releases do not count.
"""

import logging
import os
import re
from pathlib import Path
from typing import Any

from llama_build import upstream
from llama_build.cache import digest
from llama_build.errors import HostError, InputError
from llama_build.host import Host
from llama_build.net import Asset, Downloader, Limited, Missing
from llama_build.upstream import MIRROR, UPSTREAM
from llama_build.urls import without_secrets

logger = logging.getLogger(__name__)

GITHUB = "https://github.com"
API = "https://api.github.com/repos/ggml-org/llama.cpp"
# An annotated tag is followed by its commit, as NAME^{}.
_TAG = re.compile(
    r"([0-9a-f]{40})[ \t]refs/tags/(b[1-9][0-9]*|v\d+\.\d+\.\d+)(?:\^\{\})?$", re.MULTILINE
)
_OWN_INCLUDE = re.compile(r'^\s*#\s*include\s*"([\w-]+\.h)"', re.MULTILINE)
_HEADER_FOLDERS = {"include/": "ggml/include/", "": ""}  # of llama.h, and then of ggml's
_HEADER = re.compile(r"((ggml/)?include/)?[\w-]+\.h")
_LAST_HEADER = re.compile(r"(include/)?llama\.h")  # by git's order, and far before the large files


class Project:
    def __init__(self, host: Host) -> None:
        self._host, self._downloader = host, Downloader(host)
        self._is_limited = self._is_unreachable = False
        self._fresh_tags: dict[str, str] = {}
        self._assets: dict[str, dict[str, str] | None] = {}

    @staticmethod
    def address() -> str:
        address = os.environ.get(MIRROR, "").rstrip("/") or UPSTREAM
        if not address.startswith(("http://", "https://")):
            raise InputError(f"{MIRROR} must be an http:// or https:// address")
        return address

    def how_to_list(self, tag: str) -> str:
        if self.address() == UPSTREAM:
            return "set GITHUB_TOKEN, or wait for the API's limit to pass"
        return f"the mirror does not give releases/tags/{tag}"

    def tags(self) -> dict[str, str]:
        """Each tag's commit. git's own listing has them all, where the API stops at 1,000."""
        if not self._fresh_tags:
            listing = self._downloader.read(f"{self.address()}/info/refs?service=git-upload-pack")
            found = _TAG.findall((listing or b"").decode(errors="replace").replace("\r", ""))
            if not found:
                fault = "is missing" if listing is None else "has no line `FULL_HASH refs/tags/bN`"
                raise HostError(f"{without_secrets(self.address())}/info/refs {fault}")
            self._fresh_tags = {tag: commit for commit, tag in found}
        return self._fresh_tags

    def builds(self) -> dict[str, str]:
        return {tag: commit for tag, commit in self.tags().items() if tag.startswith("b")}

    def build_of(self, name: str) -> str:
        """The build, published or not, for a commit or a release such as `v0.9.0`."""
        try:
            entry = self._host.cache.ensure(
                "numbers", digest(self.address(), name), lambda _: self._number(name)
            )
        except HostError as error:
            raise HostError(f"only GitHub can say which build {name} is: {error}") from error
        return f"b{entry.facts}"

    def _number(self, name: str) -> int:
        if name.startswith("v") and name not in self.tags():
            raise InputError(f"llama.cpp has no release {name}")
        commit = self.tags().get(name, name)
        numbers = {its: upstream.number_of(tag) for tag, its in self.builds().items()}
        if tagged := next((its for its in numbers if its.startswith(commit)), None):
            return numbers[tagged]
        ancestors = self._ask_the_api(f"commits?sha={commit}&per_page=100", "sha")
        if ancestors is None:
            raise HostError("it has no tag of a build, and the API does not list its ancestors")
        for distance, ancestor in enumerate(it["sha"] for it in ancestors):
            if ancestor in numbers:
                if f"b{numbers[ancestor] + distance}" in self.tags():
                    break  # another commit has that number, so this one is a fork's
                return numbers[ancestor] + distance
        raise InputError(f"{name} is no commit of upstream's main line: name a clone that has it")

    def asset(self, tag: str, name: str, sha256: str = "") -> Asset:
        return Asset(f"{self.address()}/releases/download/{tag}/{name}", sha256)

    def assets(self, tag: str) -> dict[str, Asset] | None:
        """A release's files by name, or None if they cannot be listed."""
        cache, key = self._host.cache, digest(self.address(), tag)
        with cache.making("assets", key):
            if tag not in self._assets:
                self._assets[tag] = cache.peek("assets", key) or self._ask_for_digests(tag)
        if (digests := self._assets.get(tag)) is None:
            return None
        return {name: self.asset(tag, name, sha256) for name, sha256 in digests.items()}

    def remember(self, tag: str, assets: dict[str, Asset]) -> None:
        """Cache a listing that has proved right. Any other may be of an unfinished release."""
        digests = {name: asset.sha256 for name, asset in assets.items()}
        self._host.cache.ensure("assets", digest(self.address(), tag), lambda _: digests)

    def forget(self, tag: str) -> None:
        self._assets.pop(tag, None)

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
        files = self._ask_the_api(f"releases/tags/{tag}", "name", within="assets")
        if files is None:
            return None
        return {it["name"]: (it.get("digest") or "").removeprefix("sha256:") for it in files}

    def _ask_the_api(self, page: str, key: str, within: str = "") -> list[dict[str, Any]] | None:
        """The items of a page, each of which has `key`. None if the API is not to be had."""
        if self._is_limited:
            return None
        is_github = self.address() == UPSTREAM
        token = is_github and (os.environ.get("GITHUB_TOKEN") or os.environ.get("GH_TOKEN"))
        try:
            answer = self._downloader.ask(
                f"{API if is_github else self.address()}/{page}",
                {"Authorization": f"Bearer {token.strip()}"} if token else None,
            )
        except Limited:
            answer = None
        if answer is None or answer.status_code == 403:
            logger.warning(
                "GitHub's API limit is reached, so archives are checked only against their own"
                " checksums for now; GITHUB_TOKEN raises the limit"
            )
            self._is_limited = True
            return None
        if answer.status_code == 401 and token:
            raise HostError("GitHub refuses the token in GITHUB_TOKEN or GH_TOKEN")
        is_the_apis = is_github or "json" in answer.headers.get("Content-Type", "")
        if answer.status_code in (404, 422) and is_the_apis:  # a mirror may only lack the page
            return []
        if not answer.is_success:
            return None
        try:
            items = answer.json()[within] if within else answer.json()
            return [item for item in items if item[key]]
        except (ValueError, LookupError, TypeError) as error:
            raise HostError(f"the answer to {page} is not what GitHub's API gives") from error

    def file_of(self, project: str, tag: str, path: str) -> bytes | None:
        """A file of another project, such as `ollama/ollama`."""
        server = GITHUB if self.address() == UPSTREAM else self.address()
        return self._downloader.read(f"{server}/{project}/raw/{tag}/{path}")

    def write_headers(self, tag: str, folder: Path) -> None:
        """Write `llama.h` and what it includes, which no archive of binaries holds.

        The start of the sources' archive has them all for one request, where single files take
        seven. Those are the way out for a mirror without it, and have a limit of their own.
        """
        root, sources = f"{self.address()}/raw/{tag}/", f"{self.address()}/archive/{tag}.tar.gz"
        try:
            files = self._downloader.skim(sources, _HEADER, _LAST_HEADER)
        except (Missing, Limited):
            files = {}

        def read(path: str) -> bytes | None:
            return files.get(path) if files else self._downloader.read(root + path)

        def write(name: str, text: bytes, others: str) -> None:
            (folder / name).write_bytes(text)
            for other in _OWN_INCLUDE.findall(text.decode(errors="replace")):
                if (folder / other).exists() or upstream.BACKEND_HEADER.fullmatch(other):
                    continue
                if (included := read(others + other)) is None:
                    raise HostError(f"{without_secrets(root)}{others}{other} is missing")
                write(other, included, others)

        for own_folder, others_folder in _HEADER_FOLDERS.items():
            if text := read(f"{own_folder}llama.h"):
                folder.mkdir()
                return write("llama.h", text, others_folder)
        raise HostError(f"{without_secrets(root)} has no include/llama.h and no llama.h")
