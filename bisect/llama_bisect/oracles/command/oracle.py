"""How a command ends, and what its output says."""

import logging
import math
import os
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING

from llama_bisect.aspects import BLIND, CAVEAT, EXIT_STATUS, Key
from llama_bisect.inputs.cases import NO_INPUT, Case
from llama_bisect.inputs.command import Command
from llama_bisect.inputs.pasted_line import with_own_programs
from llama_bisect.inputs.requests import write_recording
from llama_bisect.inputs.shell_line import calls_in
from llama_bisect.observations import Job, Needs, Observation, Probe
from llama_bisect.oracles.base import LEAST_FOR_A_LEAN_PROGRAM, Description, Oracle
from llama_bisect.oracles.command import eras
from llama_bisect.oracles.command.reading import with_its_output
from llama_bisect.oracles.command.ties import Generation, Generations
from llama_bisect.oracles.command.trial import Ran, Trial
from llama_bisect.oracles.probing import own_log
from llama_bisect.quoting import counted
from llama_bisect.resources import Resources
from llama_bisect.search.paired import RUNS_FOR_A_RARE_FAULT
from llama_build import Build, InputError, LeftOut, Untestable, upstream
from llama_build.native.lean.selection import runs_a_model
from llama_build.system.shells import users_shell

if TYPE_CHECKING:
    from llama_bisect.oracles.command.relay import Exchange

logger = logging.getLogger(__name__)

_SECONDS: Key[float] = Key("seconds")
_TIMEOUT = 600
_UNUSED = (
    "the command uses nothing of the build's programs and libraries: name a program such as"
    " llama-cli, or add --target PROGRAM, or look under $LLAMA_BISECT_PREFIX"
)
_NO_REQUEST = "no request reached the server: have --exec send one to the port of its line"
_SWAPPED = (
    "llama-cli became a chat within this range, so llama-completion, which is what it was before,"
    " runs in its place; --as-written keeps llama-cli."
)


def has_a_chat(resources: Resources, job: Job) -> bool:
    """Whether its `llama-cli` is the interactive one."""
    if isinstance(job.subject, Build):
        program = job.subject.program("llama-completion")
        return bool(program and program.stem == "llama-completion")
    if resources.provider.has_sources:
        return upstream.cli_is_a_chat(resources.provider.tree(Job(job.subject)))
    return upstream.number_of(str(job.subject)) >= upstream.FIRST_CHAT_BUILD


