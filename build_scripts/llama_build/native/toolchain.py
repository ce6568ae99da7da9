"""The compilers: which they are, and whether they work."""

import os
import platform
import shlex
import shutil
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

from llama_build.cache import digest
from llama_build.errors import HostError, blame_signal, first_error
from llama_build.host import Host

_HOW = "install gcc or clang (Debian and Ubuntu: apt install g++; macOS: xcode-select --install)"
# What CMake or the compilers read from the environment.
VARIABLES = (
    *("CC", "CXX", "CFLAGS", "CXXFLAGS", "CUDAFLAGS", "CUDAHOSTCXX", "LDFLAGS"),
    *("CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH", "LIBRARY_PATH", "CMAKE_PREFIX_PATH"),
    "CMAKE_TOOLCHAIN_FILE",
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
    raise HostError(f"no compiler named {setting}: {_HOW}")


class Toolchain:
    def __init__(self, host: Host, defines: Mapping[str, str]) -> None:
        self._host = host
        self.cc = _compiler(defines.get("CMAKE_C_COMPILER"), "CC", "cc")
        self.cxx = _compiler(defines.get("CMAKE_CXX_COMPILER"), "CXX", "c++")
        versions = [self._ask(*tool, "--version") for tool in (self.cc, self.cxx)]
        self.version = versions[1].partition("\n")[0]
        self.is_gcc = "Free Software Foundation" in versions[1]
        settings = [os.environ.get(name) for name in VARIABLES]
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

        return Path(ninja.BIN_DIR, "ninja")

    def check(self) -> None:
        """Raise `HostError` unless a trivial program builds. Do so before blaming a revision."""
        flags = shlex.split(" ".join(os.environ.get(name, "") for name in ("CXXFLAGS", "LDFLAGS")))
        with self._host.cache.temporary() as folder:
            (folder / "check.cpp").write_text("#include <string>\nint main() { std::string s; }\n")
            (folder / "check.c").write_text("#include <stdio.h>\nint main(void) { return 0; }\n")
            for command in ([*self.cxx, "check.cpp", *flags], [*self.cc, "check.c"]):
                done = self._host.runner.run(command, cwd=folder)
                if done.status:
                    raise HostError(f"{command[0]} does not work ({first_error(done.log)}): {_HOW}")
