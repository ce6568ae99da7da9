"""The entry point, which turns every way of ending into the promised exit status."""

import io
import sys
import traceback

import click

from llama_bisect.cli.commands import cli
from llama_bisect.quoting import printable

_CANNOT, _WRONG_USE, _OUR_FAILURE, _INTERRUPTED = 1, 2, 3, 130
# `git bisect run` takes 1 to 127 for a verdict, and stops from 128 on.
_UNDER_GIT = {_CANNOT: 128, _WRONG_USE: 129, _OUR_FAILURE: 128}


def _report(error: BaseException) -> int:
    if isinstance(error, click.ClickException):
        error.show()
        return _WRONG_USE
    if isinstance(error, click.Abort | KeyboardInterrupt):
        ranges = str(error.__cause__ or error)
        click.echo(
            "Interrupted."
            + f" The range so far: {ranges}." * bool(ranges)
            + " Run it again to resume.",
            err=True,
        )
        return _INTERRUPTED

    from llama_build import BuildError, InputError, Untestable

    if not isinstance(error, BuildError | OSError | MemoryError):
        traceback.print_exception(error)
        return _OUR_FAILURE
    if isinstance(error, Untestable):
        for line in error.log.splitlines()[-20:]:
            click.echo(printable(line), err=True)
    click.echo(f"Error: {printable(str(error) or 'out of memory')}", err=True)
    return (
        _WRONG_USE
        if isinstance(error, InputError)
        else _CANNOT
        if isinstance(error, Untestable)
        else _OUR_FAILURE
    )


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # tokens hold characters that a locale may lack
        sys.stdout.reconfigure(errors="backslashreplace")
    command = next((word for word in sys.argv[1:] if word in cli.commands), None)
    try:
        status = cli.main(prog_name="llama-bisect", standalone_mode=False)
    except SystemExit as stop:  # click's own: completion, or a closed pipe
        status = _UNDER_GIT[_OUR_FAILURE] if stop.code and command == "check" else stop.code
    except (Exception, KeyboardInterrupt) as error:
        status = _report(error)
        if command == "check":
            status = _UNDER_GIT.get(status, status)
    sys.exit(status)
