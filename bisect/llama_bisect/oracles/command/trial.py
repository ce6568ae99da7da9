"""One run of a command, from the environment that it gets to what it did with the build."""

import contextlib
import os
import re
import shutil
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from llama_bisect.inputs.command import Command
from llama_bisect.inputs.confinement import Confinement, arguments_for
from llama_bisect.inputs.metric import Metric
from llama_bisect.inputs.pasted_line import for_this_shell, refuse_foreign_programs
from llama_bisect.inputs.shell_line import Call, calls_in, edited
from llama_bisect.observations import Observation, Outcome
from llama_bisect.oracles.command import devices, eras
from llama_bisect.oracles.command.endings import ending_of, server_failure
from llama_bisect.oracles.command.folder import RunFolder
from llama_bisect.oracles.command.hangs import HangWatch, longest_run
from llama_bisect.oracles.command.reads import watching_reads
from llama_bisect.oracles.command.written import WrittenModel
from llama_build import Build, Host, HostError, LeftOut, upstream
from llama_build.backends import has_placed_the_weights
from llama_build.cache import digest
from llama_build.native.lean.link import LEFT_OUT_FILE, require_nothing_left_out
from llama_build.native.options import SHORTCUTS
from llama_build.process import Finished
from llama_build.system.children import leaving_nothing
from llama_build.system.files import write_alias, write_trap

if TYPE_CHECKING:
    from llama_bisect.oracles.command.relay import Exchange
    from llama_bisect.oracles.command.server import Server

_SECONDS_FOR_HELP = 60
_CONFIGURATION = re.compile(r"using config file: ([^\r\n]*)")
_HELP: dict[tuple[Path, ...], eras.Flags] = {}  # a build never changes
_VERBOSE_LOGS: dict[str, str] = {}


@dataclass(frozen=True)
class Ran:
    ending: Observation
    """How it ended, and under a metric its numbers."""
    done: Finished | None = None
    server_log: bytes = b""
    exchanges: Sequence["Exchange"] = ()
    models: Mapping[str, WrittenModel] = field(default_factory=dict)
    notes: Sequence[str] = ()
    used_the_build: bool | None = None
    """None if that cannot be told."""


def flags_of(host: Host, build: Build, program: Path | None, *subcommand: str) -> eras.Flags:
    if not program:
        return {}
    if (key := (program, *map(Path, subcommand))) not in _HELP:
        with host.cache.temporary() as empty:
            words, env = [str(program), *subcommand, "--help"], build.environment()
            done = host.runner.run(words, cwd=empty, env=env, timeout=_SECONDS_FOR_HELP)
        require_nothing_left_out(done.log)
        _HELP[key] = eras.flags_in(done.log)
    return _HELP[key]


