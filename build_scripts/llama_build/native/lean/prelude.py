"""The standard library, compiled once instead of once a unit (gcc only).

A third of a lean build is spent parsing standard headers and instantiating `std::regex`.
The prelude precompiles the headers and declares those templates `extern`; one object holds them.
"""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from llama_build.cache import Entry, digest
from llama_build.errors import LeftOut, blame_host, first_error
from llama_build.host import Host
from llama_build.native.toolchain import Toolchain
from llama_build.process import Finished

_HEADERS = (
    "algorithm array cmath fstream functional future map memory queue regex set sstream string"
    " unordered_map unordered_set vector"
)
_TEMPLATES = (
    "std::__detail::_Compiler<std::regex_traits<char>>",
    "std::__detail::_Compiler<std::regex_traits<wchar_t>>",
    "std::vector<std::string>",
)
# The tree's own include paths and macros cannot matter to the standard library. -Wpedantic does:
# it changes a predefined macro, and gcc then ignores the precompiled header without a word.
_IRRELEVANT_FLAG = re.compile(r"-I|-W(?!pedantic)|-D(?!_|NDEBUG)")
_UNITS_FOR_A_HEADER = 4  # it costs as much as it saves on three

CONFLICT = re.compile(rb"#\s*define\s+_GLIBCXX")
"""A source that configures the standard library must include it itself."""


def _source(keyword: str) -> str:
    includes = [f"#include <{header}>\n" for header in _HEADERS.split()]
    return "".join([*includes, *(f"{keyword}template class {name};\n" for name in _TEMPLATES)])


def _relevant(flags: Sequence[str]) -> tuple[str, ...]:
    return tuple(flag for flag in flags if not _IRRELEVANT_FLAG.match(flag))


class Prelude:
    """The precompiled header of one build, whose C++ units have `all_flags`."""

    def __init__(
        self, host: Host, toolchain: Toolchain, all_flags: Iterable[Sequence[str]]
    ) -> None:
        self._host, self._toolchain = host, toolchain
        self._units = Counter(_relevant(flags) for flags in all_flags if "-O0" in flags)

    def header(self, flags: Sequence[str]) -> Entry | None:
        """An entry with `prelude.h`, whose facts list the headers that it read, if one pays."""
        flags = _relevant(flags)
        if not self._toolchain.is_gcc or self._units[flags] < _UNITS_FOR_A_HEADER:
            return None

        def make(folder: Path) -> list[str]:
            (folder / "prelude.h").write_text(_source("extern "))
            self._host.in_background(self.templates)
            if self._compile(
                folder, *flags, "-MD", "-MFprelude.d", "-xc++-header", "prelude.h"
            ).status:
                return []  # another standard library
            return sorted({Path(word).name for word in (folder / "prelude.d").read_text().split()})

        key = digest(self._toolchain.key, flags, _source("extern "))
        entry = self._host.cache.ensure("preludes", key, make)
        return entry if entry.facts else None

    def templates(self) -> Path:
        """The object that holds what the headers declare `extern`."""
        [(flags, _)] = self._units.most_common(1)

        def make(folder: Path) -> None:
            (folder / "prelude.cpp").write_text(_source(""))
            done = self._compile(folder, *flags, "-c", "prelude.cpp")
            if done.status:
                raise LeftOut(f"the standard templates do not compile: {first_error(done.log)}")

        key = digest(self._toolchain.key, flags, _source(""))
        return self._host.cache.ensure("preludes", key, make).path / "prelude.o"

    def _compile(self, folder: Path, *arguments: str) -> Finished:
        done = self._host.run_on_a_core([self._toolchain.cxx[0], *arguments], folder)
        blame_host("the compiler", done.status, done.log)
        return done
