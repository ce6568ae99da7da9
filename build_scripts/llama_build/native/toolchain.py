"""The compilers: which they are, and whether they work."""

import os
import platform
import shlex
import shutil
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

from llama_build.cache import digest
from llama_build.errors import HostError, first_error
from llama_build.host import Host

_HOW = "install gcc or clang (Debian and Ubuntu: apt install g++; macOS: xcode-select --install)"
# What CMake or the compilers read from the environment.
_VARIABLES = (
    *("CC", "CXX", "CFLAGS", "CXXFLAGS", "CUDAFLAGS", "CUDAHOSTCXX", "LDFLAGS"),
    *("CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH", "LIBRARY_PATH", "CMAKE_PREFIX_PATH"),
)


def _compiler(setting: str) -> str:
    words = [word for word in shlex.split(setting) if Path(word).name not in ("ccache", "sccache")]
    if words and (path := shutil.which(words[0])):
        return os.path.abspath(path)
    raise HostError(f"no compiler named {setting}: {_HOW}")


class Toolchain:
    def __init__(self, host: Host, defines: Mapping[str, str]) -> None:
        self._host = host
        self.cc = _compiler(defines.get("CMAKE_C_COMPILER") or os.environ.get("CC") or "cc")
        self.cxx = _compiler(defines.get("CMAKE_CXX_COMPILER") or os.environ.get("CXX") or "c++")
        versions = [host.runner.run([tool, "--version"]).log for tool in (self.cc, self.cxx)]
        self.version = versions[1].partition("\n")[0]
        self.is_gcc = "Free Software Foundation" in versions[1]
        self.key = digest(
            self.cc, self.cxx, versions, platform.machine(), [os.environ.get(v) for v in _VARIABLES]
        )

    @property
    def can_lean(self) -> bool:
        """The lean link needs ELF, glibc's symbol versions and `nm`."""
        glibc = "CS_GNU_LIBC_VERSION" in os.confstr_names and os.confstr("CS_GNU_LIBC_VERSION")
        return bool(glibc and shutil.which("nm"))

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
            for command in ([self.cxx, "check.cpp", *flags], [self.cc, "check.c"]):
                done = self._host.runner.run(command, cwd=folder)
                if done.status:
                    raise HostError(f"{command[0]} does not work ({first_error(done.log)}): {_HOW}")
