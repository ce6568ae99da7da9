"""Load a library with what it depends on, and with the backends that are plug-ins."""

import ctypes
import os
import sys
from pathlib import Path
from typing import Any

_WITH_ALTERED_SEARCH_PATH = 0x8


def load(path: Path) -> ctypes.CDLL:
    """Raises `OSError`."""
    # Python ignores PATH for DLLs, but the runtimes of CUDA, ROCm and conda are found there.
    return ctypes.CDLL(str(path), winmode=_WITH_ALTERED_SEARCH_PATH)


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
