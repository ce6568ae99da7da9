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
from llama_build.errors import WITHOUT_TOOLS, HostError, InputError, blame_signal, first_error
from llama_build.host import Host
from llama_build.native import system_headers
from llama_build.native.variables import build_variables
from llama_build.system import compiling
from llama_build.system.files import PROGRAM_SUFFIX

_HOW = f"{compiling.HOW_TO_GET_A_COMPILER}. {WITHOUT_TOOLS}"
_FOUND_ON_PATH = ("as", "ld", "glslc")  # by the compiler or by CMake


def _compiler(defined: str | None, variable: str, default: str, how: str) -> list[str]:
    """A compiler's path, and the arguments that it was given. CMake separates those with `;`."""
    setting = defined or os.environ.get(variable) or default
    if shutil.which(setting):
        words = [setting]
    else:
        words = setting.split(";") if ";" in setting else shlex.split(setting)
    words = [word for word in words if Path(word).name not in ("ccache", "sccache")]
    if words and (path := shutil.which(words[0])):
        return [os.path.abspath(path), *words[1:]]
    raise HostError(f"no compiler named {setting}: {how}")


def _other_tools() -> list[tuple[str, int, int]]:
    paths = filter(None, map(shutil.which, _FOUND_ON_PATH))
    return [(os.path.realpath(p), os.stat(p).st_size, os.stat(p).st_mtime_ns) for p in paths]


class Toolchain:
    """`cc` and `cxx` are empty where Visual Studio's generator chooses them."""

    def __init__(self, host: Host, defines: Mapping[str, str], backend: str = "cpu") -> None:
        self._host = host
        self.cc: list[str] = []
        self.cxx: list[str] = []
        settings = build_variables(), _other_tools()
        folders = system_headers.searched_by_cmake(defines, backend)
        special = compiling.compilers_for(backend)
        usual = special or compiling.Compilers("cc", "c++")
        self.variables = usual.variables
        """For CMake's environment."""
        is_chosen = special or "CMAKE_CXX_COMPILER" in defines or "CXX" in os.environ
        if (
            compiling.CMAKE_FINDS_COMPILERS
            and not is_chosen
            and (found := compiling.visual_studio())
        ):
            self.version, self.is_gcc = f"Visual Studio {found}", False
            kits = compiling.windows_kits()
            headers = system_headers.fingerprint(folders, host.cache.root)
            self.key = digest(self.version, settings, platform.processor(), headers, kits)
            return
        how = f"it needs {BACKENDS[backend].to_build}" if special else _HOW
        self.cc = _compiler(defines.get("CMAKE_C_COMPILER"), "CC", usual.cc, how)
        self.cxx = _compiler(defines.get("CMAKE_CXX_COMPILER"), "CXX", usual.cxx, how)
        versions = [self._ask(*tool, "--version") for tool in (self.cc, self.cxx)]
        self.version = versions[1].partition("\n")[0].strip()
        self.is_gcc = "Free Software Foundation" in versions[1]
        for tool, language, name in ((self.cc, "c", "C"), (self.cxx, "c++", "CXX")):
            flags = os.environ.get(f"{name}FLAGS", ""), defines.get(f"CMAKE_{name}_FLAGS", "")
            folders += self._include_path([*tool, f"-x{language}"], " ".join(flags))
        headers = system_headers.fingerprint(folders, host.cache.root)
        self.key = digest(self.cc, self.cxx, versions, settings, self._processor(), headers)

    def _ask(self, *command: str, cwd: Path | None = None) -> str:
        done = self._host.runner.run(command, cwd=cwd, env={"LC_ALL": "C"})
        blame_signal("the compiler", done.status)
        return done.log

    def _include_path(self, compiler: list[str], flags: str) -> list[str]:
        try:
            words = shlex.split(flags)
        except ValueError as error:
            raise InputError(f"cannot understand the compiler flags {flags}: {error}") from error
        with self._host.cache.temporary() as folder:  # the user's flags may write files
            log = self._ask(*compiler, *words, "-E", "-v", os.devnull, cwd=folder)
        return system_headers.searched_by_compiler(log)

    def _processor(self) -> list[str]:
        """What `native` means here. llama.cpp builds for it, and machines can share a cache."""
        machine = platform.machine()
        flag = "-march=native" if machine in ("x86_64", "AMD64") else "-mcpu=native"
        macros = self._ask(*self.cxx, flag, "-dM", "-E", "-xc++", os.devnull)
        # Compilers that take cl's options, as icx does on Windows, list no macros.
        model = [] if "#define" in macros else [platform.processor()]
        return [machine, *model, *sorted(macros.splitlines())]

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
