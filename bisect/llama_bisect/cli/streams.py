"""Standard streams that are closed, or whose reader has left, as in `llama-bisect run | head`."""

import contextlib
import io
import os
import sys
from collections.abc import Iterator


def prepare() -> None:
    """Reopen closed streams, or the next file that is opened would take the place of one."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115 (open until we exit)
    if isinstance(sys.stdout, io.TextIOWrapper):  # tokens hold characters that a locale may lack
        sys.stdout.reconfigure(errors="backslashreplace")


def discard(stream: int) -> None:
    """Send all that is still to come, Python's last flush too, nowhere."""
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), stream)


@contextlib.contextmanager
def printing() -> Iterator[None]:
    """Ignore a reader that has seen enough, but let a full disk be a failure."""
    try:
        yield
        sys.stdout.flush()
    except OSError as error:
        discard(sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):
            raise
