"""Tell how far long work has come."""

import logging
import time
from datetime import timedelta
from typing import Self

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 10
_SECONDS_FOR_A_GUESS = 2  # before that, the pace is mostly that of starting


def _clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds))).removeprefix("0:").removeprefix("0")


class Progress:
    """Use `with`. It logs itself at the start and now and then, as a record's `progress` too.

    A terminal can keep hold of that, and show it anew until it `is_over`.
    """

    def __init__(self, what: str, total: int = 0, unit: str = "units") -> None:
        """A `total` of 0 is not known. The unit `bytes` is shown as megabytes."""
        self._what, self._unit = what, unit
        self._done, self._total = 0, total
        self._done_earlier = 0
        self._start = self._last_line = time.monotonic()
        self.is_over = False

    def __enter__(self) -> Self:
        self._log()
        return self

    def __exit__(self, *_: object) -> None:
        self.is_over = True

    def resume(self, done: int, total: int) -> None:
        """Start from work that an earlier run did, which says nothing of the pace."""
        self._done = self._done_earlier = done
        self._total = total

    def update(self, done: int, total: int) -> None:
        self._done, self._total = done, total
        if time.monotonic() - self._last_line >= _SECONDS_BETWEEN_LINES:
            self._log()

    def advance(self, amount: int = 1) -> None:
        self.update(self._done + amount, self._total)

    def _log(self) -> None:
        self._last_line = time.monotonic()
        logger.info("%s", str(self), extra={"progress": self})

    def __str__(self) -> str:
        spent, parts = time.monotonic() - self._start, []
        if self._total and self._unit == "bytes":
            parts.append(f"{self._done / 1e6:,.0f} of {self._total / 1e6:,.0f} MB")
        elif self._total:
            parts.append(f"{self._done} of {self._total} {self._unit}")
        if spent >= 1:
            parts.append(f"{_clock(spent)} spent")
        done_now, to_do = self._done - self._done_earlier, self._total - self._done
        if spent >= _SECONDS_FOR_A_GUESS and done_now > 1 and to_do > 0:
            parts.append(f"about {_clock(spent * to_do / done_now)} left")
        return f"{self._what}: {', '.join(parts)}" if parts else self._what
