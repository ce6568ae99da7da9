"""A scratch folder that follows one tree after another, rewriting only what differs."""

import os
import shutil
from pathlib import Path, PurePosixPath

from llama_build.errors import Untestable
from llama_build.tree import EXECUTABLE, LINK, File, Tree


def read_file(path: Path) -> File | None:
    """A file on disk as a tree would hold it; None if there is none."""
    if path.is_symlink():
        return File.of(os.fsencode(path.readlink()), LINK)
    if path.is_file():
        return File.of(path.read_bytes(), f"100{0o755 if os.access(path, os.X_OK) else 0o644:o}")
    return None


class Workspace:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.source = root / "source"
        self.build = root / "build"
        self._written: dict[str, tuple[str, str]] = {}

    def sync(self, tree: Tree) -> None:
        wanted = {path: (file.id, file.mode) for path, file in tree.files.items()}
        links = {path for path, (_, mode) in wanted.items() if mode == LINK}
        for path, state in list(self._written.items()):
            if wanted.get(path) != state:
                del self._written[path]
                (self.source / path).unlink(missing_ok=True)
        self.source.mkdir(exist_ok=True)
        for path, data in tree.read(wanted.keys() - self._written.keys()):
            name = PurePosixPath(path)
            if name.is_absolute() or ".." in name.parts or links & set(map(str, name.parents)):
                raise Untestable(f"its tree has a path that leads outside it: {path}")
            target = self.source / path
            if target.is_dir():
                shutil.rmtree(target)
            target.parent.mkdir(parents=True, exist_ok=True)
            target.unlink(missing_ok=True)  # old builds write into their own source folder
            if path in links:
                target.symlink_to(os.fsdecode(data))
            else:
                target.write_bytes(data)
                if wanted[path][1] == EXECUTABLE:
                    target.chmod(0o755)
            self._written[path] = wanted[path]
