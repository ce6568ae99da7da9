"""Tell a run that hangs from a slow one, without waiting for the whole time-out."""

import contextlib
import math
import time
from collections.abc import Sequence

import psutil

# Against the first run that worked, a busy one may take so many times as long, and an idle one so.
_TIMES_IF_BUSY, _LEAST_IF_BUSY = 20, 120
_TIMES_IF_IDLE, _LEAST_IF_IDLE = 5, 5
_IDLE = 0.02  # of one core; a waiting server's threads still poll


def _seconds_of_work(pids: Sequence[int]) -> float:
    seconds = 0.0
    for pid in pids:
        with contextlib.suppress(psutil.Error):
            root = psutil.Process(pid)
            for process in (root, *root.children(recursive=True)):
                with contextlib.suppress(psutil.Error):
                    seconds += sum(process.cpu_times()[:4])  # with those of ended children
    return seconds


def longest_run(usual: float | None) -> float:
    return math.inf if usual is None else max(_LEAST_IF_BUSY, _TIMES_IF_BUSY * usual)


class HangWatch:
    """`usual` is the seconds of a run that worked. `others` are processes that serve this one."""

    def __init__(self, usual: float | None, others: Sequence[int]) -> None:
        self._usual, self._others = usual, others
        self._start = self._last_look = time.monotonic()
        self._worked = _seconds_of_work(others)

    def __call__(self, pid: int) -> bool:
        if self._usual is None:
            return False
        now = time.monotonic()
        if now - self._start > longest_run(self._usual):
            return True
        if (waited := now - self._last_look) < max(_LEAST_IF_IDLE, _TIMES_IF_IDLE * self._usual):
            return False
        before, self._worked = self._worked, _seconds_of_work([pid, *self._others])
        self._last_look = now
        return abs(self._worked - before) < _IDLE * waited
