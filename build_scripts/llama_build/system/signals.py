"""Tell a process's own crash from an ending that came from outside.

A status is an exit status or, if negative, a signal or a Windows exception code.
"""

import signal
import sys

OUR_FAULT = 113
"""The exit status of a probe in which our own code failed."""

if sys.platform == "win32":

    def from_popen(status: int) -> int:
        return status - (1 << 32) if status >= 0xC0000000 else status

    _NAMES = {
        from_popen(code): f"STATUS_{name}"
        for code, name in {
            0xC0000005: "ACCESS_VIOLATION",
            0xC0000006: "IN_PAGE_ERROR",
            0xC0000017: "NO_MEMORY",
            0xC000001D: "ILLEGAL_INSTRUCTION",
            0xC000007B: "INVALID_IMAGE_FORMAT",
            0xC0000094: "INTEGER_DIVIDE_BY_ZERO",
            0xC00000B5: "IO_TIMEOUT",
            0xC00000FD: "STACK_OVERFLOW",
            0xC000012D: "COMMITMENT_LIMIT",
            0xC0000135: "DLL_NOT_FOUND",
            0xC0000139: "ENTRYPOINT_NOT_FOUND",
            0xC000013A: "CONTROL_C_EXIT",
            0xC0000374: "HEAP_CORRUPTION",
            0xC0000409: "STACK_BUFFER_OVERRUN",  # which is also how abort() ends
        }.items()
    }
    TIMED_OUT = from_popen(0xC00000B5)
    KILLED = {from_popen(0xC0000017), from_popen(0xC000012D)}
    MAY_LACK_MEMORY = {from_popen(0xC0000005), from_popen(0xC0000409)}
    LACKS_A_LIBRARY = {from_popen(0xC0000135), from_popen(0xC0000139), from_popen(0xC000007B)}

    def from_shell(status: int) -> int:
        return status

    def came_from_outside(status: int) -> bool:
        return status == from_popen(0xC000013A)

else:
    _NAMES = {-number: number.name for number in signal.Signals}
    # What a program brings on itself. A broken pipe or an alarm is of its own pipeline's making.
    _OWN = {
        *(signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL),
        *(signal.SIGTRAP, signal.SIGSYS, signal.SIGPIPE, signal.SIGALRM),
    }
    _STANDARD = range(1, 32)  # above these, 128 + N is more likely a program's own exit status
    TIMED_OUT = -signal.SIGALRM
    KILLED = {-signal.SIGKILL}
    """As by the kernel, when memory runs out."""
    MAY_LACK_MEMORY = {-signal.SIGSEGV, -signal.SIGABRT}
    LACKS_A_LIBRARY: set[int] = set()

    def from_popen(status: int) -> int:
        return status

    def from_shell(status: int) -> int:
        """A shell reports signal N as 128 + N, where we write -N."""
        return 128 - status if status - 128 in _STANDARD else status

    def came_from_outside(status: int) -> bool:
        return status < 0 and -status not in _OWN


def ending(status: int) -> str:
    """Name a process's status."""
    if status in _NAMES:
        return _NAMES[status]
    return f"exception 0x{status & 0xFFFFFFFF:X}" if status < -0xFF else f"exit {status}"
