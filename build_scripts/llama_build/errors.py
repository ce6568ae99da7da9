"""Whose fault a failure is: the caller's, this machine's, or the revision's."""

import re
import shutil
from pathlib import Path

from llama_build.system import limits, signals


class BuildError(Exception):
    """Base of all errors in `llama_build` and `llama_bisect`."""


class InputError(BuildError):
    """Wrong use: an unknown revision, a file that is not what it should be."""


class HostError(BuildError):
    """Our side failed (disk, network, compiler, memory). Never a verdict, never cached."""


class Untestable(BuildError):
    """The revision does not build, or a patch does not fit it. `log` has the tool's words."""

    def __init__(self, reason: str, log: str = "") -> None:
        super().__init__(reason)
        self.log = log


class LeftOut(BuildError):
    """A shortcut of the lean or wide build does not work here; a higher level may.

    So may a lean build that has `symbol`, if that is given. A path stands for all of its file.
    """

    symbol = ""

    @classmethod
    def lacking(cls, symbol: str, reason: str) -> "LeftOut":
        error = cls(reason)
        error.symbol = symbol
        return error


WITHOUT_TOOLS = "--repo releases and --repo conda-forge need neither git nor a compiler"
DISK_TROUBLE = re.compile(
    r"No space left on device|Disk quota exceeded|File size limit exceeded|File too large"
    r"|Too many open files|Input/output error|not enough space on the disk"
)
# How llama.cpp and its backends say that they lack memory.
OUT_OF_MEMORY = re.compile(
    r".*(bad_alloc|(cannot|failed to|unable to) (allocate|map)|out of memory|OutOf\w+Memory"
    r"|insufficient memory|mmap failed).*",
    re.IGNORECASE,
)
_NEARLY_FULL = 10_000_000  # bytes; room for the temporary files that other jobs delete meanwhile
_MEMORY_TROUBLE = (
    r"cc1\w*: out of memory|virtual memory exhausted|Cannot allocate memory|^MemoryError"
    r"|failed to map segment|Resource temporarily unavailable|cannot execute .(cc1|as|ld)"
)
# How compilers, linkers, shells, CMake and Ninja say that a signal from outside ended their child.
_OUTSIDE = (
    r"(Killed|Terminated|Hangup|Interrupt|Quit|CPU time limit exceeded|User defined signal \d)"
)
_SIGNAL_TROUBLE = (
    rf"{_OUTSIDE} signal terminated|unable to execute command: {_OUTSIDE}|^{_OUTSIDE}$"
    r"|terminated with signal (1|2|3|9|10|12|15|24)\b|\[code=(129|130|131|137|138|140|143|152)\]"
    r"|interrupted by user|Subprocess (killed|terminated)"
)
_HOST_TROUBLE = re.compile(
    "|".join([DISK_TROUBLE.pattern, _MEMORY_TROUBLE, _SIGNAL_TROUBLE]), re.MULTILINE
)

# A library that is missing or too old, in the words of glibc, macOS and Python on Windows.
_LOADER_TROUBLE = re.compile(
    r"(\S+): cannot open shared object file.*|\S+: version `\S+' not found"
    r"|Library not loaded: (\S+)|built for macOS \S+ which is newer.*|Could not find module .*"
)
_OWN_LIBRARY = re.compile(r"(.*/)?lib(llama|ggml|mtmd)")


def blame_loader(log: str) -> None:
    """Raise if a library is missing: `Untestable` for llama.cpp's own, otherwise `HostError`."""
    if trouble := _LOADER_TROUBLE.search(log):
        library = trouble[1] or trouble[2] or ""
        if _OWN_LIBRARY.match(library):
            raise Untestable(f"it lacks its own library {library}")
        raise HostError(f"this machine lacks a library that the build needs: {trouble[0]}")


def blame_signal(what: str, status: int) -> None:
    """Raise `HostError` if a process was ended from outside."""
    if status in signals.KILLED:
        raise HostError(f"{what} was killed, probably for lack of memory; try a lower --jobs")
    if signals.came_from_outside(status):
        raise HostError(f"{what} was ended by {signals.ending(status)} from outside")


def blame_limits(what: str, wanted: float) -> None:
    """Raise `HostError` if a process that failed was allowed less than `wanted` bytes.

    Nothing else tells: one that is refused memory may abort, fault or report any error.
    """
    if limit := limits.tight_limit(wanted):
        raise HostError(f"{what} failed under `{limit}`, which may be the cause: lift that limit")


def blame_disk(what: str, folder: Path) -> None:
    """Raise `HostError` if a disk is as good as full. For tools that ignore a failed write."""
    if shutil.disk_usage(folder).free < _NEARLY_FULL:
        raise HostError(f"{what} failed on this machine: No space left on device")


def blame_log(what: str, log: str) -> None:
    """Raise `HostError` if a tool's output tells of trouble with this machine."""
    if trouble := _HOST_TROUBLE.search(log):
        raise HostError(f"{what} failed on this machine: {trouble[0]}")


def blame_host(what: str, status: int, log: str) -> None:
    """Raise `HostError` if a tool failed because of this machine and not of its input."""
    blame_signal(what, signals.from_shell(status))
    if status:
        blame_log(what, log)


def first_error(log: str) -> str:
    """The line of a tool's output that says best why it failed."""
    if cmake := re.search(r"^CMake Error.*\n(?: +\S.*\n){0,2}", log, re.MULTILINE):
        return " ".join(cmake[0].split())
    lines = [line.strip() for line in log.splitlines() if line.strip()] or ["no output"]
    pattern = re.compile(r"\b(error|fatal) ?:|undefined reference|multiple definition")
    return next(filter(pattern.search, lines), lines[-1])[:300]
