"""The standard library, compiled once instead of once a unit (gcc only).

A third of a lean build is spent parsing standard headers and instantiating `std::regex`.
The prelude precompiles the headers and declares those templates `extern`; one object holds them.
"""

import re
from collections.abc import Sequence
from pathlib import Path

from llama_build.cache import Entry, digest
from llama_build.errors import blame_host
from llama_build.host import Host
from llama_build.native.toolchain import Toolchain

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

CONFLICT = re.compile(rb"#\s*define\s+_GLIBCXX")
"""A source that configures the standard library must include it itself."""


def _source(keyword: str) -> str:
    includes = [f"#include <{header}>\n" for header in _HEADERS.split()]
    return "".join([*includes, *(f"{keyword}template class {name};\n" for name in _TEMPLATES)])


def make_prelude(host: Host, toolchain: Toolchain, flags: Sequence[str]) -> Entry | None:
    """An entry with `prelude.h` and `prelude.o`, whose facts list the headers that it read."""
    flags = [flag for flag in flags if not _IRRELEVANT_FLAG.match(flag)]

    def make(folder: Path) -> list[str]:
        (folder / "prelude.h").write_text(_source("extern "))
        (folder / "prelude.cpp").write_text(_source(""))
        runs = host.cores.map(
            lambda arguments: host.runner.run([toolchain.cxx[0], *flags, *arguments], cwd=folder),
            (["-xc++-header", "prelude.h"], ["-MD", "-c", "prelude.cpp"]),
        )
        for done in list(runs):
            blame_host("the compiler", done.status, done.log)
            if done.status:  # another standard library
                return []
        return sorted({Path(word).name for word in (folder / "prelude.d").read_text().split()})

    entry = host.cache.ensure("preludes", digest(toolchain.key, flags, _source("")), make)
    return entry if entry.facts else None
