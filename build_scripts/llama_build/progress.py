"""Tell how far long work has come."""

import logging
import time
from datetime import timedelta
from typing import Self

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 10
_SECONDS_OF_PACE = 600  # a CUDA unit can take minutes, and the pace must span several


def _clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds))).removeprefix("0:").removeprefix("0")


class Progress:
    """Use `with`. It logs a line at the start and every ten seconds.

    Each record has it as `progress`, so that a terminal can draw its `task` until it `is_over`.
    """

    def __init__(self, what: str, total: int = 0, unit: str = "units", done: int = 0) -> None:
        """A `total` of 0 is not known. The unit `bytes` is shown as megabytes.

        `done` is the work of an earlier run, which says nothing of the pace.
        """
        import rich.progress  # children that import llama_build show no progress

        self._unit, self._last_line = unit, time.monotonic()
        self._tracker = rich.progress.Progress(
            disable=True, get_time=time.monotonic, speed_estimate_period=_SECONDS_OF_PACE
        )
        self._tracker.add_task(what, total=total or None, completed=done, progress=self)
        [self.task] = self._tracker.tasks
        self.is_over = False

    def __enter__(self) -> Self:
        self._log()
        return self

    def __exit__(self, *_: object) -> None:
        self.is_over = True

    def update(self, done: int, total: int) -> None:
        self._tracker.update(self.task.id, completed=done, total=total or None)
        self._log_if_due()

    def advance(self, amount: int = 1) -> None:
        self._tracker.advance(self.task.id, amount)
        self._log_if_due()

    def _log_if_due(self) -> None:
        if time.monotonic() - self._last_line >= _SECONDS_BETWEEN_LINES:
            self._log()

    def _log(self) -> None:
        self._last_line = time.monotonic()
        logger.info("%s", str(self), extra={"progress": self})

    def __str__(self) -> str:
        task, parts = self.task, []
        if task.total and self._unit == "bytes":
            parts.append(f"{task.completed / 1e6:,.0f} of {task.total / 1e6:,.0f} MB")
        elif task.total:
            parts.append(f"{task.completed} of {task.total} {self._unit}")
        if (spent := task.elapsed or 0) >= 1:
            parts.append(f"{_clock(spent)} spent")
            if left := task.time_remaining:
                parts.append(f"about {_clock(left)} left")
        return f"{task.description}: {', '.join(parts)}" if parts else task.description
