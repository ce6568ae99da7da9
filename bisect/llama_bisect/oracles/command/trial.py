"""One run of a command, from the environment that it gets to what it did with the build."""

import contextlib
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from llama_bisect.inputs.command import Command
from llama_bisect.inputs.metric import Metric
from llama_bisect.observations import Observation
from llama_bisect.oracles.command.running import run_command
from llama_build import Build, Host, HostError, LeftOut
from llama_build.native.lean.link import LEFT_OUT_FILE, require_nothing_left_out
from llama_build.native.options import SHORTCUTS
from llama_build.system.files import write_alias


@dataclass(frozen=True)
class Trial:
    host: Host
    command: Command
    build: Build
    revision: str
    aliases: Mapping[str, str]
    """For each program that the command names, today's name of the one that is to run."""
    timeout: float
    metric: Metric | None

    def run(self) -> tuple[Observation, bool | None]:
        """How it ended, and whether it read any of the build's files, if that can be told."""
        watch = _ReadWatch(self.build)
        with self.host.cache.temporary() as scratch:
            self._write_aliases(scratch)
            env = self.build.environment([scratch]) | {
                "LLAMA_BISECT_PREFIX": str(self.build.prefix),
                "LLAMA_BISECT_REVISION": self.revision,
            }
            if self.build.level in SHORTCUTS:
                seen = self._run_on_a_shortcut(env, scratch / "left-out")
            else:
                seen = self._run(env)
        return seen, watch.saw_a_read if watch.works else None

    def _write_aliases(self, folder: Path) -> None:
        for name, meant in self.aliases.items():
            program = self.build.program(meant)
            if program and program.stem != name:
                write_alias(folder, name, program)

    def _run(self, env: dict[str, str]) -> Observation:
        return run_command(self.host, self.command, self.build, self.timeout, env, self.metric)

    def _run_on_a_shortcut(self, env: dict[str, str], report: Path) -> Observation:
        """Raise `LeftOut` if the command met a trap, or any trouble that would stop a bisect."""
        report.touch()
        try:
            return self._run(env | {LEFT_OUT_FILE: str(report)})
        except HostError as error:
            self.host.runner.check()
            raise LeftOut(str(error)) from error
        finally:
            require_nothing_left_out(report.read_text(encoding="utf-8"))


class _ReadWatch:
    """Tells, by their access times, whether anything reads a build's files from now on."""

    def __init__(self, build: Build) -> None:
        self._files = [*build.library.parent.glob("*llama*"), *build.library.parent.glob("*ggml*")]
        self._files += build.prefix.glob("bin/*")
        with contextlib.suppress(PermissionError):  # another user made the build
            for path in (*self._files, build.log):
                os.utime(path, ns=(0, path.stat().st_mtime_ns))
        was_reset = not build.log.stat().st_atime_ns
        build.log.read_bytes()
        self.works = was_reset and bool(build.log.stat().st_atime_ns)
        """False on a file system that keeps no access times."""

    @property
    def saw_a_read(self) -> bool:
        return any(path.stat().st_atime_ns for path in self._files)
