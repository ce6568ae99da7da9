"""Tell a process's own crash from a signal that came from outside."""

import signal

# What a program brings on itself. A broken pipe or an alarm is of its own pipeline's making.
_OWN = {
    *(signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL),
    *(signal.SIGTRAP, signal.SIGSYS, signal.SIGPIPE, signal.SIGALRM),
}
_STANDARD = range(1, 32)  # above these, 128 + N is more likely a program's own exit status


def from_shell(status: int) -> int:
    """A shell reports signal N as 128 + N, where we write -N."""
    return 128 - status if status - 128 in _STANDARD else status


def ending(status: int) -> str:
    """Name a process's status, which is negative for a signal."""
    if -status in set(signal.Signals):
        return signal.Signals(-status).name
    return f"exit {status}"


def came_from_outside(status: int) -> bool:
    return status < 0 and -status not in _OWN


def was_killed(status: int) -> bool:
    """As the kernel does when memory runs out."""
    return status == -signal.SIGKILL
