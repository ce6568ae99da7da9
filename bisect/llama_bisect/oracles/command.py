"""Observe any command, run with one revision's programs first on PATH."""

import os
import re
import signal
from collections.abc import Sequence
from dataclasses import dataclass, field

from llama_bisect.observations import Observation, Outcome, Probe, ending
from llama_build import Build, Builder, Host, HostError, InputError, Level, Tree

COMMAND_ORIGIN = ("--exec",)  # of the one, empty case that a command is probed with

_TIMEOUT = 600
_SKIP = 125
# A word that is not part of a path, an option or a file name.
_PROGRAM = re.compile(r"(?<![\w./=:-])llama-(?!bisect\b)[a-z][a-z0-9-]*(?![\w./-])")


@dataclass(frozen=True)
class Command:
    line: str
    """Run by `sh` in the current directory."""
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
        return sorted({*_PROGRAM.findall(self.line), *self.targets})


@dataclass
class CommandProber:
    host: Host
    command: Command
    timeout: float | None
    _seen: dict[tuple[str, int], Observation] = field(default_factory=dict)
    """A command can depend on anything, so its results last for this run only."""

    def probe(self, builder: Builder, tree: Tree, attempt: int) -> Probe:
        build = builder.build(tree, programs=self.command.programs)
        with self.host.cache.making("commands", "one at a time"):  # they may share files or a GPU
            if (build.key, attempt) not in self._seen:
                self._seen[build.key, attempt] = self._run(build)
        return Probe((self._seen[build.key, attempt],), Level.FULL)

    def _run(self, build: Build) -> Observation:
        def first(variable: str, folder: str) -> str:
            return os.pathsep.join(filter(None, [str(build.prefix / folder), os.getenv(variable)]))

        env = {
            "PATH": first("PATH", "bin"),
            "LD_LIBRARY_PATH": first("LD_LIBRARY_PATH", "lib"),
            "LLAMA_BISECT_PREFIX": str(build.prefix),
            "GGML_NO_BACKTRACE": "1",
        }
        done = self.host.runner.run(
            ["/bin/sh", "-c", self.command.line], env=env, timeout=self.timeout or _TIMEOUT
        )
        self.host.counts["probes"] += 1
        detail = done.errors[-2000:].decode(errors="backslashreplace").strip().rpartition("\n")[2]
        if done.timed_out:
            return Observation(Outcome.TIMEOUT)
        status = (
            128 - done.status if 128 < done.status < 128 + signal.NSIG else done.status
        )  # the shell's way
        if status == -signal.SIGKILL:
            raise HostError("the command was killed, probably for lack of memory")
        if status == 127 and "error while loading shared libraries" in detail:
            raise HostError(detail)
        if self.command.exit_code:
            if not 0 <= status < 128:
                raise HostError(
                    f"the command ended with {ending(status)}, which stops a bisect under"
                    " --exit-code"
                )
            if status == _SKIP:
                return Observation(Outcome.UNTESTABLE, detail=f"the command exited with {_SKIP}")
            return Observation(Outcome.OK, status=status, detail=detail)
        if status < 0:
            return Observation(Outcome.CRASH, signal=ending(status), detail=detail)
        if done.flooded:
            return Observation(Outcome.ERROR, detail="more than 16 MiB of output")
        output = done.output.replace(os.fsencode(build.prefix), b"$LLAMA_BISECT_PREFIX")
        if self.command.match:
            found = re.finditer(os.fsencode(self.command.match), output, re.MULTILINE)
            output = b"".join(b" ".join(match.groups(b"") or [match[0]]) + b"\n" for match in found)
        return Observation(Outcome.OK, output=output, status=status, detail=detail)
