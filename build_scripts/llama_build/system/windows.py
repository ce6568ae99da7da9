"""The few calls of the Windows API that Python does not offer."""

import ctypes
import sys
import time
from ctypes import wintypes

assert sys.platform == "win32"

CREATE_SUSPENDED = 0x4
_KILL_ON_JOB_CLOSE = 0x2000
_ACCOUNTING, _EXTENDED_LIMITS = 1, 9  # classes of information about a job
_SET_QUOTA_AND_TERMINATE = 0x0101
_NO_ERROR_BOXES = 0x8003
_SECONDS_TO_END = 5
_LONGEST_PATH = 1 << 15

_kernel = ctypes.WinDLL("kernel32", use_last_error=True)
_kernel.CreateJobObjectW.restype = _kernel.OpenProcess.restype = wintypes.HANDLE


class _Limits(ctypes.Structure):
    """JOBOBJECT_EXTENDED_LIMIT_INFORMATION, on 64 bits."""

    _fields_ = (
        ("times", ctypes.c_int64 * 2),
        ("flags", wintypes.DWORD),
        ("rest", ctypes.c_uint64 * 13),
        ("process_peak", ctypes.c_uint64),
        ("job_peak", ctypes.c_uint64),
    )


class _Accounting(ctypes.Structure):
    """JOBOBJECT_BASIC_ACCOUNTING_INFORMATION."""

    _fields_ = (
        ("times", ctypes.c_int64 * 4),
        ("totals", wintypes.DWORD * 2),
        ("active", wintypes.DWORD),
        ("terminated", wintypes.DWORD),
    )


def _checked(result: int | None) -> int:
    if not result:
        raise ctypes.WinError(ctypes.get_last_error())
    return result


def suppress_dialogs() -> None:
    """Children inherit this. A crash or a missing DLL would otherwise wait for a click."""
    _kernel.SetErrorMode(_kernel.GetErrorMode() | _NO_ERROR_BOXES)


def short_path(path: str) -> str:
    """With names such as `JOS~1`, or as it is where the drive keeps none."""
    found = ctypes.create_unicode_buffer(_LONGEST_PATH)
    return found.value if _kernel.GetShortPathNameW(path, found, _LONGEST_PATH) else path


class JobObject:
    """A process, and all that it starts from now on."""

    def __init__(self, pid: int) -> None:
        job = self._job = wintypes.HANDLE(_checked(_kernel.CreateJobObjectW(None, None)))
        limits = _Limits(flags=_KILL_ON_JOB_CLOSE)
        size = ctypes.sizeof(limits)
        _checked(_kernel.SetInformationJobObject(job, _EXTENDED_LIMITS, ctypes.byref(limits), size))
        process = wintypes.HANDLE(_checked(_kernel.OpenProcess(_SET_QUOTA_AND_TERMINATE, 0, pid)))
        try:
            _checked(_kernel.AssignProcessToJobObject(job, process))
        finally:
            _kernel.CloseHandle(process)

    def peak_bytes(self) -> int:
        """The most memory that any one member has had committed."""
        found = _Limits()
        size = ctypes.sizeof(found)
        _kernel.QueryInformationJobObject(
            self._job, _EXTENDED_LIMITS, ctypes.byref(found), size, None
        )
        return int(found.process_peak)

    def end(self) -> None:
        """Wait for them too: until they are gone, their files and ports are taken."""
        _kernel.TerminateJobObject(self._job, 1)
        deadline = time.monotonic() + _SECONDS_TO_END
        while self._members() and time.monotonic() < deadline:
            time.sleep(0.001)
        _kernel.CloseHandle(self._job)

    def _members(self) -> int:
        found = _Accounting()
        size = ctypes.sizeof(found)
        _kernel.QueryInformationJobObject(self._job, _ACCOUNTING, ctypes.byref(found), size, None)
        return int(found.active)
