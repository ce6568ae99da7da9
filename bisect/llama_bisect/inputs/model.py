"""The model file, checked before anything is built."""

import hashlib
import re
from dataclasses import dataclass
from pathlib import Path

from llama_bisect.inputs.gguf_metadata import Metadata, architecture, read_metadata
from llama_build import Host, InputError
from llama_build.cache import digest
from llama_build.convert.folders import LFS_POINTER

VOCABULARY_RELEASE = "0.3.5"  # its files load in more eras than later ones do
_PRE_GGUF = (b"lmgg", b"fmgg", b"tjgg")
_HASHED = 64 << 20  # more than any vocabulary takes; beyond it, size and time must do


@dataclass(frozen=True)
class ModelFile:
    path: Path
    key: str
    architecture: str
    is_gguf: bool = True

    def metadata(self) -> Metadata:
        return read_metadata(self.path) if self.is_gguf else {}


def _upstream_vocabulary(host: Host, name: str) -> Path:
    from llama_build.sources.releases import Releases

    folder = Releases(host).vocabularies(VOCABULARY_RELEASE)
    files = {path.stem.removeprefix("ggml-vocab-"): path for path in sorted(folder.glob("*.gguf"))}
    if name not in files:
        raise InputError(f"there is no vocab:{name}; choose from {', '.join(files)}")
    return files[name]


def open_model(host: Host, model: str | Path) -> ModelFile:
    name = str(model)
    path = _upstream_vocabulary(host, name[6:]) if name.startswith("vocab:") else Path(model)
    if path.is_dir() or (
        not path.exists() and re.fullmatch(r"[\w-]+/[\w.-]+(?<!\.gguf)(?<!\.bin)", name)
    ):
        raise InputError(f"{name} is not a model file; a Hugging Face folder or id needs --convert")
    try:
        status = path.stat()
        with path.open("rb") as file:
            start = file.read(_HASHED)
    except OSError as error:
        raise InputError(f"cannot read the model {name}: {error.strerror}") from error
    changed = status.st_mtime_ns if status.st_size > _HASHED else 0
    key = digest(hashlib.sha256(start).hexdigest(), status.st_size, changed)
    if start.startswith(LFS_POINTER):
        raise InputError(f"{name} is a Git LFS pointer, not the model: run git lfs pull")
    if start.startswith(_PRE_GGUF):
        return ModelFile(path.absolute(), key, "llama", is_gguf=False)
    if not start.startswith(b"GGUF"):
        raise InputError(f"{name} is neither a GGUF nor a pre-GGUF model file")

    def inspect(_: Path) -> str:
        metadata = read_metadata(path)
        if metadata.get("split.no"):
            raise InputError(
                f"{name} is a later shard of a split model: give the one named 00001-of"
            )
        return architecture(metadata)

    return ModelFile(path.absolute(), key, host.cache.ensure("models", key, inspect).facts)
