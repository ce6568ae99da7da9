"""The compilers: which they are, and whether they work."""

import os
import platform
import shlex
import shutil
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

from llama_build.backends import BACKENDS
from llama_build.cache import digest
from llama_build.errors import WITHOUT_TOOLS, HostError, blame_signal, first_error
from llama_build.host import Host
from llama_build.system import compiling
from llama_build.system.files import PROGRAM_SUFFIX

_HOW = f"{compiling.HOW_TO_GET_A_COMPILER}. {WITHOUT_TOOLS}"
# What CMake or the compilers read from the environment.
VARIABLES = (
    *("CC", "CXX", "CFLAGS", "CXXFLAGS", "CUDAFLAGS", "CUDAHOSTCXX", "LDFLAGS"),
    *("CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH", "LIBRARY_PATH", "CMAKE_PREFIX_PATH"),
    *("CMAKE_TOOLCHAIN_FILE", "VULKAN_SDK", "ROCM_PATH", "HIP_PATH", "HIPCXX", "ONEAPI_ROOT"),
)


def _compiler(defined: str | None, variable: str, default: str) -> list[str]:
    """A compiler's path, and the arguments that it was given. CMake separates those with `;`."""
    setting = defined or os.environ.get(variable) or default
    if shutil.which(setting):
        words = [setting]
    else:
        words = setting.split(";") if ";" in setting else shlex.split(setting)
    words = [word for word in words if Path(word).name not in ("ccache", "sccache")]
    if words and (path := shutil.which(words[0])):
        return [os.path.abspath(path), *words[1:]]
    how = f"it needs {BACKENDS['sycl'].to_build}" if setting in ("icx", "icpx") else _HOW
    raise HostError(f"no compiler named {setting}: {how}")


class Toolchain:
    """`cc` and `cxx` are empty where Visual Studio's generator chooses them."""

    def __init__(self, host: Host, defines: Mapping[str, str], backend: str = "cpu") -> None:
        self._host = host
        self.cc: list[str] = []
        self.cxx: list[str] = []
        settings = [os.environ.get(name) for name in VARIABLES]
        is_chosen = backend == "sycl" or "CMAKE_CXX_COMPILER" in defines or "CXX" in os.environ
        if (
            compiling.CMAKE_FINDS_COMPILERS
            and not is_chosen
            and (found := compiling.visual_studio())
        ):
            self.version, self.is_gcc = f"Visual Studio {found}", False
            self.key = digest(self.version, settings, platform.processor())
            return
        cc, cxx = ("icx", "icpx") if backend == "sycl" else ("cc", "c++")
        self.cc = _compiler(defines.get("CMAKE_C_COMPILER"), "CC", cc)
        self.cxx = _compiler(defines.get("CMAKE_CXX_COMPILER"), "CXX", cxx)
        versions = [self._ask(*tool, "--version") for tool in (self.cc, self.cxx)]
        self.version = versions[1].partition("\n")[0].strip()
        self.is_gcc = "Free Software Foundation" in versions[1]
        self.key = digest(self.cc, self.cxx, versions, settings, self._processor())

    def _ask(self, *command: str) -> str:
        done = self._host.runner.run(command, env={"LC_ALL": "C"})
        blame_signal("the compiler", done.status)
        return done.log

    def _processor(self) -> list[str]:
        """What `native` means here. llama.cpp builds for it, and machines can share a cache."""
        machine = platform.machine()
        flag = "-march=native" if machine in ("x86_64", "AMD64") else "-mcpu=native"
        macros = self._ask(*self.cxx, flag, "-dM", "-E", "-xc++", os.devnull)
        return [machine, *sorted(macros.splitlines())]

    @property
    def can_lean(self) -> bool:
        """The lean link needs ELF, glibc's symbol versions and `nm`."""
        return platform.libc_ver()[0] == "glibc" and bool(shutil.which("nm"))

    @cached_property
    def cmake(self) -> Path:
        import cmake

        return Path(cmake.CMAKE_BIN_DIR, "cmake")

    @cached_property
    def ninja(self) -> Path:
        import ninja

        return Path(ninja.BIN_DIR, "ninja" + PROGRAM_SUFFIX)

    def check(self) -> None:
        """Raise `HostError` unless a trivial program builds. Do so before blaming a revision."""
        if not self.cxx:  # CMake's own trial has to do
            return
        flags = shlex.split(" ".join(os.environ.get(name, "") for name in ("CXXFLAGS", "LDFLAGS")))
        with self._host.cache.temporary() as folder:
            (folder / "check.cpp").write_text("#include <string>\nint main() { std::string s; }\n")
            (folder / "check.c").write_text("#include <stdio.h>\nint main(void) { return 0; }\n")
            for command in ([*self.cxx, "check.cpp", *flags], [*self.cc, "check.c"]):
                done = self._host.runner.run(command, cwd=folder)
                if done.status:
                    raise HostError(f"{command[0]} does not work ({first_error(done.log)}): {_HOW}")
