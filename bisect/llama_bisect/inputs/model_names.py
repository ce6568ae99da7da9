"""Find or fetch a model as reports name it: `user/repo:QUANT`, a URL, or Ollama's name."""

import json
import logging
import os
import re
import uuid
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

import platformdirs

from llama_bisect.inputs.gguf_metadata import entries_of, shard_names, write_without_tensors
from llama_build import Host, HostError, InputError
from llama_build.cache import digest
from llama_build.convert.folders import asking_the_hub, fetch_from_the_hub
from llama_build.net import Asset, Downloader, Missing, shown

logger = logging.getLogger(__name__)

_URL = re.compile(r"https?://", re.IGNORECASE)
_HUB_PAGE = re.compile(r"(//(?:huggingface|hf)\.co/[^/]+/[^/]+)/blob/")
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
_FIRST_PART, _GROWTH = 1 << 20, 1.25
_MOST_METADATA = 256 << 20


@dataclass(frozen=True)
class _Remote:
    url: str
    headers: Mapping[str, str] = field(default_factory=dict)
    on_the_hub: tuple[str, str] | None = None
    """The repository, and the file in it."""


def _models(names: Iterable[str], tag: str = "") -> list[str]:
    """The models among these files. The tag `Q4_K` is no part of `Q4_K_M`, nor `F16` of `BF16`."""
    tagged = re.compile(rf"(?<![a-z0-9]){re.escape(tag)}[./-]" if tag else "", re.IGNORECASE)
    models = (name for name in names if name.endswith(".gguf") and not _NO_MODEL.search(name))
    return sorted(filter(tagged.search, models))


def choose_file(repo: str, names: list[str], tag: str | None) -> str:
    if not (models := _models(names)):
        raise InputError(f"{repo} has no GGUF file; a Hugging Face folder or id needs --convert")
    for wanted in [tag] if tag else [*_USUAL_TAGS, ""]:
        if found := _models(models, wanted):
            return found[0]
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
    names = _models(paths, tag)
    return paths[names[0]] if names and paths.keys() >= set(shard_names(names[0])) else None


def _download(host: Host, url: str, key: str) -> Path:
    downloader, last_part = Downloader(host), urlsplit(url).path.rpartition("/")[2]
    own_names = shard_names(re.sub(r"[^\w.-]|^\.*$", "_", last_part))

    def download(folder: Path) -> None:
        for name, own_name in zip(shard_names(last_part), own_names, strict=True):
            downloader.take(Asset(url.replace(last_part, name), version=key), folder / own_name)

    return host.cache.ensure("models", key, download, growing=True).path / own_names[0]


def _fetch(host: Host, remote: _Remote, with_weights: bool) -> Path:
    """Models are uploaded anew under their old names, so the server is asked at every run."""
    downloader, name = Downloader(host), shown(remote.url)
    first = downloader.part(remote.url, 0, 4, remote.headers)
    if first.data != b"GGUF":
        raise InputError(f"{name} is not a GGUF file")
    key = digest(name, first.size, first.version or uuid.uuid4().hex, with_weights)

    def keep_metadata(folder: Path) -> None:
        data = first.data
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
        write_without_tensors(folder / "metadata.gguf", entries)
        host.counts["downloads"] += 1

    if not with_weights:
        return host.cache.ensure("models", key, keep_metadata).path / "metadata.gguf"
    if not host.cache.get("models", key):
        logger.warning("Fetching %s (%s MB)", name, f"{first.size / 1e6:,.0f}")
    if not remote.on_the_hub:
        return _download(host, remote.url, key)
    repo, file = remote.on_the_hub
    shards = [fetch_from_the_hub(host, repo, shard) for shard in shard_names(file)]
    return shards[0]


def _on_the_hub(repo: str, tag: str | None) -> Path | _Remote:
    from huggingface_hub import hf_hub_url, list_repo_files
    from huggingface_hub.utils._headers import build_hf_headers

    if copy := _hub_copy(repo, tag or _USUAL_TAGS[0]):
        return copy
    with asking_the_hub(repo):
        name = choose_file(repo, list_repo_files(repo), tag)
    copy = _hub_copy(repo, name.removesuffix(".gguf"))
    return copy or _Remote(hf_hub_url(repo, name), build_hf_headers(), (repo, name))


def _ollama_blob(manifest: bytes, name: str) -> str:
    try:
        layers = json.loads(manifest)["layers"]
        [blob] = [layer["digest"] for layer in layers if layer["mediaType"] == _OLLAMA_WEIGHTS]
        if re.fullmatch(r"sha256:[0-9a-f]{64}", blob):
            return str(blob)
    except (ValueError, LookupError, TypeError):
        pass
    raise InputError(f"Ollama's manifest of {name} does not name one GGUF file")


def _in_ollama(host: Host, name: re.Match[str], may_ask: bool) -> Path | _Remote | None:
    """Look among the models that Ollama has here, and then, if `may_ask`, in its registry."""
    registry, tag = name["host"] or "registry.ollama.ai", name["tag"] or "latest"
    path = f"{name['user'] or 'library'}/{name['model']}"
    root = Path(os.environ.get("OLLAMA_MODELS") or Path.home() / ".ollama/models")
    if (file := root / "manifests" / registry / path / tag).is_file():
        return root / "blobs" / _ollama_blob(file.read_bytes(), name[0]).replace(":", "-")
    if not may_ask:
        return None
    address = f"{name['scheme'] or 'https://'}{registry}/v2/{path}"
    if (manifest := Downloader(host).read(f"{address}/manifests/{tag}")) is None:
        raise InputError(f"{name[0]} is no file, and Ollama has no such model")
    return _Remote(f"{address}/blobs/{_ollama_blob(manifest, name[0])}")


def find_model(host: Host, name: str, with_weights: bool) -> Path:
    """Find the model for a name that is no file. If a file was meant, return its path."""
    found: Path | _Remote | None = None
    if _URL.match(name):
        found = _Remote(_HUB_PAGE.sub(r"\1/resolve/", name))
    elif not name.endswith((".gguf", ".bin")):
        hub = _HUB_NAME.fullmatch(name)
        if ollama := _OLLAMA_NAME.fullmatch(name):
            found = _in_ollama(host, ollama, not hub and bool(ollama["asked"] or ollama["tag"]))
        if hub and not found:
            found = _on_the_hub(hub["repo"], hub["tag"])
    if isinstance(found, _Remote):
        try:
            return _fetch(host, found, with_weights)
        except Missing as error:
            raise InputError(str(error)) from error
    if found:
        logger.info("Using %s", found)
    return (found or Path(name)).absolute()
