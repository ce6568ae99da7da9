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

    def __post_init__(self) -> None:
        if self.match and self.exit_code:
            raise InputError("--match has no use with --exit-code, which ignores the output")
        try:
            re.compile(os.fsencode(self.match or ""))
        except re.error as error:
            raise InputError(f"--match is not a regular expression: {error}") from error

    @property
    def programs(self) -> list[str]:
        return sorted({*upstream.programs_in(self.line), *self.targets})
