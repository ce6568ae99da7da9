"""Find a library, and load it with its own ggml and with the backends that are plug-ins.

A loader knows libraries by name, so it would give a second build the libggml of the first. On
Linux the second is therefore loaded from copies in which ggml has another name.
"""

import contextlib
import ctypes
import itertools
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from llama_bindings.elf import dependencies
from llama_bindings.errors import LibraryError

_WITH_ALTERED_SEARCH_PATH = 0x8
_NAMES = {"win32": ("llama.dll", "libllama.dll"), "darwin": ("libllama.dylib",)}
# Installations, upstream's archives, conda on Windows, and the build folders of every era.
_FOLDERS = (".", "lib", "lib64", "bin", "Library/bin", "bin/Release", "src")
_PLUG_INS = "ggml-*.dll" if sys.platform == "win32" else "libggml-*.so"
_GGML_NAME = re.compile(rb"libggml(?=[\w-]*\.so[.\d]*\0)")

Stamp = tuple[int, ...]

_loaded: dict[tuple[Stamp, ...], ctypes.CDLL] = {}
_taken: dict[str, Stamp] = {}
"""The file that each name or path stands for in this process. No library is ever unloaded."""
_aliases: dict[ctypes.CDLL, bytes] = {}
"""What a library that was loaded from a copy has in place of `libggml`."""
_numbers = itertools.count()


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


def plug_ins_in(folder: Path) -> list[Path]:
    """The files that ggml may load as backends when it searches this folder."""
    return sorted(path for path in folder.glob(_PLUG_INS) if not path.stem.endswith("ggml-base"))


def _open(path: Path) -> ctypes.CDLL:
    # Python ignores PATH for DLLs, but the runtimes of CUDA, ROCm and conda are there.
    return ctypes.CDLL(str(path), winmode=_WITH_ALTERED_SEARCH_PATH)


if sys.platform == "win32":
    _kernel = ctypes.WinDLL("kernel32")
    _kernel.GetModuleHandleW.restype = ctypes.c_void_p
    _LONGEST_PATH = 1 << 15

    @contextlib.contextmanager
    def _as_a_program_in(folder: Path) -> Iterator[None]:
        """Let the DLLs in a build's folder win, as they do for the programs beside them.

        For a plug-in's needs, Windows searches the program's folder, which is Python's, then
        System32, and only then PATH. AMD's driver puts an amdhip64 and an amd_comgr into System32,
        so ROCm's archives bring their own (windows-rocm in upstream's release.yml). A runtime can
        ask for one by name at any later time, so those with a namesake there are loaded now.
        """
        system, before = (ctypes.create_unicode_buffer(_LONGEST_PATH) for _ in range(2))
        _kernel.GetSystemDirectoryW(system, _LONGEST_PATH)
        _kernel.GetDllDirectoryW(_LONGEST_PATH, before)
        _kernel.SetDllDirectoryW(str(folder))
        try:
            for own in sorted(folder.glob("*.dll")):
                if Path(system.value, own.name).exists() and not _kernel.GetModuleHandleW(own.name):
                    with contextlib.suppress(OSError):  # it matters only to a backend that needs it
                        _open(own)
            yield
        finally:
            _kernel.SetDllDirectoryW(before.value or None)  # our children would inherit it

else:

    @contextlib.contextmanager
    def _as_a_program_in(folder: Path) -> Iterator[None]:
        yield  # here a library itself says where its needs lie


def _is_open(name: str) -> bool:
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            return bool(ctypes.CDLL(name, os.RTLD_NOLOAD))
    return False


def _stamp(path: Path) -> Stamp:
    status = path.stat()
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


def _needed(library: Path) -> dict[str, Path]:
    """The files that came with a library and that it needs directly, by name."""
    needs = dependencies(library)
    found: dict[str, Path] = {}
    for folder in reversed([library.parent, library.resolve().parent, *needs.folders]):
        found |= {name: folder / name for name in needs.names if (folder / name).is_file()}
    return found


def own_ggml(library: Path) -> dict[str, Path]:
    """The parts of ggml that a library is linked to, each after those that it needs itself."""
    found: dict[str, Path] = {}
    seen = set()

    def visit(path: Path) -> None:
        for name, needed in _needed(path).items():
            if name.startswith("libggml") and name not in seen:
                seen.add(name)
                visit(needed)
                found[name] = needed

    visit(library)
    return found


def _copy(library: Path, folder: str, alias: bytes) -> Path:
    """The copy cannot find the other libraries that came with it, so they are loaded for it."""
    for name, needed in _needed(library).items():
        if not name.startswith("libggml") and not _is_open(name):
            _open(needed)
    copy = Path(folder, library.name)
    copy.write_bytes(_GGML_NAME.sub(alias, library.read_bytes()))
    return copy


def _load_apart(files: list[Path]) -> ctypes.CDLL:
    import tempfile

    if sys.platform != "linux":
        raise OSError(
            "this process holds the libraries of another build, even after a close:"
            " open each build in a process of its own"
        )
    alias = b"gg%05d" % next(_numbers)  # as long as the name that it replaces
    with tempfile.TemporaryDirectory() as folder:
        *_, library = [_open(_copy(file, folder, alias)) for file in files]
    _aliases[library] = alias
    return library


def load(path: Path) -> ctypes.CDLL:
    """Load a library as it now is on disk, with its own ggml. Raises `OSError`."""
    linked = {**own_ggml(path), str(path): path}
    beside = [file for file in path.parent.glob("*ggml*") if file.suffix in (".dll", ".dylib")]
    beside += plug_ins_in(path.parent)
    files = {file.name: file for file in sorted(beside) if file.is_file()} | linked
    stamps = {name: _stamp(file) for name, file in files.items()}
    key = tuple(stamps.values())
    if key not in _loaded:
        if any(_taken[n] != stamps[n] if n in _taken else _is_open(n) for n in stamps):
            _loaded[key] = _load_apart(list(linked.values()))
        else:
            _taken.update(stamps)
            with _as_a_program_in(path.parent):
                *_, _loaded[key] = map(_open, linked.values())
    return _loaded[key]


def ggml_function(library: Path, name: str) -> Any:
    """A function of a libllama or of its ggml, or None."""
    places = [load(library)]
    if sys.platform == "win32":  # which does not look into a DLL's dependencies
        for stem in ("ggml", "ggml-base", "libggml", "libggml-base"):
            places += map(_open, library.parent.glob(f"{stem}.dll"))
    return next((getattr(place, name) for place in places if hasattr(place, name)), None)


def load_plug_ins(library: Path) -> None:
    """Upstream's binaries have no backend, not even the CPU's, until this is done."""
    if not any(library.parent.glob("*ggml-cpu*")):
        return
    count = ggml_function(library, "ggml_backend_reg_count")
    load_all = ggml_function(library, "ggml_backend_load_all_from_path")
    if not (count and load_all) or count():
        return
    if alias := _aliases.get(load(library)):
        import tempfile

        with tempfile.TemporaryDirectory() as folder:
            for plug_in in plug_ins_in(library.parent):
                with contextlib.suppress(OSError):  # ggml too passes over one that lacks a driver
                    _copy(plug_in, folder, alias)
            load_all(os.fsencode(folder))
    else:
        with _as_a_program_in(library.parent):
            load_all(os.fsencode(library.parent))
