"""One run of a command, from the environment that it gets to what it did with the build."""

import contextlib
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from llama_bisect.inputs.command import Command
from llama_bisect.inputs.metric import Metric
from llama_bisect.observations import Observation
from llama_bisect.oracles.command.endings import judge, server_failure
from llama_build import Build, Host, HostError, LeftOut
from llama_build.native.lean.link import LEFT_OUT_FILE, require_nothing_left_out
from llama_build.native.options import SHORTCUTS
from llama_build.process import Finished
from llama_build.strays import refuse_stray_plug_ins
from llama_build.system.children import leaving_nothing
from llama_build.system.files import write_alias
from llama_build.system.shells import users_shell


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
        refuse_stray_plug_ins()
        self.host.counts["probes"] += 1
        if not self.command.serve:
            return judge(self.command, self.build, self._in_a_shell(env), self.metric)

        from llama_bisect.oracles.command.server import serving

        with serving(self.host, self.command.serve, env) as server:
            if not server.becomes_healthy(self.timeout):
                return server_failure(server)
            done = self._in_a_shell(env | server.variables)
            if server.has_died():
                return server_failure(server)
            if self.metric:
                done = replace(done, peak_bytes=server.peak_bytes())
            return judge(self.command, self.build, done, self.metric, server.log)

    def _in_a_shell(self, env: dict[str, str]) -> Finished:
        with self.host.cache.temporary() as scratch:
            costs = scratch / "costs"
            shell = leaving_nothing(users_shell().running(self.command.line), costs)
            done = self.host.runner.run(shell, env=env, timeout=self.timeout)
            if costs.exists() and (words := costs.read_text().split()):
                return replace(done, seconds=float(words[0]), peak_bytes=int(words[1]))
            return done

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
