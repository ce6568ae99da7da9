"""A Hugging Face model's weights. They stay where they are, and converters get links to them."""

import fnmatch
import logging
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from llama_build.cache import digest
from llama_build.convert.folders import (
    ModelFolder,
    asking_the_hub,
    fetch_from_the_hub,
    refuse_lfs_pointer,
)
from llama_build.errors import HostError, InputError
from llama_build.host import Host
from llama_build.system.files import HAS_LINKS

logger = logging.getLogger(__name__)

# Many models have their weights twice. Converters prefer these in this order.
_FORMATS = ("model*.safetensors", "pytorch_model*.bin", "consolidated*.safetensors", "*.pth")


def _choose(names: Iterable[str]) -> list[str]:
    """The files of one format, with their index."""
    in_top_folder = [name for name in names if "/" not in name]
    for pattern in _FORMATS:
        if parts := fnmatch.filter(in_top_folder, pattern):
            return sorted(parts + fnmatch.filter(in_top_folder, f"{pattern}.index.json"))
    return []


def _stamp(files: Iterable[Path]) -> str:
    """They are too large to hash, so their places and times stand for their contents."""
    statuses = {str(file.resolve()): file.stat() for file in files if file.exists()}
    return digest({path: (it.st_size, it.st_mtime_ns) for path, it in statuses.items()})


@dataclass(frozen=True)
class Weights:
    files: tuple[Path, ...]
    key: str
    size: int

    @property
    def has_changed(self) -> bool:
        return _stamp(self.files) != self.key

    def require_unchanged(self) -> None:
        if self.has_changed:
            raise HostError(f"the weights in {self.files[0].parent} changed during the run")

    def link_into(self, folder: Path) -> None:
        link = os.symlink if HAS_LINKS else os.link
        for file in self.files:
            link(file.resolve(), folder / file.name)


def _download(host: Host, model_id: str, revision: str) -> list[Path]:
    from huggingface_hub import hf_hub_download, list_repo_files

    with asking_the_hub(model_id):
        names = _choose(list_repo_files(model_id, revision=revision))
        plans = [hf_hub_download(model_id, name, revision=revision, dry_run=True) for name in names]
        if missing := sum(plan.file_size or 0 for plan in plans if plan.will_download):
            logger.warning("Fetching the weights of %s (%s MB)", model_id, f"{missing / 1e6:,.0f}")

    return [fetch_from_the_hub(host, model_id, name, revision) for name in names]


def open_weights(host: Host, folder: ModelFolder) -> Weights:
    origin = folder.origin
    assert origin
    if Path(folder.name).is_dir():
        files = [origin / name for name in _choose(os.listdir(origin))]
    else:
        files = _download(host, folder.name, revision=origin.name)  # as the tokenizer files are
    if not files:
        raise InputError(f"{folder.name} has no weights, such as model.safetensors")
    for file in files:
        with file.open("rb") as start:
            refuse_lfs_pointer(file, start.read(1024))
    size = sum(file.stat().st_size for file in files)
    logger.info(
        "Each converter that gives other bytes takes about %.0f MB of the cache", size / 1e6
    )
    return Weights(tuple(files), _stamp(files), size)
