"""A shell command to bisect."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from llama_bisect.inputs.files import StrPath
from llama_bisect.inputs.pasted_line import (
    only_sets_variables,
    programs_in_script,
    scripts_in,
    split_off_a_server,
    with_own_programs,
)
from llama_bisect.inputs.requests import Request, read_requests
from llama_bisect.inputs.shell_line import call_of, steps_of
from llama_build import InputError, upstream


@dataclass(frozen=True)
class Command:
    line: str = ""
    """Run by `sh`, or on Windows by the user's shell. It can be empty if there is a server."""
    match: str | None = None
    """Compare only what this regular expression finds in the output."""
    exit_code: bool = False
    """Judge by the exit status alone, as `git bisect run` does."""
    targets: Sequence[str] = ()
    """Programs to build besides those that `line` names."""
    crashes: bool = False
    """Like `exit_code`, but a crash is a verdict too."""
    serve: str | None = None
    """A server's command line. Each run of `line` gets a new one."""
    as_written: bool = False
    """Swap no program and change no flag, and count it as a failure if a program refuses one."""
    request: StrPath | Sequence[Request] = ()
    """In place of `line`: a file with JSON, curl lines or a recording, to send to the server."""
    ask: Callable[[str, Sequence[str]], str] | None = None
    """In place of `line`: it is given a question and its choices, and returns a person's answer."""
    record: StrPath | None = None
    """Save the requests that `line`, or the person's client, sends to a bad revision."""
    requests: Sequence[Request] = field(default=(), init=False)
    """Those of `request`, as it was when this was made."""

    def __post_init__(self) -> None:
        serve, rest = split_off_a_server(self.line)
        if serve and not self.serve:
            object.__setattr__(self, "serve", serve)
            object.__setattr__(self, "line", rest)
        given = self.request
        requests = read_requests(given) if isinstance(given, str | os.PathLike) else given
        object.__setattr__(self, "requests", requests)
        self._check_the_client()
        if self.exit_code and self.crashes:
            raise InputError("give --exit-code or --crashes, not both")
        if self.match and self.ignores_output:
            option = "--crashes" if self.crashes else "--exit-code"
            raise InputError(f"--match has no use with {option}, which ignores the output")
        try:
            re.compile(os.fsencode(self.match or ""))
        except re.error as error:
            raise InputError(f"--match is not a regular expression: {error}") from error

    def _check_the_client(self) -> None:
        if sum(map(bool, (self.line, self.requests, self.ask))) > 1:
            raise InputError("give only one of --exec, --request and --ask")
        if (self.request or self.ask or self.record) and not self.serve:
            raise InputError("--request, --ask and --record go with --serve")
        if self.record and not (self.line or self.ask):
            raise InputError("--record needs a client: --exec for a command, or --ask for your own")
        if self.ask and (self.match or self.ignores_output):
            raise InputError("with --ask you judge: leave out --match, --exit-code and --crashes")

    @cached_property
    def programs(self) -> list[str]:
        """Those that the lines name, or the scripts that they run."""
        names = upstream.programs_in(with_own_programs(self.lines)).union(self.targets)
        for script in scripts_in(self.lines).items():
            names.update(map(upstream.file_stem, programs_in_script(*script)))
        return sorted(names)

    @cached_property
    def may_compile(self) -> bool:
        """Whether a step may need the build's headers, as one that runs `make` or a script may."""
        steps = steps_of(with_own_programs(self.lines))
        is_filter = [False, *(step.is_piped for step in steps)]
        return "LLAMA_BISECT_PREFIX" in self.lines or not all(
            filters or call_of(step) or step.name == "curl" or only_sets_variables(step)
            for step, filters in zip(steps, is_filter, strict=False)
        )

    @property
    def lines(self) -> str:
        """The server's command line, if any, and then this one."""
        return f"{self.serve}\n{self.line}" if self.serve else self.line

    @property
    def ignores_output(self) -> bool:
        return self.exit_code or self.crashes