class CommandOracle(Oracle):
    """A command can depend on anything, so no result of it is ever reused."""

    takes_texts = False
    runs_alone = True  # two may share a port or a GPU

    @property
    def _command(self) -> Command:
        assert self.settings.command
        return self.settings.command

    @property
    def computes(self) -> bool:
        return bool(calls_in(self._command.serve or with_own_programs(self._command.line)))

    @property
    def flags(self) -> list[str] | None:
        return super().flags if self.computes else None

    @cached_property
    def _aliases(self) -> dict[str, str]:
        """For each program that the command names, today's name of the one that is to run."""
        aliases = {name: name for name in self._command.programs}
        may_swap = "llama-cli" in aliases and not self._command.as_written
        if may_swap and len(set(map(self._has_a_chat, self.ends))) > 1:
            aliases["llama-cli"] = "llama-completion"  # or the rename would be the culprit
        return aliases

    @property
    def _is_swapped(self) -> bool:
        return self._aliases.get("llama-cli") == "llama-completion"

    def _has_a_chat(self, job: Job) -> bool:
        return has_a_chat(self.resources, job)

    def cases(self, given: Sequence[Case]) -> list[Case]:
        if self.metric and (self._command.match or self._command.ignores_output):
            raise InputError(
                "--metric judges by itself: leave out --match, --exit-code and --crashes"
            )
        return [NO_INPUT]

    def needs(self, job: Job) -> Needs:
        programs, may_compile = sorted(set(self._aliases.values())), self._command.may_compile
        return Needs(programs=programs, for_a_command=True, headers=may_compile)

    def _trial(self, build: Build, job: Job) -> Trial:
        baseline = job.baselines.get(job.cases[0])
        revision = job.subject if isinstance(job.subject, str) else ""
        may_chat = self._aliases.keys() & {"llama-cli", "llama"} and not self._is_swapped
        chats, timeout = bool(may_chat and self._has_a_chat(job)), self.settings.timeout
        is_usual = baseline and not (baseline.failure or timeout or self.metric)
        usual = baseline.get(_SECONDS) if baseline and is_usual else None
        settings = revision, self._aliases, chats, timeout or _TIMEOUT, usual, self.metric
        return Trial(
            self.resources.host, self._command, build, *settings, self.settings.confinement
        )

    def _record(self, exchanges: Sequence["Exchange"]) -> None:
        if not (path := self._command.record):
            return
        from llama_bisect.oracles.command.client import requests_of

        if requests := requests_of(exchanges):
            write_recording(path, requests)
            logger.warning(
                "Saved %s, which --request %s replays", counted(len(requests), "request"), path
            )

    def observe(self, build: Build, job: Job, needs: Needs) -> Probe:
        command, baseline = self._command, job.baselines.get(job.cases[0])
        trial = self._trial(build, job)
        ran = self.resources.provider.run_beside(build, trial.run)
        if not job.is_repeat and [job.subject] == [end.subject for end in self.ends[:2][-1:]]:
            self._record(ran.exchanges)
        seen = ran.ending
        if ran.done and seen.ok:
            was_started = seen.get(EXIT_STATUS) not in users_shell().not_found
            if was_started and not (command.ignores_output or self.metric):
                generations = Generations(partial(self._replay, trial, ran, job, needs))
                seen = with_its_output(command, ran, baseline, generations)
            seen = replace(seen, values={**seen.values, _SECONDS: ran.done.seconds})
        if ran.done:
            log = (ran.server_log or ran.done.errors).decode(errors="backslashreplace")
            seen = replace(seen, values={**seen.values, **own_log(log)})
        if why := self._why_blind(ran):
            seen = replace(seen, values={**seen.values, BLIND: why})
        if refused := [note for note in ran.notes if note.endswith(eras.REFUSED)]:
            caveat = (
                f"But the bad revision refuses the line as written ({refused[0]}): if that is the"
                " fault, add --as-written."
            )
            seen = replace(seen, values={**seen.values, CAVEAT: caveat})
        return Probe((seen,), build.level, tuple(ran.notes))

    def _why_blind(self, ran: Ran) -> str:
        command, seen, used_the_build = self._command, ran.ending, ran.used_the_build
        if used_the_build is None:
            used_the_build = bool(command.programs) or "LLAMA_BISECT_PREFIX" in command.lines
        if not used_the_build:
            return _UNUSED
        if status := seen.get(EXIT_STATUS):
            return f"the command fails alike at both, with exit status {status} ({seen.detail})"
        needs_a_request = command.serve and ran.done and not (self.metric or command.match)
        return _NO_REQUEST if needs_a_request and not ran.exchanges else ""

    def _replay(self, trial: Trial, ran: Ran, job: Job, needs: Needs) -> Sequence[Generation]:
        """For a program's text, this builds the revision's server too."""
        from llama_bisect.oracles.command.probabilities import replay

        calls = calls_in(with_own_programs(self._command.line))
        if not ran.exchanges and not any(call.name in upstream.GENERATING for call in calls):
            return []
        provider, build = self.resources.provider, trial.build
        logger.info("Asking %s for the probabilities of its text", job.name)
        try:
            if not ran.exchanges and not isinstance(job.subject, Build):
                needs = replace(needs, programs=sorted({*needs.programs, "llama-server"}))
                build = provider.build(job, needs, build.level)
        except (Untestable, LeftOut):
            return []
        return provider.run_beside(build, partial(replay, replace(trial, build=build), ran))

    def describe(self, reached: frozenset[str] | None) -> Description:
        command = self._command
        watched = "the exit status and what standard output says"
        unwatched = "banners, timings, llama.cpp's log and standard error"
        if command.ignores_output:
            watched, unwatched = "whether the command exits with 0", "its output"
        elif command.match:
            watched, unwatched = "the exit status and what --match finds", "the rest of the output"
        description = Description(
            topic="a command",
            watched="the command" if self.metric else watched,
            unwatched=[unwatched, "what is in the files that it writes"],
            preface=_SWAPPED if self._is_swapped else "",
            if_rounding="Nothing after such a tie is compared, and a small fault can pass for"
            " rounding: --watch output tells them apart.",
            if_unstable="Fix the seed, or narrow the output with --match. For a crash add"
            " --crashes, and for a timing --metric.",
            related=[upstream.COMPILED],
            runs=RUNS_FOR_A_RARE_FAULT if command.crashes else 20,
            seconds=math.inf if command.crashes else 120,
            least_for_lean=LEAST_FOR_A_LEAN_PROGRAM,
            only_failures=command.ignores_output,
        )
        backend = self.settings.backend
        grafted = [upstream.GRAPH, upstream.backend_files(backend), upstream.AROUND_THE_GRAPH]
        if command.serve or "llama-server" in command.programs:
            grafted = [upstream.SERVER_UNITS, *grafted, upstream.TOKENIZER_UNITS]
            return replace(description, grafted=grafted)
        if reached is None:
            return replace(description, grafted=[*grafted, upstream.TOKENIZER_UNITS])
        if runs_a_model(reached):
            likely = [upstream.INFERENCE, upstream.backend_files(backend)]
            return replace(description, likely=likely, grafted=grafted)
        return replace(description, likely=[upstream.TOKENIZER], grafted=[upstream.TOKENIZER_UNITS])

    def reproduce(self, case: Case, seen: Observation) -> tuple[list[str], str]:
        command = self._command
        values = [("--exec", command.line), ("--match", command.match), ("--serve", command.serve)]
        values += [("--target", target) for target in command.targets]
        if isinstance(command.request, str | os.PathLike):
            values.append(("--request", os.fspath(command.request)))
        flags = {"--exit-code": command.exit_code, "--crashes": command.crashes}
        flags |= {"--as-written": command.as_written, "--ask": bool(command.ask)}
        words = [word for option, value in values if value for word in (option, value)]
        return [*words, *(flag for flag, is_on in flags.items() if is_on)], ""
