"""The model file, checked before anything is built."""

import hashlib
import logging
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from llama_bisect.inputs import gguf_metadata
from llama_bisect.inputs.gguf_metadata import Metadata, Truncated, architecture, read_metadata
from llama_build import Host, HostError, InputError
from llama_build.cache import digest
from llama_build.convert.folders import refuse_lfs_pointer

logger = logging.getLogger(__name__)

# The first that has a vocabulary gives it: older files load in more eras.
VOCABULARY_RELEASES = ("0.3.5", "0.3.38")
_PRE_GGUF = (b"lmgg", b"fmgg", b"tjgg")
_HASHED = 64 << 20  # bytes, which is more than any vocabulary takes

Stamp = tuple[Path, tuple[int, ...] | None]


def _stamp(path: Path) -> Stamp:
    """The change time shows a file that was overwritten or moved, even if it was put back."""
    try:
        status, link = path.stat(), path.lstat()
    except OSError:
        return path, None
    return path, (status.st_ino, status.st_size, status.st_ctime_ns, link.st_ctime_ns)


@dataclass(frozen=True)
class ModelFile:
    path: Path
    key: str
    """Differs between any two models, whichever of their shards they differ in."""
    architecture: str
    is_gguf: bool = True
    stamps: tuple[Stamp, ...] = ()
    """How the user's files, shards included, were before they were read."""

    @property
    def files(self) -> list[Path]:
        """The model's file and its later shards."""
        return [path for path, _ in self.stamps] or [self.path]

    @property
    def size(self) -> int:
        return sum(path.stat().st_size for path in self.files)

    @property
    def has_changed(self) -> bool:
        return any(_stamp(path) != (path, was) for path, was in self.stamps)

    def watching(self, files: Iterable[Path]) -> "ModelFile":
        """The same model, with these as its `files` from now on."""
        return replace(self, stamps=tuple(map(_stamp, files)))

    def require_unchanged(self) -> None:
        """Call this after reading the file, and before keeping anything under its key."""
        if self.has_changed:
            raise HostError(f"{self.path} was changed or moved during the run: run it again")

    def metadata(self) -> Metadata:
        return read_metadata(self.path) if self.is_gguf else {}


def _upstream_vocabulary(host: Host, name: str) -> Path:
    from llama_build.sources.pypi.versions import Releases

    files: dict[str, Path] = {}
    for release in VOCABULARY_RELEASES:
        for path in Releases(host).vocabularies(release).glob("*.gguf"):
            files.setdefault(path.stem.removeprefix("ggml-vocab-"), path)
        if name in files:
            return files[name]
    raise InputError(f"there is no vocab:{name}; choose from {', '.join(sorted(files))}")


def _identify(path: Path) -> str:
    """A small file is known by its contents, and a large one by its place and its last change."""
    with path.open("rb") as file:
        status = os.fstat(file.fileno())
        if status.st_size <= _HASHED:
            return digest(hashlib.file_digest(file, "sha256").hexdigest())
        # Windows has no time of change, so there the start of the file must show an edit.
        start = hashlib.sha256(file.read(_HASHED if os.name == "nt" else 0)).hexdigest()
    times = status.st_mtime_ns, status.st_ctime_ns
    return digest(str(path.resolve()), status.st_ino, status.st_size, times, start)


def _later_shards(path: Path, count: int) -> list[Path]:
    """llama.cpp finds them by name, and opens them all even for the vocabulary."""
    if count < 2:
        return []
    names = gguf_metadata.shard_names(path.name)
    if len(names) != count:
        end = f"-00001-of-{count:05}.gguf"
        raise InputError(f"{path} is the first of {count} shards, so its name must end in {end}")
    shards = list(map(path.with_name, names[1:]))
    for shard in shards:
        if not shard.is_file() or not shard.stat().st_size:
            raise Truncated(f"{shard} is missing: the model has {count} shards")
        read_metadata(shard)  # refuses one that is cut short
    return shards


def _locate(host: Host, name: str, with_weights: bool) -> Path:
    if name.startswith("vocab:"):
        return _upstream_vocabulary(host, name.removeprefix("vocab:"))
    if os.path.isdir(name):
        raise InputError(f"{name} is not a model file; a Hugging Face folder or id needs --convert")
    if os.path.lexists(name):
        return Path(name).absolute()
    from llama_bisect.inputs.model_names import find_model  # it is slow to import

    return find_model(host, name, with_weights) or Path(name).absolute()


def _metadata_alone(host: Host, cut: ModelFile) -> ModelFile:
    def write(folder: Path) -> str:
        entries = gguf_metadata.read_entries(cut.path)
        gguf_metadata.write_without_tensors(folder / "metadata.gguf", entries)
        cut.require_unchanged()
        return architecture(read_metadata(folder / "metadata.gguf"))

    key = digest(cut.key, "metadata alone")
    entry = host.cache.ensure("models", key, write)
    logger.warning("%s lacks weights that it lists, so only its metadata is used", cut.path)
    return ModelFile(entry.path / "metadata.gguf", key, entry.facts, stamps=cut.stamps)


def open_model(
    host: Host, model: str | Path, with_weights: bool = False, role: str = "the model"
) -> ModelFile:
    name = str(model)
    path = _locate(host, name, with_weights)
    stamps: tuple[Stamp, ...] = (_stamp(path),)
    try:
        key = _identify(path)
        with path.open("rb") as file:
            start = file.read(1024)
    except OSError as error:
        message = f"cannot read {role} {name}: {error.strerror}"
        if re.fullmatch(r"[a-z][a-z\d-]*", name):
            message += "; if it is one of llama.cpp's test vocabularies or Ollama's,"
            message += f" write vocab:{name} or ollama:{name}"
        raise InputError(message) from error
    opened = ModelFile(path, key, "llama", is_gguf=start.startswith(b"GGUF"), stamps=stamps)
    refuse_lfs_pointer(name, start)
    if start.startswith(_PRE_GGUF):
        return opened
    if not opened.is_gguf:
        raise InputError(f"{name} is neither a GGUF nor a pre-GGUF model file")

    def inspect(_: Path) -> tuple[str, int]:
        metadata = read_metadata(path)
        opened.require_unchanged()
        if metadata.get("split.no"):
            raise InputError(
                f"{name} is a later shard of a split model: give the one named 00001-of"
            )
        count = metadata.get("split.count")
        return architecture(metadata), count if isinstance(count, int) else 1

    try:
        its_architecture, count = host.cache.ensure("models", key, inspect).facts
        shards = _later_shards(path, count)
    except Truncated:
        if with_weights:
            raise
        return _metadata_alone(host, opened)
    stamps += tuple(map(_stamp, shards))
    return ModelFile(path, digest(key, *map(_identify, shards)), its_architecture, stamps=stamps)
