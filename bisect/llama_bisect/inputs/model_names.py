"""Find or fetch a model as reports name it: `user/repo:QUANT`, a URL, or Ollama's name."""

import json
import logging
import os
import re
import uuid
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import urlsplit

import platformdirs
from huggingface_hub import constants, hf_hub_url, list_repo_files
from huggingface_hub.utils._headers import build_hf_headers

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
_HubFile = tuple[str, str]  # a repository, and a file in it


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
    llama = Path(os.environ.get("LLAMA_CACHE") or platformdirs.user_cache_dir("llama.cpp"))
    paths: dict[str, Path] = {}
    for root in (Path(constants.HF_HUB_CACHE), llama):
        folder = root / f"models--{repo.replace('/', '--')}"
        if (main := folder / "refs/main").is_file():
            snapshot = folder / "snapshots" / main.read_text().strip()
            paths |= {path.relative_to(snapshot).as_posix(): path for path in snapshot.rglob("*")}
    prefix = f"{repo.replace('/', '_')}_"
    paths |= {path.name.removeprefix(prefix): path for path in llama.glob(f"{prefix}*.gguf")}
    names = _models(paths, tag)
    if not names or not paths.keys() >= set(shard_names(names[0])):
        return None
    logger.info("Using %s", paths[names[0]])
    return paths[names[0]].absolute()


def _download(host: Host, url: str, key: str) -> Path:
    downloader, last_part = Downloader(host), urlsplit(url).path.rpartition("/")[2]
    own_names = shard_names(re.sub(r"[^\w.-]|^\.*$", "_", last_part))

    def download(folder: Path) -> None:
        for name, own_name in zip(shard_names(last_part), own_names, strict=True):
            downloader.take(Asset(url.replace(last_part, name), version=key), folder / own_name)

    return host.cache.ensure("models", key, download, growing=True).path / own_names[0]


def _fetch(host: Host, url: str, with_weights: bool, hub_file: _HubFile | None = None) -> Path:
    """Models are uploaded anew under their old names, so the server is asked at every run."""
    downloader, name = Downloader(host), shown(url)
    headers = build_hf_headers() if hub_file else {}
    first = downloader.part(url, 0, 4, headers)
    if first.data != b"GGUF":
        raise InputError(f"{name} is not a GGUF file")
    key = digest(name, first.size, first.version or uuid.uuid4().hex, with_weights)

    def keep_metadata(folder: Path) -> None:
        data = first.data
        while not (entries := entries_of(data, name)):
            if len(data) > _MOST_METADATA:
                raise InputError(f"{name} has over {_MOST_METADATA >> 20} MiB of metadata")
            end = max(_FIRST_PART, int(len(data) * _GROWTH))
            more = downloader.part(url, len(data), end, headers)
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
    if not hub_file:
        return _download(host, url, key)
    repo, file = hub_file
    shards = [fetch_from_the_hub(host, repo, shard) for shard in shard_names(file)]
    return shards[0]


def _from_the_hub(host: Host, repo: str, tag: str | None, with_weights: bool) -> Path:
    if copy := _hub_copy(repo, tag or _USUAL_TAGS[0]):
        return copy
    with asking_the_hub(repo):
        name = choose_file(repo, list_repo_files(repo), tag)
    copy = _hub_copy(repo, name.removesuffix(".gguf"))
    return copy or _fetch(host, hf_hub_url(repo, name), with_weights, (repo, name))


def _ollama_blob(manifest: bytes, name: str) -> str:
    try:
        layers = json.loads(manifest)["layers"]
        [blob] = [layer["digest"] for layer in layers if layer["mediaType"] == _OLLAMA_WEIGHTS]
        if re.fullmatch(r"sha256:[0-9a-f]{64}", blob):
            return str(blob)
    except (ValueError, LookupError, TypeError):
        pass
    raise InputError(f"Ollama's manifest of {name} does not name one GGUF file")


def _from_ollama(host: Host, name: re.Match[str], with_weights: bool) -> Path | None:
    """Look among Ollama's models here, and if the name is clearly its, in its registry."""
    registry, tag = name["host"] or "registry.ollama.ai", name["tag"] or "latest"
    path = f"{name['user'] or 'library'}/{name['model']}"
    root = Path(os.environ.get("OLLAMA_MODELS") or Path.home() / ".ollama/models")
    if (file := root / "manifests" / registry / path / tag).is_file():
        copy = root / "blobs" / _ollama_blob(file.read_bytes(), name[0]).replace(":", "-")
        logger.info("Using %s", copy)
        return copy.absolute()
    if _HUB_NAME.fullmatch(name[0]) or not (name["asked"] or name["tag"]):
        return None
    address = f"{name['scheme'] or 'https://'}{registry}/v2/{path}"
    if (manifest := Downloader(host).read(f"{address}/manifests/{tag}")) is None:
        raise InputError(f"{name[0]} is no file, and Ollama has no such model")
    return _fetch(host, f"{address}/blobs/{_ollama_blob(manifest, name[0])}", with_weights)


def find_model(host: Host, name: str, with_weights: bool) -> Path | None:
    """Find the model for a name that is no file. Return None if a file was meant."""
    try:
        if _URL.match(name):
            return _fetch(host, _HUB_PAGE.sub(r"\1/resolve/", name), with_weights)
        if name.endswith((".gguf", ".bin")):
            return None
        ollama, hub = _OLLAMA_NAME.fullmatch(name), _HUB_NAME.fullmatch(name)
        if ollama and (found := _from_ollama(host, ollama, with_weights)):
            return found
        return _from_the_hub(host, hub["repo"], hub["tag"], with_weights) if hub else None
    except Missing as error:
        raise InputError(str(error)) from error
