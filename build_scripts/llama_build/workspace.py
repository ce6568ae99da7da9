"""A scratch folder that follows one tree after another, rewriting only what differs."""

import contextlib
import itertools
import os
import shutil
from pathlib import Path, PurePosixPath

from llama_build.errors import Untestable
from llama_build.system.files import HAS_LINKS, is_executable
from llama_build.tree import EXECUTABLE, LINK, REGULAR, File, Tree

Stamp = tuple[int, int, int, int]
"""Changes when a file does."""

# Files are dated back, so that a later write shows however coarse the clock is. Each gets a second
# of its own, because gcc's `#pragma once` takes equal files of one date for the same file.
_LONG_AGO = 1_000_000_000


def mode_of(path: Path) -> str | None:
    """The mode that git would give a file on disk; None if there is no such file."""
    if path.is_symlink():
        return LINK
    if not path.is_file():
        return None
    return EXECUTABLE if is_executable(path) else REGULAR


def write_file(path: Path, data: bytes, mode: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    if mode == LINK and HAS_LINKS:  # otherwise a file holds its target, as git would have it
        path.symlink_to(os.fsdecode(data))
        return
    path.write_bytes(data)
    if mode == EXECUTABLE:
        path.chmod(0o755)


def _stamp(status: os.stat_result) -> Stamp:
    return status.st_mode, status.st_size, status.st_mtime_ns, status.st_ino


def list_files(folder: Path) -> dict[str, Stamp]:
    """The files and links below a folder, by their paths from it."""
    found, pending = {}, [""]
    while pending:
        prefix = pending.pop()
        for item in os.scandir(folder / prefix):
            if item.is_dir(follow_symlinks=False):
                pending.append(f"{prefix}{item.name}/")
            else:
                found[prefix + item.name] = _stamp(item.stat(follow_symlinks=False))
    return found


class Workspace:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.source = root / "source"
        self.build = root / "build"
        self.configured_for = ""
        """The key of the build that CMake has set the build folder up for."""
        self._written: dict[str, tuple[str, str]] = {}
        self._stamps: dict[str, Stamp] = {}
        self._dated_today: set[str] = set()
        self._dates = itertools.count(_LONG_AGO)

    def tampered(self) -> set[str]:
        """The paths that something else has added, changed or removed since `sync`."""
        return {path for path, _ in list_files(self.source).items() ^ self._stamps.items()}

    def sync(self, tree: Tree, keeps_the_build: bool = False) -> None:
        """Make the source folder hold `tree` and nothing else, and remove the build folder.

        If that is kept, new files have today's date, by which a build tool sees what is outdated.
        """
        if not keeps_the_build:
            shutil.rmtree(self.build, ignore_errors=True)
            self.configured_for = ""
            while self._dated_today:
                self._remove(self._dated_today.pop())
        self.source.mkdir(exist_ok=True)
        wanted = {path: (file.id, file.mode) for path, file in tree.files.items()}
        outdated = {path for path, state in self._written.items() if wanted.get(path) != state}
        for path in outdated | self.tampered():  # old builds write into their own source folder
            self._remove(path)
        missing = wanted.keys() - self._written.keys()
        for path in missing:
            if _leads_outside(path, tree):
                raise Untestable(f"its tree has a path that leads outside it: {path}")
        # Links come last, so that no file is written through one whatever the file system takes
        # for the same name.
        for group in (missing - tree.links.keys(), missing & tree.links.keys()):
            for path, data in tree.read(group):
                self._write(path, data, tree.files[path])

    def _write(self, path: str, data: bytes, file: File) -> None:
        target = self.source / path
        if file.mode == LINK and not target.parent.resolve().is_relative_to(self.source.resolve()):
            raise Untestable(f"its tree has a path that leads outside it: {path}")
        if target.is_dir() and not target.is_symlink():
            shutil.rmtree(target)
        write_file(target, data, file.mode)
        if self.configured_for:
            self._dated_today.add(path)
        elif file.mode != LINK:
            os.utime(target, (_LONG_AGO, next(self._dates)))
        self._written[path] = (file.id, file.mode)
        self._stamps[path] = _stamp(target.lstat())

    def _remove(self, path: str) -> None:
        self._written.pop(path, None)
        self._stamps.pop(path, None)
        target = self.source / path
        if target.parent.resolve() != self.source.resolve() / PurePosixPath(path).parent:
            return  # its folder has become a link, which is removed on its own
        with contextlib.suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError):
            target.unlink()
        for folder in PurePosixPath(path).parents[:-1]:  # CMake can test that a folder exists
            try:
                (self.source / folder).rmdir()
            except OSError:
                break


def _leads_outside(path: str, tree: Tree) -> bool:
    parts = path.split("/")
    if {"", ".", ".."}.intersection(parts):
        return True
    return any("/".join(parts[:depth]) in tree.links for depth in range(1, len(parts)))
