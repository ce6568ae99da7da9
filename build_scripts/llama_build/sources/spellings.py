"""The ways in which llama.cpp's programs, images, archives and packages state their version.

The sources are upstream's `common/build-info.cpp.in`, `common_params_print_info`, `llama-bench`,
the workflows `docker.yml`, `release.yml` and `make-release.yml`, and conda-forge's recipe.
"""

import logging
import re
from dataclasses import dataclass

logger = logging.getLogger(__name__)

_NUMBER, _COMMIT = r"(?P<number>\d{1,6})", r"(?P<commit>[0-9a-f]{7,40})"
_RELEASE = r"(?P<release>\d+\.\d+\.\d+)"
_TAG = rf"(?:b{_NUMBER}|v{_RELEASE})"
_LABEL = r"(?:\A|\b(?:version|build|build_info) *[:= ] *)"
_SPELLINGS = [
    re.compile(spelling, re.MULTILINE)
    for spelling in (
        rf"{_LABEL}{_NUMBER} \((?:{_COMMIT}|unknown)\)(?!\S)",
        rf"{_LABEL}(?:{_RELEASE}|\S+) \(build {_NUMBER}, commit (?:{_COMMIT}|unknown)\)",
        rf"{_LABEL}{_COMMIT} \({_NUMBER}\)(?!\S)",
        rf"{_LABEL}b{_NUMBER}-{_COMMIT}\r?$",
        rf"^(?:\S+:)?(?:server|full|light)(?P<variant>(?:-[\w.]+)*)-{_TAG}\Z",
        rf"^(?:\S*[/\\])?llama-{_TAG}-bin(?P<variant>-\S+)\Z",
        rf"^(?:\S*[/\\])?llama\.cpp-{_TAG.replace('|v', '|v?')}(?:\.tar\.gz|\.zip)?\Z",
        rf"^(?:llama\.cpp(?:@v?|[ =]+1!)|1!){_RELEASE}(?:\s.*)?\Z",
        rf"^llama\.cpp(?:[ =]+|-(?:0\.0\.)?){_NUMBER}(?:[ =-]+(?P<variant>\w\S*).*)?\Z",
        rf"^\S+/llama\.cpp/releases/tag/{_TAG}\Z",
    )
]
# As in `b8224 (Windows, Vulkan)`. With no space or bracket, it would be a mistyped name of git's.
_AMONG_WORDS = re.compile(r"(?<![^\s(])b(\d{4,5})(?![^\s(),])")
_BACKENDS = {"cuda": "cuda", "cublas": "cuda", "vulkan": "vulkan", "rocm": "hip", "hip": "hip"}
_BACKENDS |= {"sycl": "sycl", "intel": "sycl"}
# A build from a shallow clone counts only the commits that it has. Upstream's numbers were past
# this before any of its programs printed one.
_LEAST_REAL_NUMBER = 400

BUILD = re.compile(r"b?[0-9]{1,6}")
RELEASE_OR_COMMIT = re.compile(r"v\d+\.\d+\.\d+|[0-9a-f]{7,40}")


@dataclass(frozen=True)
class Stated:
    """Each may be missing."""

    tag: str
    """Such as `b4349` or `v0.9.0`."""
    commit: str
    backend: str = ""
    """The GPU backend that the name of an image or an archive says."""
    cuda_version: int | None = None


def _backend_of(variant: str) -> tuple[str, int | None]:
    words = re.sub(r"[\s(),]+", "-", f"-{variant.lower()}")
    backend = next((its for word, its in _BACKENDS.items() if f"-{word}" in words), "")
    cuda = re.search(r"-cu(?:da)?-?(\d\d)", words)
    return backend, int(cuda[1]) if cuda else None


def printed_version(text: str) -> Stated | None:
    """Read a form that a program makes. `text` may be a whole log, or what `--version` prints."""
    for spelling in _SPELLINGS:
        if match := spelling.search(text.strip(" \t\r\n`")):
            found = match.groupdict("")
            tag = f"v{found['release']}" if found.get("release") else ""
            if int(found.get("number") or 0) >= _LEAST_REAL_NUMBER:
                tag = f"b{int(found['number'])}"
            return Stated(tag, found.get("commit", ""), *_backend_of(found.get("variant", "")))
    return None


def stated_version(text: str) -> Stated | None:
    """Read such a form, or a person's few words around one build."""
    if printed := printed_version(text):
        return printed
    numbers = set(_AMONG_WORDS.findall(text))
    if len(numbers) != 1 or not re.search(r"[\s(]", text.strip()):
        return None
    return Stated(f"b{int(*numbers)}", "", *_backend_of(text.lower().replace("intel", "")))


def upstreams_name(text: str) -> str:
    """The tag or commit that a text means where there is no clone to ask, if any."""
    if stated := stated_version(text):
        return stated.tag or stated.commit
    if BUILD.fullmatch(text):
        return f"b{int(text.removeprefix('b'))}"
    return text if RELEASE_OR_COMMIT.fullmatch(text) else ""


def tell(text: str, revision: str) -> str:
    """Show what a spelling was taken to mean, and return that."""
    first, has_more, _ = text.strip().partition("\n")
    logger.warning("%r is %s", first + " …" * bool(has_more), revision[:12])
    return revision
