"""How CMake is told to build here."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

CMAKE_FINDS_COMPILERS = sys.platform == "win32"
"""Visual Studio's compilers are on no PATH, and only its own generator finds them."""

LONGEST_WORKSPACE = 64 if sys.platform == "win32" else None
"""MSBuild and cl fail on a path of 260 characters, even where Windows is set to allow one.

Vulkan's shader generator is an ExternalProject (upstream's ggml/src/ggml-vulkan/CMakeLists.txt),
and CMake's trial builds for it nest about 190 characters below the workspace.
"""

if sys.platform == "win32":
    HOW_TO_GET_A_COMPILER = "install Visual Studio's Build Tools for C++"
    RELOCATABLE: dict[str, str] = {}  # DLLs are found beside the program
else:
    if sys.platform == "darwin":
        HOW_TO_GET_A_COMPILER, _ORIGIN = "run xcode-select --install", "@loader_path"
    else:
        HOW_TO_GET_A_COMPILER = "install gcc or clang (Debian and Ubuntu: apt install g++)"
        _ORIGIN = "$ORIGIN"
    RELOCATABLE = {
        "CMAKE_BUILD_WITH_INSTALL_RPATH": "ON",
        "CMAKE_INSTALL_RPATH": f"{_ORIGIN};{_ORIGIN}/../lib",
        "CMAKE_INSTALL_RPATH_USE_LINK_PATH": "ON",
    }


@dataclass(frozen=True)
class Compilers:
    cc: str
    cxx: str
    variables: Mapping[str, str] = field(default_factory=dict)
    """For CMake's environment. Each includes the user's own value."""


def compilers_for(backend: str) -> Compilers | None:
    """Those with which upstream builds a backend here, if the system's own cannot."""
    if backend == "sycl":  # upstream's docs/backend/SYCL.md, and windows-sycl in release.yml
        return Compilers("cl", "icx") if sys.platform == "win32" else Compilers("icx", "icpx")
    return _rocms_clang() if backend == "hip" and sys.platform == "win32" else None


def _rocms_clang() -> Compilers:
    """On Windows, upstream's ggml/src/ggml-hip/CMakeLists.txt gives HIP to the C++ compiler.

    The flag, the prefix and `lib/llvm/bin` are those of windows-rocm in upstream's
    .github/workflows/release.yml. Its docs/build.md has the older SDK's `bin`.
    """
    flags = f"-Wno-error=incompatible-pointer-types {os.environ.get('CFLAGS', '')}"
    variables = {"CFLAGS": flags.strip()}
    if root := os.environ.get("HIP_PATH"):
        prefixes = os.environ.get("CMAKE_PREFIX_PATH"), root
        variables["CMAKE_PREFIX_PATH"] = os.pathsep.join(filter(None, prefixes))
        for folder in (Path(root, "lib/llvm/bin"), Path(root, "bin")):
            if (folder / "clang++.exe").is_file():
                return Compilers(str(folder / "clang.exe"), str(folder / "clang++.exe"), variables)
    return Compilers("clang", "clang++", variables)


def short_places(cache: Path) -> list[Path]:
    """Where a workspace may go if the cache's path is too long, the best first."""
    drives = cache.anchor, Path.home().anchor  # by default, any user may make a folder there
    return [Path(place) for place in dict.fromkeys((tempfile.gettempdir(), *drives))]


def visual_studio() -> str:
    """The version of the newest one that has a C++ compiler. Empty if there is none."""
    folder = os.environ.get("PROGRAMFILES(X86)")
    finder = Path(folder or "", "Microsoft Visual Studio/Installer/vswhere.exe")
    if not folder or not finder.is_file():
        return ""
    wanted = ["-products", "*", "-requires", "Microsoft.VisualStudio.Component.VC.Tools.*"]
    command = [str(finder), "-latest", *wanted, "-property", "installationVersion"]
    return subprocess.run(command, capture_output=True, text=True).stdout.strip()


def windows_kits() -> list[str]:
    """The versions of Windows' SDK, which holds the system's headers."""
    folder = Path(os.environ.get("PROGRAMFILES(X86)", ""), "Windows Kits/10/Include")
    return sorted(path.name for path in folder.glob("*"))
