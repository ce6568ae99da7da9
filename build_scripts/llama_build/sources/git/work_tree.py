"""A work tree as a compiler would find it.

Every file is read from the disk. git is not asked what has changed, because index flags, ignore
rules, filters and `core.fileMode` each make it overlook something that a compiler does not.
"""

import logging
import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from llama_build.system.files import is_executable
from llama_build.tree import EXECUTABLE, LINK, REGULAR, File, Tree, is_relevant

logger = logging.getLogger(__name__)

# These rules are for what is not committed. A committed file is always taken.
_FOREIGN_FOLDER = re.compile(
    r"(cmake-)?build([-_.][^/]*)?|(.*/)?(\.[^/]*|venv|node_modules|__pycache__|CMakeFiles)"
)
_FOREIGN_IF_IT_HOLDS = {
    *("CMakeCache.txt", "CACHEDIR.TAG"),  # a build folder or a cache
    *("pyvenv.cfg", "conda-meta"),  # an environment
    *("tokenizer.json", "tokenizer.model", "tokenizer_config.json"),  # a model
}
_MODEL_OR_PRODUCT = re.compile(
    r".*\.(gguf|ggml|safetensors|pt|pth|ckpt|onnx|o|obj|a|so|dylib|dll|exe|pyc|log)"
    r"|models/.*\.bin|CMakeCache\.txt"
)
_MAGIC_NUMBERS = (b"\x7fELF", b"\xcf\xfa\xed\xfe", b"GGUF", b"lmgg", b"fmgg", b"tjgg")
_SOURCE = re.compile(r".*\.(c|cc|cpp|cxx|cu|cuh|h|hpp|inc)")
# Each is several times what upstream's largest file or source folder needs.
_LARGEST_FILE = 16 << 20
_LARGEST_FOLDER = 128 << 20
_MOST_FILES = 5000


class _Found(NamedTuple):
    path: str
    size: int
    is_link: bool = False


class WorkTree:
    def __init__(self, top: Path, committed: Collection[str], cache: Path) -> None:
        """`committed` has the paths of HEAD's files and submodules."""
        self._top = top
        self._cache = cache
        self._committed = set(committed)
        for folder in {path.rpartition("/")[0] for path in committed}:
            self._committed.add(folder)
            self._committed.update(map(str, PurePosixPath(folder).parents))

    def read(self) -> Tree:
        return Tree({found.path: self._file(found) for found in self._walk("", [self._top])})

    def _file(self, found: _Found) -> File:
        place = self._top / found.path
        if found.is_link:
            return File.of(os.fsencode(os.readlink(place)), LINK)
        return File.of(place.read_bytes(), EXECUTABLE if is_executable(place) else REGULAR)

    def _walk(self, prefix: str, trail: list[Path]) -> Iterator[_Found]:
        """`trail` has the real places of the folders that led here, and of this one."""
        with os.scandir(trail[-1]) as scan:
            entries = list(scan)
        for entry in entries:
            path = prefix + entry.name
            if entry.name == ".git" or not is_relevant(path):
                continue
            if entry.is_symlink() and self._stays_a_link(path):
                yield _Found(path, 0, is_link=True)
            elif entry.is_dir():
                yield from self._folder(path, Path(entry).resolve(), trail)
            elif entry.is_file() and (path in self._committed or _may_be_input(path, entry)):
                yield _Found(path, entry.stat().st_size)

    def _stays_a_link(self, path: str) -> bool:
        """Any other link is followed: in a copy of the tree it might lead nowhere."""
        place = self._top / path
        if not os.path.exists(place):
            return True
        target = os.path.normpath(os.path.join(os.path.dirname(path), os.readlink(place)))
        return target in self._committed

    def _folder(self, path: str, place: Path, trail: list[Path]) -> Iterator[_Found]:
        leads_back = any(earlier.is_relative_to(place) for earlier in trail)
        if leads_back or not is_relevant(f"{path}/"):
            return
        contents = self._walk(f"{path}/", [*trail, place])
        if path in self._committed:
            yield from contents
        elif not self._is_foreign(path, place):
            yield from _unless_too_large(path, contents)

    def _is_foreign(self, path: str, place: Path) -> bool:
        if _FOREIGN_FOLDER.fullmatch(path) or place == self._cache:
            return True
        if not os.access(place, os.R_OK | os.X_OK):
            return True
        is_another_checkout = (place / ".git").exists() and (place / "include/llama.h").exists()
        return is_another_checkout or any((place / name).exists() for name in _FOREIGN_IF_IT_HOLDS)


def _may_be_input(path: str, entry: os.DirEntry[str]) -> bool:
    if _MODEL_OR_PRODUCT.fullmatch(path) or not os.access(entry, os.R_OK):
        return False
    if _SOURCE.fullmatch(path):
        return True
    if entry.stat().st_size > _LARGEST_FILE:
        return False
    with open(entry, "rb") as file:
        return file.read(4) not in _MAGIC_NUMBERS


def _unless_too_large(folder: str, contents: Iterator[_Found]) -> list[_Found]:
    taken, size = [], 0
    for found in contents:
        taken.append(found)
        size += found.size
        if len(taken) > _MOST_FILES or size > _LARGEST_FOLDER:
            logger.warning("Leaving out %s/, which is not committed and is very large", folder)
            return []
    return taken
