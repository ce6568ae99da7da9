"""Unpack a zip or a gzipped tar, and write nothing outside the folder."""

import gzip
import re
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from llama_build.errors import Untestable

Member = tuple[str, IO[bytes] | str]
"""A file's name with its contents, or a link's with its target."""

_DAMAGE = (zipfile.BadZipFile, tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError)
_LONGEST_LINK = 4096


def _zip_members(path: Path) -> Iterator[Member]:
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            if member.is_dir():
                continue
            with archive.open(member) as file:
                if stat.S_ISLNK(member.external_attr >> 16):
                    yield member.filename, file.read(_LONGEST_LINK).decode(errors="replace")
                else:
                    yield member.filename, file


def _tar_members(path: Path) -> Iterator[Member]:
    with gzip.open(path) as stream, tarfile.open(fileobj=stream, mode="r:") as archive:
        for member in archive:
            if member.issym():
                yield member.name, member.linkname
            elif file := archive.extractfile(member):
                yield member.name, file
        while stream.read(1 << 20):  # the checksum is at the very end
            pass


def _place(folder: Path, name: str) -> Path:
    parts = re.split(r"[/\\]", name)
    if not parts[0] or ".." in parts or ":" in name:
        raise Untestable(f"its archive has a path that leads outside it: {name}")
    path = folder.joinpath(*parts)
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def _write(members: Iterator[Member], folder: Path) -> None:
    links = {}
    for name, contents in members:
        path = _place(folder, name)
        if isinstance(contents, str):
            links[path] = contents
            continue
        with path.open("wb") as file:
            shutil.copyfileobj(contents, file)
        path.chmod(0o755)  # zips often lose the modes
    for path, target in links.items():  # last, so that nothing is written through one
        if not re.fullmatch(r"\w[\w.+-]*", target):
            raise Untestable(f"its archive has a link that leads out of its folder: {path.name}")
        path.symlink_to(target)


def unpack(archive: Path, target: Path) -> None:
    """Make `target` the archive's first folder that holds files, such as `build/bin`."""
    folder = archive.with_name("unpacked")
    folder.mkdir()
    try:
        _write(_zip_members(archive) if archive.suffix == ".zip" else _tar_members(archive), folder)
    except (*_DAMAGE, FileExistsError, NotADirectoryError, IsADirectoryError) as error:
        raise Untestable(f"{archive.name} is damaged: {error}") from error
    while len(inside := list(folder.iterdir())) == 1 and inside[0].is_dir():
        folder = inside[0]
    folder.rename(target)
