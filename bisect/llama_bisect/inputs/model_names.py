"""Find or fetch a model as reports name it: `user/repo:QUANT`, a URL, or Ollama's name."""

import contextlib
import json
import logging
import os
import re
import uuid
from collections.abc import Callable, Iterable, Sequence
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
# What is known of Ollama is from its `manifest/paths.go`, `types/model/name.go` and `docs/faq`.
_OLLAMA_HOSTS = ("registry.ollama.ai", "ollama.com")
_OLLAMA_SERVICE = Path("/usr/share/ollama/.ollama/models")
_OLLAMA_ACCEPTS = {"Accept": "application/vnd.docker.distribution.manifest.v2+json"}
_OLLAMA_DIGEST = re.compile(r"sha256:[0-9a-f]{64}")
_OLLAMA_WEIGHTS = "application/vnd.ollama.image.model"
# These follow upstream's `common/download.cpp`, so that a name means the same file as there.
_NO_MODEL = re.compile(r"mmproj|imatrix|(mtp|dflash|eagle3|dspark)-|-(?!00001)\d{5}-of-\d{5}\.gguf")
_USUAL_TAGS = ("Q4_K_M", "Q8_0")
_FIRST_PART, _GROWTH = 1 << 20, 1.25
_MOST_METADATA = 256 << 20
_HubFile = tuple[str, str]  # a repository, and a file in it


def _models(names: Iterable[str], tag: str = "") -> list[str]:
    """The models among these files. The tag `Q4_K` is no part of `Q4_K_M`, nor `F16` of `BF16`."""
    files = (name for name in sorted(names) if name.endswith(".gguf"))
    models = [name for name in files if not _NO_MODEL.search(name.rpartition("/")[2])]
    for pattern in (r"(^|[-./]){}[.-]", r"(?<![a-z0-9]){}[./-]") if tag else ():  # upstream's first
        if found := list(filter(re.compile(pattern.format(re.escape(tag)), re.I).search, models)):
            return found
    return [] if tag else models


def choose_file(repo: str, names: list[str], tag: str | None) -> str:
    if not (models := _models(names)):
        raise InputError(f"{repo} has no GGUF file; a Hugging Face folder or id needs --convert")
    for wanted in [tag] if tag else [*_USUAL_TAGS, ""]:
        if found := _models(models, wanted):
            return found[0]
    raise InputError(f"{repo} has no file for {tag}: it has {', '.join(models[:30])}")


def _hub_copy(repo: str, tag: str) -> Path | None:
    """Find a copy that has all its shards, in the hub's cache or in llama.cpp's."""
    usual = platformdirs.user_cache_dir("llama.cpp")
    if os.name == "nt":  # from upstream's `fs_get_cache_directory`
        usual = os.path.expandvars(r"%LOCALAPPDATA%\llama.cpp")
    llama = Path(os.environ.get("LLAMA_CACHE") or usual)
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


def _ollama_blob(manifest: bytes, name: str, read_blob: Callable[[str], bytes | None]) -> str:
    """A list of manifests has one for each of Ollama's engines, in place or as a blob."""
    with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
        fields = json.loads(manifest)
        if children := fields.get("manifests"):
            usable = [it for it in children if it.get("runner") == "llamacpp"]
            fields = (usable or [it for it in children if it.get("format") == "gguf"])[0]
            if "layers" not in fields and _OLLAMA_DIGEST.fullmatch(fields["digest"]):
                fields = json.loads(read_blob(fields["digest"]) or b"")
        [blob] = [it["digest"] for it in fields["layers"] if it["mediaType"] == _OLLAMA_WEIGHTS]
        if _OLLAMA_DIGEST.fullmatch(blob):
            return str(blob)
    raise InputError(f"Ollama's manifest of {name} does not name one GGUF file")


def _in_ollamas_store(root: Path, hosts: Sequence[str], path: str, name: str) -> Path | None:
    def blob(digest: str) -> Path:
        return root.absolute() / "blobs" / digest.replace(":", "-")

    places = [root / "manifests-v2" / host.replace(":", "%3A") / path for host in hosts]
    places += [root / "manifests" / host / path for host in hosts]
    if not (file := next(filter(os.path.isfile, places), None)):
        return None
    copy = blob(_ollama_blob(file.read_bytes(), name, lambda it: blob(it).read_bytes()))
    logger.info("Using %s", copy)
    return copy


def _from_ollama(host: Host, name: re.Match[str], with_weights: bool) -> Path | None:
    """Look among Ollama's models here, and if the name is clearly its, in its registry."""
    hosts, tag = [name["host"]] if name["host"] else _OLLAMA_HOSTS, name["tag"] or "latest"
    path, chosen = f"{name['user'] or 'library'}/{name['model']}", os.environ.get("OLLAMA_MODELS")
    for root in [Path(chosen)] if chosen else [Path.home() / ".ollama/models", _OLLAMA_SERVICE]:
        if copy := _in_ollamas_store(root, hosts, f"{path}/{tag}", name[0]):
            return copy
    if _HUB_NAME.fullmatch(name[0]) or not (name["asked"] or name["tag"]):
        return None
    address = f"{name['scheme'] or 'https://'}{hosts[0]}/v2/{path}"

    def read_manifest(reference: str) -> bytes | None:
        return Downloader(host).read(f"{address}/manifests/{reference}", _OLLAMA_ACCEPTS)

    if (manifest := read_manifest(tag)) is None:
        raise InputError(f"{name[0]} is no file, and Ollama has no such model")
    blob = _ollama_blob(manifest, name[0], read_manifest)
    return _fetch(host, f"{address}/blobs/{blob}", with_weights)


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