@dataclass(frozen=True)
class Trial:
    host: Host
    command: Command
    build: Build
    revision: str
    aliases: Mapping[str, str]
    """For each program that the command names, today's name of the one that is to run."""
    chats: bool
    """Whether the program that runs as `llama-cli` is the chat, which never ends by itself."""
    timeout: float
    usual_seconds: float | None
    """Those of a run that worked, unless the user has said what a hang is."""
    metric: Metric | None
    confinement: Confinement | None

    def run(self) -> Ran:
        refuse_foreign_programs(self.command.lines)
        for name, meant in self.aliases.items():
            if name in upstream.PROGRAMS and not self.build.program(meant):
                return Ran(Observation(Outcome.UNSUPPORTED, detail=f"it has no {name}"))
        with self.surroundings() as (env, folder, scratch):
            lines = [self.command.serve or "", self.command.line]
            (serve, notes), (line, more) = (self.adjusted(each, folder) for each in lines)
            with watching_reads(self.host, self.build) as watch:
                ran = self._run(serve, line, env, folder)
                used = watch.saw_a_read if watch.works else None
            if (lacking := scratch / "lacking").exists():
                name = lacking.read_text().split()[0]
                detail = f"the command runs {name}, which this build lacks: add --target {name}"
                return Ran(Observation(Outcome.UNSUPPORTED, detail=detail))
            models = folder.models_written()
        if ran.done and not ran.done.timed_out:
            log = ran.server_log.decode(errors="replace") + ran.done.log
            devices.require_backend(self.command, self.build, log, self._verbose_log)
            more += [
                f"newer builds also take settings from {path}, which another machine lacks"
                for path in _CONFIGURATION.findall(log)
            ]
        return replace(ran, models=models, notes=notes + more, used_the_build=used)

    def _verbose_log(self) -> str:
        """The start of another run, which is made once for each build, and is not observed."""
        from llama_bisect.oracles.command.server import serving

        variables = {**os.environ, **self.build.environment()}
        key = digest(str(self.build.prefix), self.command.lines, variables)
        if key not in _VERBOSE_LOGS:
            with self.surroundings() as (env, folder, _scratch):
                line, _ = self.adjusted(self.command.serve or self.command.line, folder)
                if not (line := devices.made_to_log(line, self.ask)):
                    return ""
                deadline = time.monotonic() + self.timeout
                with serving(self.host, line, env, folder.here, self.confinement) as program:
                    while not program.has_ended() and time.monotonic() < deadline:
                        if has_placed_the_weights(program.log):  # reading it waits a moment
                            break
                    _VERBOSE_LOGS[key] = program.log
        return _VERBOSE_LOGS[key]

    @contextlib.contextmanager
    def surroundings(self) -> Iterator[tuple[dict[str, str], RunFolder, Path]]:
        """A run's variables, its files, and a scratch folder."""
        with self.host.cache.temporary() as scratch:
            (programs := scratch / "bin").mkdir()
            for name in upstream.PROGRAMS.union(self.aliases):
                program = self.build.program(self.aliases.get(name, name))
                if program and program.stem != name:
                    write_alias(programs, name, program)
                elif not program and name in upstream.PROGRAMS and shutil.which(name):
                    write_trap(programs, name, scratch / "lacking")
            files = self.confinement.files if self.confinement else None
            folder = RunFolder(scratch, self.host.cache.root, files)
            env = self.build.environment([programs]) | {
                "LLAMA_BISECT_PREFIX": str(self.build.prefix),
                "LLAMA_BISECT_REVISION": self.revision,
                "PWD": str(folder.here),
            }
            with self._watching_for_traps(scratch / "left-out") as variables:
                yield env | variables, folder, scratch

    @contextlib.contextmanager
    def started(self, line: str) -> Iterator[tuple["Server", RunFolder]]:
        """A server of its own, which may not be healthy yet."""
        from llama_bisect.oracles.command.server import serving

        with self.surroundings() as (env, folder, _scratch):
            self.host.counts["probes"] += 1
            line, _ = self.adjusted(line, folder)
            with serving(self.host, line, env, folder.here, self.confinement) as server:
                yield server, folder

    def ask(self, call: Call) -> eras.Flags:
        name, *subcommand = (word.text for word in call.program)
        program = self.build.program(self.aliases.get(name, name))
        return flags_of(self.host, self.build, program, *subcommand)

    def adjusted(self, line: str, folder: RunFolder) -> tuple[str, list[str]]:
        """The line as this build is to run it, and notes on what that took."""
        line, command = line if self.confinement else for_this_shell(line), self.command
        compares_text = not (command.ignores_output or self.metric)
        if compares_text and not command.match:  # the log would be taken for generated text
            joins = [
                (operator.start, operator.end, "")
                for call in calls_in(line)
                for operator, _ in call.step.redirections
                if call.name in upstream.GENERATING and not call.step.is_piped
                if operator.raw == "2>&1" and len(call.step.redirections) == 1
            ]
            line = edited(line, joins)
        line, notes = eras.adjusted(line, self.ask, compares_text, self.chats, command.as_written)
        if self.build.has_an_unhidden_gpu:
            line = devices.on_the_cpu(line, self.ask)
        return folder.enter(line), notes

    def _run(self, serve: str, line: str, env: dict[str, str], folder: RunFolder) -> Ran:
        self.host.counts["probes"] += 1
        if not serve:
            done = self._in_a_shell(line, env, folder)
            return Ran(ending_of(self.command, done, self.metric), done)

        from llama_bisect.oracles.command.server import serving

        with serving(self.host, serve, env, folder.here, self.confinement) as server:
            if not server.becomes_healthy(self.timeout):
                return Ran(server_failure(server, self.command.as_written))
            done, exchanges = self._as_a_client(server, serve, line, env, folder)
            if server.has_died():
                return Ran(server_failure(server))
            if self.metric:
                done = replace(done, peak_bytes=server.peak_bytes())
            log = server.log
        ending = ending_of(self.command, done, self.metric, log, exchanges)
        return Ran(ending, done, folder.as_the_users(log.encode()), exchanges)

    def _as_a_client(
        self, server: "Server", serve: str, line: str, env: dict[str, str], folder: RunFolder
    ) -> tuple[Finished, Sequence["Exchange"]]:
        from llama_bisect.oracles.command.addresses import reaching
        from llama_bisect.oracles.command.client import send

        if requests := self.command.requests:
            keys = [call.value("--api-key").partition(",")[0] for call in calls_in(serve)]
            seeded = [
                replace(it, body=eras.with_a_seed(it.body.decode("latin-1")).encode("latin-1"))
                for it in requests
            ]
            timeout = min(self.timeout, longest_run(self.usual_seconds))
            return send(server, seeded, "".join(keys[:1]), timeout)
        if self.confinement:  # its line is a server's alone
            return Finished(0, b"", b"", timed_out=False, flooded=False), ()
        with reaching(server.port, serve, line) as client:
            done = self._in_a_shell(client.line, env | client.variables, folder, server.child.pid)
        return done, client.exchanges

    def _in_a_shell(
        self, line: str, env: dict[str, str], folder: RunFolder, *server: int
    ) -> Finished:
        stdin = b"/exit\n" if self.chats and "llama-cli" in self.aliases else b""
        with self.host.cache.temporary() as scratch:
            costs = scratch / "costs"
            shell = leaving_nothing(arguments_for(line, env, self.confinement), costs)
            watch = HangWatch(self.usual_seconds, server)
            done = self.host.runner.run(
                shell, cwd=folder.here, env=env, stdin=stdin, timeout=self.timeout, has_hung=watch
            )
            if costs.exists() and (words := costs.read_text().split()):
                done = replace(done, seconds=float(words[0]), peak_bytes=int(words[1]))
        output, errors = map(folder.as_the_users, (done.output, done.errors))
        output = output.replace(os.fsencode(self.build.prefix), b"$LLAMA_BISECT_PREFIX")
        return replace(done, output=output, errors=errors)

    @contextlib.contextmanager
    def _watching_for_traps(self, report: Path) -> Iterator[dict[str, str]]:
        """On a lean build, raise `LeftOut` for a trap, or any trouble that would stop a bisect."""
        if self.build.level not in SHORTCUTS:
            yield {}
            return
        report.touch()
        try:
            yield {LEFT_OUT_FILE: str(report)}
        except HostError as error:
            self.host.runner.check()
            raise LeftOut(str(error)) from error
        finally:
            require_nothing_left_out(report.read_text(encoding="utf-8"))
