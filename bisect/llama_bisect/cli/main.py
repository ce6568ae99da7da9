"""The entry point, which turns every way of ending into the promised exit status."""

import os
import signal
import sys
import threading
import time
import traceback
from queue import SimpleQueue

import click

from llama_bisect.cli import streams
from llama_bisect.cli.commands import cli
from llama_bisect.quoting import printable

_CANNOT, _WRONG_USE, _OUR_FAILURE, _INTERRUPTED = 1, 2, 3, 130
# `git bisect run` takes 1 to 127 for a verdict, and stops from 128 on.
_UNDER_GIT = {_CANNOT: 128, _WRONG_USE: 129, _OUR_FAILURE: 128}
_SECONDS_TO_TIDY = 3


def _tell(line: str) -> None:
    try:
        click.echo(printable(line), err=True)
    except OSError:
        streams.discard(sys.stderr.fileno())


def _report(error: BaseException) -> int:
    if isinstance(error, click.ClickException):
        error.show()
        return _WRONG_USE
    if isinstance(error, click.Abort | KeyboardInterrupt):
        ranges = str(error.__cause__ or error)
        progress = f" The range so far: {ranges}." if ranges else ""
        _tell(f"Interrupted.{progress} Run it again to resume.")
        return _INTERRUPTED

    from llama_build import BuildError, InputError, Untestable

    if not isinstance(error, BuildError | OSError | MemoryError):
        traceback.print_exception(error)
        return _OUR_FAILURE
    if isinstance(error, Untestable):
        for line in error.log.splitlines()[-20:]:
            _tell(line)
    _tell(f"Error: {str(error) or 'out of memory'}")
    if isinstance(error, InputError):
        return _WRONG_USE
    return _CANNOT if isinstance(error, Untestable) else _OUR_FAILURE


def _make_interrupts_final() -> None:
    """Exit soon after Ctrl-C, since tidying can hang and a finalizer can swallow the interrupt.

    To leave at once is safe: the guardian ends the children, and the cache has no half entries.
    """
    interrupts: SimpleQueue[None] = SimpleQueue()  # the one queue that a signal handler may use

    def leave_in_time() -> None:
        interrupts.get()
        time.sleep(_SECONDS_TO_TIDY)
        os._exit(_INTERRUPTED)

    def interrupt(*_: object) -> None:
        interrupts.put(None)
        raise KeyboardInterrupt

    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:  # as for a shell's background job
        threading.Thread(target=leave_in_time, daemon=True).start()
        signal.signal(signal.SIGINT, interrupt)


def _may_run_under_git(words: list[str]) -> bool:
    """Tell whether the command is `check`, or could be a mistyped `check`."""
    return bool(words) and (words[0] == "check" or words[0] not in cli.commands)


def main() -> None:
    try:
        streams.prepare()
        _make_interrupts_final()
        status = cli.main(
            prog_name="llama-bisect", standalone_mode=False, windows_expand_args=False
        )
    except SystemExit as stop:  # click's own: completion, or help into a closed pipe
        status = stop.code
    except (Exception, KeyboardInterrupt) as error:
        status = _report(error)
        if _may_run_under_git(sys.argv[1:]):
            status = _UNDER_GIT.get(status, status)
    sys.exit(status)
