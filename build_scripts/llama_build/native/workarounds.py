"""What old trees need from new tools. Each is used only after its error has been seen."""

import re
from collections.abc import Collection
from dataclasses import dataclass


@dataclass(frozen=True)
class Workaround:
    name: str
    error: str
    """A pattern for the log of the failed build."""
    variable: str
    """A CMake variable, or one of the environment's `*FLAGS`, which is added to."""
    value: str


WORKAROUNDS = (
    Workaround(
        "gcc 13 and later no longer include <cstdint> by the way",
        r"'u?int\d+_t' (does not name a type|was not declared|has not been declared)"
        r"|unknown type name 'u?int\d+_t'",
        "CXXFLAGS",
        "-include cstdint",
    ),
    Workaround(
        "newer standard libraries no longer include <chrono> by the way",
        r"'std(::chrono)?' has not been declared|no member named '\w+_clock' in namespace",
        "CXXFLAGS",
        "-include chrono",
    ),
    Workaround(
        "CMake 4 refuses projects that ask for less than 3.5",
        r"Compatibility with CMake < 3\.5 has been removed",
        "CMAKE_POLICY_VERSION_MINIMUM",
        "3.5",
    ),
    Workaround(
        "autumn 2023's programs get an empty build number from git outside a repository",
        r"error: .*\n.*BUILD_NUMBER",
        "GIT_EXECUTABLE",
        "OFF",
    ),
    Workaround(
        "programs want libcurl only to download models",
        r"Could NOT find CURL",
        "LLAMA_CURL",
        "OFF",
    ),
    Workaround(
        "without a driver there is no libcuda.so.1 to link programs against",
        r"libcuda\.so\.1, needed by",
        "LDFLAGS",
        "-Wl,--allow-shlib-undefined",
    ),
)


def cure(log: str, tried: Collection[Workaround]) -> Workaround | None:
    return next((w for w in WORKAROUNDS if w not in tried and re.search(w.error, log)), None)
