"""On POSIX, end a process with all that it started, in whatever group or session.

This file is also a program, and imports nothing of ours so that it starts quickly:

    reaper.py guard VARIABLE        When the input ends, end every process that has this variable.
    reaper.py keep FILE COMMAND...  Run a command, and end what it leaves behind. FILE gets its
                                    seconds, and the peak bytes of its largest process.
"""

import contextlib
import os
import signal
import sys
import time

TYPE_CHECKING = False  # to import `typing` would slow every run of a command
if TYPE_CHECKING:
    import psutil

assert sys.platform != "win32"

_SET_CHILD_SUBREAPER = 36  # for Linux's prctl


def command(*arguments: str) -> list[str]:
    """How to run this file as a program."""
    return [sys.executable, "-P", __file__, *arguments]


def _descendants(pid: int) -> "list[psutil.Process]":
    import psutil

    try:
        return list(psutil.Process(pid).children(recursive=True))
    except psutil.Error:
        return []


def _send(pid: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)


def _end_descendants(pid: int) -> None:
    """Freeze them all first, or one could start a child as it dies, which we would lose."""
    frozen: set[int] = set()
    while new := {process.pid for process in _descendants(pid)} - frozen:
        for member in new:
            _send(member, signal.SIGSTOP)
        frozen |= new
    for member in frozen:
        _send(member, signal.SIGKILL)


def end_group(leader: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


def end_tree(leader: int) -> None:
    """End a process that is still running, its descendants and its group."""
    _send(leader, signal.SIGSTOP)
    _end_descendants(leader)
    end_group(leader)


def stopped_members(leader: int) -> set[tuple[int, float]]:
    """The processes of a tree that a signal has stopped, each with the CPU time that it has had."""
    import psutil

    found = set()
    for pid in (leader, *(process.pid for process in _descendants(leader))):
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
            if process.status() == psutil.STATUS_STOPPED:
                found.add((pid, sum(process.cpu_times())))
    return found


def _guard(mark: str) -> None:
    """Our parent's end of the pipe closes even if it is killed and can clean up nothing."""
    sys.stdin.read()
    import psutil

    for process in psutil.process_iter(["environ"]):
        if mark in (process.info["environ"] or ()):
            end_tree(process.pid)


def _keep(costs: str, arguments: list[str]) -> int:
    """Return the command's status as a shell would."""
    if sys.platform == "linux":  # orphans become our children, and so cannot slip away
        import ctypes

        ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    ignored_by_python = (signal.SIGPIPE, signal.SIGXFSZ)
    start = time.perf_counter()
    child = os.posix_spawn(arguments[0], arguments, os.environ, setsigdef=ignored_by_python)
    ended, status, usage = os.wait3(0)
    while ended != child:
        ended, status, usage = os.wait3(0)
    seconds = time.perf_counter() - start
    with open(costs, "w") as file:
        print(seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024), file=file)
    with contextlib.suppress(ChildProcessError):  # which says that no child is left
        while True:
            os.waitpid(-1, os.WNOHANG)
            _end_descendants(os.getpid())
    code = os.waitstatus_to_exitcode(status)
    return 128 - code if code < 0 else code


if __name__ == "__main__":
    if sys.argv[1] == "guard":
        _guard(sys.argv[2])
    else:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # a traceback would pass for the command's
        sys.exit(_keep(sys.argv[2], sys.argv[3:]))
