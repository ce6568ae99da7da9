"""Whose fault a failure is: the caller's, this machine's, or the revision's."""

import re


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
    """A shortcut of the lean or wide build does not work here; a higher level may."""


_HOST_TROUBLE = re.compile(
    r"No space left on device|Disk quota exceeded|File size limit exceeded|File too large"
    r"|Killed signal terminated|unable to execute command: Killed|terminated with signal 9"
    r"|^Killed$|\[code=137\]|cc1\w*: out of memory|virtual memory exhausted"
    r"|Cannot allocate memory|^MemoryError|Too many open files|Input/output error"
    r"|Resource temporarily unavailable|cannot execute .(cc1|as|ld)",
    re.MULTILINE,
)


def blame_host(what: str, status: int, log: str) -> None:
    """Raise `HostError` if a tool failed because of this machine and not of its input."""
    if status in (-9, 137):
        raise HostError(f"{what} was killed, probably for lack of memory; try a lower --jobs")
    if status and (trouble := _HOST_TROUBLE.search(log)):
        raise HostError(f"{what} failed on this machine: {trouble[0]}")


def first_error(log: str) -> str:
    """The line of a tool's output that says best why it failed."""
    if cmake := re.search(r"^CMake Error.*\n(?: +\S.*\n){0,2}", log, re.MULTILINE):
        return " ".join(cmake[0].split())
    lines = [line.strip() for line in log.splitlines() if line.strip()] or ["no output"]
    pattern = re.compile(r"\b(error|fatal) ?:|undefined reference|multiple definition")
    return next(filter(pattern.search, lines), lines[-1])[:300]
