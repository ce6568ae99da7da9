"""Unpack a zip or a gzipped tar, check it against its own checksums, and write nothing outside."""

import gzip
import os
import stat
import sys
import zipfile
import zlib
from pathlib import Path

from llama_build.errors import Untestable

if sys.version_info < (3, 11, 4):  # such as Debian 12's, which lacks the filters
    from backports import tarfile
else:
    import tarfile

_DAMAGE = (zipfile.BadZipFile, tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError, KeyError)
# A member lies in a folder's place, or below a file, which Windows reports as not found.
_CLASHES = (FileExistsError, FileNotFoundError, NotADirectoryError, IsADirectoryError)


def _unzip(path: Path, folder: Path) -> None:
    """zipfile keeps every name inside the folder, and writes a link as a file of its target."""
    with zipfile.ZipFile(path) as archive:
        written = {Path(archive.extract(each, folder)): each for each in archive.infolist()}
    for place, member in written.items():
        if stat.S_ISLNK(member.external_attr >> 16):
            link = tarfile.TarInfo(place.relative_to(folder).as_posix())
            link.type, link.linkname = tarfile.SYMTYPE, place.read_text(errors="replace")
            tarfile.data_filter(link, str(folder))
            place.unlink()
            place.symlink_to(link.linkname)


def _untar(path: Path, folder: Path) -> None:
    with gzip.open(path) as stream, tarfile.open(fileobj=stream, mode="r:") as archive:
        archive.extractall(folder, filter="data")
        while stream.read(1 << 20):  # the checksum is at the very end
            pass


def unpack(archive: Path, target: Path) -> None:
    """Make `target` the archive's innermost folder that holds all files, such as `build/bin`."""
    folder = archive.with_name("unpacked")
    folder.mkdir()
    try:
        (_unzip if archive.suffix == ".zip" else _untar)(archive, folder)
    except tarfile.FilterError as error:
        raise Untestable(f"{archive.name} has a member that leads outside it: {error}") from error
    except (*_DAMAGE, *_CLASHES) as error:
        raise Untestable(f"{archive.name} is damaged: {error}") from error
    files = [Path(parent, name) for parent, _, names in os.walk(folder) for name in names]
    for path in files:
        if not path.is_symlink():
            path.chmod(0o755)  # zips often lose the modes
    Path(os.path.commonpath([path.parent for path in files] or [folder])).rename(target)
