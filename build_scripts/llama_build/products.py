"""Find the llama.cpp inside a version of another product, in that product's own sources."""

import json
import os
import re
import shutil
import tarfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from llama_build.cache import digest
from llama_build.errors import HostError, InputError, first_error
from llama_build.host import Host
from llama_build.sources.spellings import printed_version
from llama_build.upstream import MIRROR
from llama_build.urls import without_secrets

# As in `ollama@0.12.3`, `ollama version is 0.12.3` and `localai/localai:v3.9.0-aio-cpu`.
_NAMED = re.compile(
    r"(?<![\w.-])(?P<name>ollama|local-?ai|node-llama-cpp|llama[-_]cpp[-_]python)"
    r"(?:@|==|:? +(?:version(?: is|:)? +)?|:)v?"
    r"(?P<version>\d+\.\d+(?:\.\d+)?(?:-(?:rc|beta)\.?\d+)?)",
    re.ASCII | re.IGNORECASE,
)
_PIN = r"b\d+|v\d+\.\d+\.\d+|[0-9a-f]{7,40}"
_PIN_OF_NODE = "llama/binariesGithubRelease.json"


@dataclass(frozen=True)
class Product:
    title: str
    project: str
    """On GitHub, where each version has the tag `vVERSION`."""
    find_pin: Callable[[Host, "Release"], str]


@dataclass(frozen=True)
class Release:
    name: str
    version: str

    @property
    def product(self) -> Product:
        return _PRODUCTS[self.name]

    def __str__(self) -> str:
        return f"{self.product.title} {self.version}"

    @property
    def order(self) -> list[int]:
        return [int(number) for number in re.findall(r"\d+", self.version)]

    def pin(self, host: Host) -> str:
        """The tag or commit of llama.cpp that it holds."""
        key = digest(self.product.project, self.version, os.environ.get(MIRROR))
        return str(
            host.cache.ensure("pins", key, lambda _: self.product.find_pin(host, self)).facts
        )

    def changes_until(self, other: "Release") -> str:
        project = self.product.project
        return f"https://github.com/{project}/compare/v{self.version}...v{other.version}"


def _in_a_file(variables: Mapping[str, str], host: Host, release: Release) -> str:
    """`variables` has each file that has held the pin, newest first, with the name that it sets."""
    from llama_build.github import Project

    project = Project(host)
    for path, variable in variables.items():
        text = project.file_of(release.product.project, f"v{release.version}", path) or b""
        start = rf"{variable} *[?:]?= *" if variable else ""
        if found := re.search(rf"(?m)^{start}({_PIN})\s*(#.*)?$", text.decode(errors="replace")):
            return found[1]
    raise InputError(
        f"{release.product.title} has no version {release.version}, or that names no llama.cpp in"
        f" {' or '.join(variables)}"
    )


def _in_the_npm_package(host: Host, release: Release) -> str:
    """npm knows the user's registry and login, and `pack` runs nothing of a package."""
    if not (npm := shutil.which("npm")):
        raise HostError(
            f"reading {release} needs npm: install it, or name the build that the package's"
            f" {_PIN_OF_NODE} gives"
        )
    with host.cache.temporary() as folder:
        package = f"node-llama-cpp@{release.version}"
        options: list[str | Path] = ["--ignore-scripts", "--cache", folder / "cache"]
        done = host.runner.run([npm, "pack", package, *options, "--pack-destination", folder])
        if done.status and not re.search(r"\b(ETARGET|E404)\b", done.log):
            raise HostError(f"npm cannot get {package}: {first_error(without_secrets(done.log))}")
        path = folder / f"node-llama-cpp-{release.version}.tgz"
        if not path.exists():  # npm takes a part of a version for a range
            raise InputError(f"node-llama-cpp has no version {release.version}")
        with tarfile.open(path) as archive:
            member = f"package/{_PIN_OF_NODE}"
            file = archive.extractfile(member) if member in archive.getnames() else None
            pin = str(json.load(file).get("release")) if file else ""
    if not re.fullmatch(_PIN, pin):
        raise InputError(f"{release} is not tied to one build of llama.cpp")
    return pin


def _in_the_source_release(host: Host, release: Release) -> str:
    from llama_build.sources.pypi.versions import Releases

    return Releases(host).commit_in(release.version)


_OF_OLLAMA = {
    "LLAMA_CPP_VERSION": "",
    "Makefile.sync": "FETCH_HEAD",
    "llama/vendoring": "LLAMACPP_BASE_COMMIT",
}
_OF_LOCALAI = {"backend/cpp/llama-cpp/Makefile": "LLAMA_VERSION", "Makefile": "CPPLLAMA_VERSION"}
PYTHON = Product("llama-cpp-python", "abetlen/llama-cpp-python", _in_the_source_release)
_PRODUCTS = {
    "ollama": Product("Ollama", "ollama/ollama", partial(_in_a_file, _OF_OLLAMA)),
    "localai": Product("LocalAI", "mudler/LocalAI", partial(_in_a_file, _OF_LOCALAI)),
    "node-llama-cpp": Product("node-llama-cpp", "withcatai/node-llama-cpp", _in_the_npm_package),
    "llama-cpp-python": PYTHON,
}


def releases_in(text: str) -> list[Release]:
    found = _NAMED.findall(text)
    names = (name.lower().replace("_", "-").replace("local-ai", "localai") for name, _ in found)
    return list(dict.fromkeys(map(Release, names, (version for _, version in found))))


def release_named(text: str) -> Release | None:
    """None unless the text names one version of one product.

    A log in which llama.cpp states its own version means that one, whatever else it mentions.
    """
    releases = releases_in(text)
    return releases[0] if len(releases) == 1 and not printed_version(text) else None
