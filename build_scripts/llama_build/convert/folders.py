"""A Hugging Face model's configuration and tokenizer files, without its weights."""

import fnmatch
import hashlib
import json
import logging
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llama_build.cache import digest
from llama_build.errors import HostError, InputError
from llama_build.host import Host

logger = logging.getLogger(__name__)

_WANTED = ["*.json", "*.jsonl", "*.txt", "*.model", "*.spm", "*.jinja", "*.tiktoken", "*.py"]
_UNWANTED = ["*.index.json", "onnx/*", "coreml/*", "openvino/*", "original/*", ".*"]
LFS_POINTER = b"version https://git-lfs"


@dataclass(frozen=True)
class ModelFolder:
    name: str
    """As the user gave it."""
    path: Path
    """Our copy. It holds the model's own code only if that is trusted."""
    trusted: bool

    @property
    def key(self) -> str:
        return self.path.parent.name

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


def _download(model_id: str) -> Path:
    import httpx2
    from huggingface_hub import errors, snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    disable_progress_bars()
    logger.info("Fetching the tokenizer files of %s", model_id)
    try:
        return Path(snapshot_download(model_id, allow_patterns=_WANTED, ignore_patterns=_UNWANTED))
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


def open_folder(host: Host, model: str | Path, trusted: bool = False) -> ModelFolder:
    """Copy what a tokenizer needs from a folder or a hub id into the cache."""
    name, origin = str(model), Path(model)
    if not origin.is_dir():
        if origin.exists() or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
            raise InputError(f"{name} is neither a Hugging Face folder nor a model id")
        origin = _download(name)
    files = {}
    for path in sorted((*origin.glob("*"), *origin.glob("*/*"))):
        inner = str(path.relative_to(origin))
        wanted = any(fnmatch.fnmatch(inner, pattern) for pattern in _WANTED)
        unwanted = any(fnmatch.fnmatch(inner, pattern) for pattern in _UNWANTED)
        if wanted and not unwanted and path.is_file() and (trusted or path.suffix != ".py"):
            data = path.read_bytes()
            if data.startswith(LFS_POINTER):
                raise InputError(f"{path} is a Git LFS pointer: run git lfs pull")
            files[inner] = hashlib.sha256(data).hexdigest()
    if not files:
        raise InputError(f"{name} holds no tokenizer files")

    def copy(folder: Path) -> None:
        for inner in files:
            (folder / "model" / inner).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(origin / inner, folder / "model" / inner)

    return ModelFolder(
        name, host.cache.ensure("models", digest(files), copy).path / "model", trusted
    )
