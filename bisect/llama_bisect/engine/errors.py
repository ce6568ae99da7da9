"""The ways in which a search ends early."""

from collections.abc import Sequence

from llama_bisect.quoting import short
from llama_bisect.results import Column, Status


class Interrupted(KeyboardInterrupt):
    """Ctrl-C during a search. `ranges` holds the pairs of revisions that a change lies between."""

    def __init__(self, ranges: Sequence[tuple[str, str]]) -> None:
        super().__init__("; ".join(f"{short(old)}..{short(new)}" for old, new in ranges))
        self.ranges = list(ranges)


class NoAnswer(Exception):
    """No commit can be named. The pipeline makes a result of this."""

    def __init__(
        self,
        status: Status,
        message: str,
        *,
        index: int | None = None,
        notes: Sequence[str] = (),
        columns: Sequence[Column] = (),
    ) -> None:
        """`index` is the case to show, and `columns` what to show of it if not the endpoints."""
        super().__init__(message)
        self.status, self.message, self.index = status, message, index
        self.notes, self.columns = notes, columns


class NeedsFullBuilds(Exception):
    """Lean builds showed something that full builds may not: the search starts again on those."""
