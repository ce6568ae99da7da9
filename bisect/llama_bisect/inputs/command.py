"""A shell command to bisect."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass

from llama_build import InputError, upstream


@dataclass(frozen=True)
class Command:
    line: str
    """Run in the current directory by `sh`, or on Windows by the user's shell."""
    match: str | None = None
    """Compare only what this regular expression finds in the output."""
    exit_code: bool = False
    """Judge by the exit status alone, as `git bisect run` does."""
    targets: Sequence[str] = ()
    """Programs to build besides those that `line` names."""
    crashes: bool = False
    """Like `exit_code`, but a crash is a verdict too."""
    serve: str | None = None
    """A server's command line. Each run of `line` gets a new one, at `$LLAMA_BISECT_URL`."""

    def __post_init__(self) -> None:
        if self.exit_code and self.crashes:
            raise InputError("give --exit-code or --crashes, not both")
        if self.match and self.ignores_output:
            option = "--crashes" if self.crashes else "--exit-code"
            raise InputError(f"--match has no use with {option}, which ignores the output")
        try:
            re.compile(os.fsencode(self.match or ""))
        except re.error as error:
            raise InputError(f"--match is not a regular expression: {error}") from error

    @property
    def programs(self) -> list[str]:
        return sorted({*upstream.programs_in(self.lines), *self.targets})

    @property
    def lines(self) -> str:
        """The server's command line, if any, and then this one."""
        return f"{self.serve}\n{self.line}" if self.serve else self.line

    @property
    def ignores_output(self) -> bool:
        return self.exit_code or self.crashes
