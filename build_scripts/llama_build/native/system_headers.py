"""Notice a change in the headers that a build can read from outside its tree."""

import contextlib
import os
import re
import stat
from collections.abc import Iterable, Mapping
from pathlib import Path

from llama_build.cache import digest
from llama_build.native.variables import GPU_KITS

_SEARCH_LIST = re.compile(r'#include "\.\.\." search starts here:(.*)End of search list', re.DOTALL)


def searched_by_compiler(log: str) -> list[str]:
    """The folders that gcc or clang lists under `-E -v`."""
    listing = _SEARCH_LIST.search(log)
    return re.findall(r"^ (.+?)\r?$", listing[1], re.MULTILINE) if listing else []


def searched_by_cmake(defines: Mapping[str, str], backend: str) -> list[str]:
    """The folders of packages that the user points CMake to."""

    def places(name: str) -> list[str]:
        found = [*os.environ.get(name, "").split(os.pathsep), *defines.get(name, "").split(";")]
        return list(filter(None, found))

    names = ["CMAKE_PREFIX_PATH", *(GPU_KITS if backend != "cpu" else ())]
    prefixes = [os.path.join(place, "include") for name in names for place in places(name)]
    return [*prefixes, *places("CMAKE_INCLUDE_PATH")]


def fingerprint(folders: Iterable[str], cache: Path) -> str:
    """A digest of the name, size and time of each file below `folders`, except in the `cache`.

    Unread headers count too, since one that appears can hide another or turn a feature on.
    A relative folder lies inside the build's workspace, so it is left out.
    """
    pending = sorted(filter(os.path.isabs, set(folders)), reverse=True)
    seen = {_identity(str(cache))}
    files: list[str] = []
    while pending:
        folder, inner = pending.pop(), []
        with contextlib.suppress(OSError):  # what we cannot read, the compiler cannot either
            if (identity := _identity(folder)) in seen:
                continue
            seen.add(identity)
            for entry in list(os.scandir(folder)):
                try:
                    status = entry.stat()
                except OSError:  # a link that leads nowhere
                    continue
                if stat.S_ISDIR(status.st_mode):
                    inner.append(entry.path)
                else:
                    files.append(f"{entry.path} {status.st_size} {status.st_mtime_ns}")
        pending += sorted(inner, reverse=True)
    return digest("\0".join(sorted(files)))


def _identity(folder: str) -> tuple[int, int]:
    status = os.stat(folder)
    return status.st_dev, status.st_ino
