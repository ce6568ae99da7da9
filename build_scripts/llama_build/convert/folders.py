"""A Hugging Face model's configuration and tokenizer files, and where its weights are."""

import contextlib
import fnmatch
import hashlib
import json
import logging
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llama_build.cache import digest
from llama_build.errors import HostError, InputError
from llama_build.host import Host
from llama_build.progress import Progress

logger = logging.getLogger(__name__)

_MODEL_CARD = "README.md"  # converters take the model's name from it, and the library acts on that
_WANTED = [
    *("*.json", "*.jsonl", "*.txt", "*.jinja", "*.py", _MODEL_CARD),
    *("*.model", "tokenizer.model.*", "*.spm", "*.tiktoken"),
]
_UNWANTED = ["*.index.json", "onnx/*", "coreml/*", "openvino/*", "original/*", ".*"]
_LFS_POINTER = b"version https://git-lfs"


@dataclass(frozen=True)
class ModelFolder:
    name: str
    """As the user gave it."""
    path: Path
    """Our copy. It holds the model's own code only if that is trusted."""
    trusted: bool
    place: tuple[str, ...] = ("model",)
    """The last two names in the path of the user's folder. Converters name the model by them."""
    origin: Path | None = None
    """The user's folder, or the hub's copy."""

    @property
    def key(self) -> str:
        """A digest of the files."""
        return self.path.parent.name

    @property
    def architecture(self) -> str:
        """The class that `config.json` names; empty if it names none."""
        match self.read_json("config.json").get("architectures"):
            case [str(first), *_]:
                return first
            case _:
                return ""

    def read_json(self, name: str) -> dict[str, Any]:
        """One of the model's JSON files; empty if there is none."""
        try:
            data = json.loads((self.path / name).read_bytes())
        except FileNotFoundError:
            return {}
        except ValueError as error:
            raise InputError(f"{name} of {self.name} is not valid JSON: {error}") from error
        if not isinstance(data, dict):
            raise InputError(f"{name} of {self.name} is not a JSON object")
        return data

    def refusal(self) -> InputError:
        return InputError(
            f"{self.name} needs to run Python code of its own; pass --trust-remote-code to allow it"
        )


@contextlib.contextmanager
def asking_the_hub(model_id: str) -> Iterator[None]:
    """Word the hub's errors."""
    import httpx2
    from huggingface_hub import errors
    from huggingface_hub.utils.tqdm import disable_progress_bars

    disable_progress_bars()
    try:
        yield
    except errors.GatedRepoError as error:
        raise InputError(f"{model_id} is gated: accept its licence and set HF_TOKEN") from error
    except (OSError, httpx2.HTTPError, errors.HFValidationError) as error:
        answers = (getattr(cause, "response", None) for cause in (error, error.__cause__))
        refused = any(getattr(answer, "status_code", 0) in (401, 403, 404) for answer in answers)
        if refused or isinstance(error, errors.HFValidationError):
            raise InputError(
                f"{model_id} is no folder, and the hub has no such model for you:"
                " is it misspelt, private or gated?"
            ) from error
        raise HostError(f"cannot fetch {model_id}: {str(error).splitlines()[0]}") from error


def fetch_from_the_hub(host: Host, repo: str, name: str, revision: str | None = None) -> Path:
    """One large file, into the hub's own cache."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.utils.tqdm import tqdm

    progress = Progress(f"Downloading {name} of {repo}", unit="bytes")
    done = size = 0

    class Bar(tqdm):
        """The hub's own, which `asking_the_hub` has made silent.

        A download by Xet has two, for what has arrived and what is written. The first may grow.
        """

        def update(self, n: float | None = 1) -> None:
            nonlocal done, size
            self.n += int(n or 0)
            done, size = max(done, self.n), size or self.total or 0
            progress.update(done, size)

    def fetch() -> str:
        return hf_hub_download(repo, name, revision=revision, tqdm_class=Bar)

    with asking_the_hub(repo), progress:
        return Path(host.runner.abandonable(fetch))


def _download(model_id: str) -> Path:
    from huggingface_hub import snapshot_download

    logger.info("Fetching the tokenizer files of %s", model_id)
    with asking_the_hub(model_id):
        return Path(snapshot_download(model_id, allow_patterns=_WANTED, ignore_patterns=_UNWANTED))


def refuse_lfs_pointer(name: object, start: bytes) -> None:
    if start.startswith(_LFS_POINTER):
        raise InputError(f"{name} is a Git LFS pointer: run git lfs pull")


def is_copied(inner: str, trusted: bool) -> bool:
    """Whether a file at this path in a model's folder belongs in our copy."""
    wanted = any(fnmatch.fnmatch(inner, pattern) for pattern in _WANTED)
    unwanted = any(fnmatch.fnmatch(inner, pattern) for pattern in _UNWANTED)
    is_near = inner.count("/") < 2
    return wanted and not unwanted and is_near and (trusted or not inner.endswith(".py"))


def _locate(name: str) -> tuple[Path, tuple[str, ...]]:
    """The folder that holds a model's files, and its `ModelFolder.place`."""
    origin = Path(name)
    if origin.is_dir():
        spelt = Path(os.path.abspath(origin))  # a link keeps its own name, as it does by hand
        return origin, (spelt.parent.name, spelt.name)
    if origin.exists() or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
        raise InputError(f"{name} is neither a Hugging Face folder nor a model id")
    return _download(name), tuple(name.split("/"))


def _checksums(origin: Path, trusted: bool) -> dict[str, str]:
    checksums = {}
    for path in sorted((*origin.glob("*"), *origin.glob("*/*"))):
        inner = path.relative_to(origin).as_posix()
        if is_copied(inner, trusted) and path.is_file():
            data = path.read_bytes()
            refuse_lfs_pointer(path, data)
            checksums[inner] = hashlib.sha256(data).hexdigest()
    return checksums


def _one_file(host: Host, path: Path) -> ModelFolder:
    data = path.read_bytes()
    refuse_lfs_pointer(path, data)
    inner = f"tokenizer{path.suffix}"

    def copy(folder: Path) -> None:
        (folder / "model").mkdir()
        (folder / "model" / inner).write_bytes(data)

    entry = host.cache.ensure("models", digest({inner: hashlib.sha256(data).hexdigest()}), copy)
    return ModelFolder(str(path), entry.path / "model", trusted=False)


def open_folder(
    host: Host, model: str | Path, trusted: bool = False, may_be_a_file: bool = False
) -> ModelFolder:
    """Copy what a tokenizer needs from a folder or a hub id into the cache."""
    name = str(model)
    if may_be_a_file and name.endswith((".model", "tokenizer.json")) and os.path.isfile(name):
        return _one_file(host, Path(name))
    origin, place = _locate(name)
    checksums = _checksums(origin, trusted)
    if checksums.keys() <= {_MODEL_CARD}:
        raise InputError(f"{name} holds no tokenizer files")

    def copy(folder: Path) -> None:
        for inner, checksum in checksums.items():
            data = (origin / inner).read_bytes()
            if hashlib.sha256(data).hexdigest() != checksum:
                raise HostError(f"{origin / inner} changed while it was being read")
            target = folder / "model" / inner
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(data)

    entry = host.cache.ensure("models", digest(checksums), copy)
    return ModelFolder(name, entry.path / "model", trusted, place, origin.absolute())
