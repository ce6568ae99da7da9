"""Find a library, and load it with what it depends on, and with the backends that are plug-ins."""

import ctypes
import os
import re
import sys
from pathlib import Path
from typing import Any

from llama_bindings.errors import LibraryError

_WITH_ALTERED_SEARCH_PATH = 0x8
_NAMES = {"win32": ("llama.dll", "libllama.dll"), "darwin": ("libllama.dylib",)}
# Installations, upstream's archives, conda on Windows, and the build folders of every era.
_FOLDERS = (".", "lib", "lib64", "bin", "Library/bin", "bin/Release", "src")
_MISSING = re.compile(r"(libggml[\w.-]*): cannot open shared object file")


def find_library(place: Path) -> Path:
    """A library itself, or the one in a folder."""
    if place.is_file():
        return place
    if not place.is_dir():
        raise LibraryError(f"no such library: {place}")
    names = _NAMES.get(sys.platform, ("libllama.so",))
    folders = [root / folder for root in (place, place / "build") for folder in _FOLDERS]
    for path in (folder / name for folder in folders for name in names):
        if path.is_file():
            return path
    raise LibraryError(f"{place} has no {names[0]}: build llama.cpp with -DBUILD_SHARED_LIBS=ON")


def load(path: Path) -> ctypes.CDLL:
    """Raises `OSError`. Until August 2025, upstream's libraries did not look beside themselves."""
    loaded = {path.name}
    while True:
        try:
            # Python ignores PATH for DLLs, but the runtimes of CUDA, ROCm and conda are there.
            return ctypes.CDLL(str(path), winmode=_WITH_ALTERED_SEARCH_PATH)
        except OSError as error:
            missing = _MISSING.match(str(error))
            if not missing or missing[1] in loaded or not path.with_name(missing[1]).is_file():
                raise
        loaded.add(missing[1])
        load(path.with_name(missing[1]))


def ggml_function(library: Path, name: str) -> Any:
    """A function of a libllama or of its ggml, or None."""
    places = [library]
    if sys.platform == "win32":  # which does not look into a DLL's dependencies
        for stem in ("ggml", "ggml-base", "libggml", "libggml-base"):
            places += library.parent.glob(f"{stem}.dll")
    for place in places:
        if function := getattr(load(place), name, None):
            return function
    return None


def load_plug_ins(library: Path) -> None:
    """Upstream's binaries have no backend, not even the CPU's, until this is done."""
    if not any(library.parent.glob("*ggml-cpu*")):
        return
    count = ggml_function(library, "ggml_backend_reg_count")
    load_all = ggml_function(library, "ggml_backend_load_all_from_path")
    if count and load_all and not count():
        load_all(os.fsencode(library.parent))
