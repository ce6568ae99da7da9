"""What libraries and programs are called, where they lie, and how they are found."""

import os
import platform
import shlex
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path

if sys.platform == "win32":
    SYSTEM = "windows"
    LIBRARIES = ("bin/llama.dll", "bin/libllama.dll", "Library/bin/llama.dll")
    PROGRAM_FOLDERS = ("bin", "Library/bin", ".")  # conda's runtime DLLs are at the top
    PROGRAM_SUFFIX = ".exe"
    VENV_PYTHON = "Scripts/python.exe"
    CUDA_DRIVER = "nvcuda.dll"
    _LIBRARY_PATH = "PATH"
else:
    SYSTEM = "macos" if sys.platform == "darwin" else "linux"
    _SUFFIX = "dylib" if sys.platform == "darwin" else "so"
    LIBRARIES = (f"lib/libllama.{_SUFFIX}", f"bin/libllama.{_SUFFIX}")
    PROGRAM_FOLDERS = ("bin",)
    PROGRAM_SUFFIX = ""
    VENV_PYTHON = "bin/python"
    CUDA_DRIVER = "libcuda.so.1"
    _LIBRARY_PATH = "DYLD_LIBRARY_PATH" if sys.platform == "darwin" else "LD_LIBRARY_PATH"

HAS_LINKS = sys.platform != "win32"
"""Windows lets few users make symbolic links."""


def processor() -> str:
    """That which this Python runs as, and so can load libraries for, in upstream's words."""
    is_windows = sys.platform == "win32"
    machine = sysconfig.get_platform().removeprefix("win-") if is_windows else platform.machine()
    return {"x86_64": "x64", "amd64": "x64", "aarch64": "arm64"}.get(machine, machine)


def is_executable(path: Path) -> bool:
    """As git sees it. Windows would say yes for every file."""
    return sys.platform != "win32" and os.access(path, os.X_OK)


def as_an_argument(path: Path) -> Path:
    """A path that llama.cpp's programs can open, if its last part is in ASCII.

    On Windows they get their arguments in the system's code page, and ggml_fopen takes them for
    UTF-8. The cache's path holds the user's name, so its folders go by their short names.
    """
    if sys.platform == "win32" and not str(path.parent).isascii():
        from llama_build.system.windows import short_path

        return Path(short_path(str(path.parent)), path.name)
    return path


def search_paths(programs: Sequence[Path], libraries: Sequence[Path]) -> dict[str, str]:
    """The variables that put these folders before the user's own."""
    variables: dict[str, str] = {}
    if sys.platform == "win32":  # cmd would search the current folder before them
        variables["NoDefaultCurrentDirectoryInExePath"] = "1"
        variables["PATH"] = f".;{os.environ.get('PATH', '')}"
    for name, folders in ((_LIBRARY_PATH, libraries), ("PATH", programs)):
        before = variables.get(name, os.environ.get(name))
        if folders:
            variables[name] = os.pathsep.join(filter(None, [*map(str, folders), before]))
    return variables


def write_alias(folder: Path, name: str, program: Path) -> None:
    """Make `name` run `program` wherever `folder` is first on PATH, and its own folder second."""
    if HAS_LINKS:
        (folder / name).symlink_to(program)
    else:  # a copy would miss the plug-ins beside the program
        (folder / f"{name}.cmd").write_text(f"@{program.name} %*\n", encoding="utf-8")


def write_trap(folder: Path, name: str, report: Path) -> None:
    """Make `name` a program that only writes its name into `report`, and fails."""
    if sys.platform == "win32":
        script = f'@echo {name} >> "{report}"\n@exit /b 9009\n'
        (folder / f"{name}.cmd").write_text(script, encoding="utf-8")
    else:
        script = f"#!/bin/sh\necho {name} >> {shlex.quote(str(report))}\nexit 127\n"
        (folder / name).write_bytes(os.fsencode(script))
        (folder / name).chmod(0o755)
