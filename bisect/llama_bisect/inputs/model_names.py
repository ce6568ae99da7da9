"""Models as reports name them: `user/repo:QUANT`, a URL, or Ollama's name."""

import json
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import platformdirs

from llama_build import Host, InputError
from llama_build.convert.folders import asking_the_hub

_URL = re.compile(r"https?://", re.IGNORECASE)
_HUB_NAME = re.compile(
    r"(?:-hf +|hf\.co/|huggingface\.co/)?(?P<repo>\w[\w-]*/\w[\w.-]*)(?::(?P<tag>[\w.-]+))?"
)
_OLLAMA_NAME = re.compile(
    r"(?P<asked>ollama:)?(?:(?:(?P<scheme>https?://)?(?P<host>[\w.-]+(?::\d+)?)/)?"
    r"(?P<user>[\w.-]+)/)?(?P<model>\w[\w.-]+)(?::(?P<tag>[\w.-]+))?"
)
_OLLAMA_WEIGHTS = "application/vnd.ollama.image.model"
_NO_MODEL = re.compile(r"mmproj|imatrix|-(?!00001)\d{5}-of-\d{5}\.gguf", re.IGNORECASE)
_USUAL_TAGS = ("Q4_K_M", "Q8_0")
FIRST_SHARD = re.compile(r"(.*)-00001-of-(\d{5})\.gguf")


@dataclass(frozen=True)
class Remote:
    url: str
    headers: Mapping[str, str] = field(default_factory=dict)
    on_the_hub: tuple[str, str] | None = None
    """The repository, and the file in it."""


def shard_names(first: str) -> list[str]:
    if not (name := FIRST_SHARD.fullmatch(first)):
        return [first]
    return [f"{name[1]}-{n:05}-of-{name[2]}.gguf" for n in range(1, int(name[2]) + 1)]


def _with_tag(names: Iterable[str], tag: str) -> str | None:
    """`Q4_K` is no part of `Q4_K_M`, nor `F16` of `BF16`."""
    pattern = re.compile(rf"(?<![a-z0-9]){re.escape(tag)}[./-]", re.IGNORECASE)
    return next(filter(pattern.search, _models(names)), None)


def _models(names: Iterable[str]) -> list[str]:
    return sorted(name for name in names if name.endswith(".gguf") and not _NO_MODEL.search(name))


def choose_file(repo: str, names: list[str], tag: str | None) -> str:
    models = _models(names)
    if not models:
        raise InputError(f"{repo} has no GGUF file; a Hugging Face folder or id needs --convert")
    found = (_with_tag(models, each) for each in ([tag] if tag else _USUAL_TAGS))
    if name := next(filter(None, found), None if tag else models[0]):
        return name
    raise InputError(f"{repo} has no file for {tag}: it has {', '.join(models[:30])}")


def _hub_copy(repo: str, tag: str) -> Path | None:
    """Find a copy that has all its shards, in the hub's cache or in llama.cpp's."""
    from huggingface_hub.constants import HF_HUB_CACHE

    llama = Path(os.environ.get("LLAMA_CACHE") or platformdirs.user_cache_dir("llama.cpp"))
    paths: dict[str, Path] = {}
    for root in (Path(HF_HUB_CACHE), llama):
        folder = root / f"models--{repo.replace('/', '--')}"
        if (main := folder / "refs/main").is_file():
            snapshot = folder / "snapshots" / main.read_text().strip()
            paths |= {path.relative_to(snapshot).as_posix(): path for path in snapshot.rglob("*")}
    prefix = f"{repo.replace('/', '_')}_"
    paths |= {path.name.removeprefix(prefix): path for path in llama.glob(f"{prefix}*.gguf")}
    name = _with_tag(paths, tag)
    is_whole = name and all(shard in paths for shard in shard_names(name))
    return paths[name] if name and is_whole else None


def _on_the_hub(repo: str, tag: str | None) -> Path | Remote:
    from huggingface_hub import hf_hub_url, list_repo_files
    from huggingface_hub.utils._headers import build_hf_headers

    if copy := _hub_copy(repo, tag or _USUAL_TAGS[0]):
        return copy
    with asking_the_hub(repo):
        name = choose_file(repo, list_repo_files(repo), tag)
    copy = _hub_copy(repo, name.removesuffix(".gguf"))
    return copy or Remote(hf_hub_url(repo, name), build_hf_headers(), (repo, name))


def _ollama_blob(manifest: bytes, name: str) -> str:
    try:
        layers = json.loads(manifest)["layers"]
        [blob] = [layer["digest"] for layer in layers if layer["mediaType"] == _OLLAMA_WEIGHTS]
        if re.fullmatch(r"sha256:[0-9a-f]{64}", blob):
            return str(blob)
    except (ValueError, LookupError, TypeError):
        pass
    raise InputError(f"Ollama's manifest of {name} does not name one GGUF file")


def _ollama_parts(name: re.Match[str]) -> tuple[str, str, str]:
    """The registry, the model's path there, and its tag."""
    path = f"{name['user'] or 'library'}/{name['model']}"
    return name["host"] or "registry.ollama.ai", path, name["tag"] or "latest"


def _ollama_copy(name: re.Match[str]) -> Path | None:
    root = Path(os.environ.get("OLLAMA_MODELS") or Path.home() / ".ollama/models")
    manifest = root.joinpath("manifests", *_ollama_parts(name))
    if not manifest.is_file():
        return None
    return root / "blobs" / _ollama_blob(manifest.read_bytes(), name[0]).replace(":", "-")


def _in_ollamas_registry(host: Host, name: re.Match[str]) -> Remote:
    from llama_build.net import Downloader

    registry, path, tag = _ollama_parts(name)
    address = f"{name['scheme'] or 'https://'}{registry}/v2/{path}"
    if (manifest := Downloader(host).read(f"{address}/manifests/{tag}")) is None:
        raise InputError(f"{name[0]} is no file, and Ollama has no such model")
    return Remote(f"{address}/blobs/{_ollama_blob(manifest, name[0])}")


def find_model(host: Host, name: str) -> Path | Remote | None:
    """Find the model for a name that is no file. Return None if a file was meant."""
    if _URL.match(name):
        return Remote(re.sub(r"(//(?:huggingface|hf)\.co/[^/]+/[^/]+)/blob/", r"\1/resolve/", name))
    if name.endswith((".gguf", ".bin")):
        return None
    ollama = _OLLAMA_NAME.fullmatch(name)
    if ollama and (copy := _ollama_copy(ollama)):
        return copy
    if hub := _HUB_NAME.fullmatch(name):
        return _on_the_hub(hub["repo"], hub["tag"])
    if ollama and (ollama["asked"] or ollama["tag"]):
        return _in_ollamas_registry(host, ollama)
    return None
