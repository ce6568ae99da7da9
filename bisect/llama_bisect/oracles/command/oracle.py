"""A command's standard output and exit status."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from llama_bisect.aspects import BLIND, EXIT_STATUS, OUTPUT
from llama_bisect.inputs.cases import NO_INPUT, Case
from llama_bisect.inputs.command import Command
from llama_bisect.observations import Job, Needs, Observation, Probe
from llama_bisect.oracles.base import Description, Oracle
from llama_bisect.oracles.command.trial import Trial
from llama_bisect.search.paired import RUNS_FOR_A_RARE_FAULT
from llama_build import Build, InputError, upstream
from llama_build.native.lean.selection import runs_a_model

_TIMEOUT = 600
_UNUSED = (
    "the command uses nothing of the build's programs and libraries: name a program such as"
    " llama-cli without a path, or add --target PROGRAM, or look under $LLAMA_BISECT_PREFIX"
)
_SILENT = "the command prints nothing, or --match finds nothing; for its status, add --exit-code"
_CHAT = (
    "llama-cli became an interactive chat within this range, so llama-completion, which is what it"
    " was before, ran in its place"
)


def _why_blind(seen: Observation) -> str:
    if status := seen.get(EXIT_STATUS):
        return f"the command fails alike at both, with exit status {status}"
    return _SILENT if seen.get(OUTPUT) == b"" else ""


class CommandOracle(Oracle):
    """A command can depend on anything, so no result of it is ever reused."""

    takes_texts = False
    runs_alone = True  # two may share files, a port or a GPU

    @property
    def _command(self) -> Command:
        assert self.settings.command
        return self.settings.command

    @cached_property
    def _aliases(self) -> dict[str, str]:
        """For each program that the command names, today's name of the one that is to run."""
        aliases = {name: name for name in self._command.programs}
        if "llama-cli" in aliases and len(set(map(self._has_a_chat, self.ends))) > 1:
            aliases["llama-cli"] = "llama-completion"  # or the rename would be the culprit
        return aliases

    def _has_a_chat(self, revision: str) -> bool:
        if self.resources.provider.has_sources:
            return upstream.cli_is_a_chat(self.resources.source.tree(revision))
        return upstream.number_of(revision) >= upstream.FIRST_CHAT_BUILD

    def cases(self, given: Sequence[Case]) -> list[Case]:
        if self.metric and (self._command.match or self._command.ignores_output):
            raise InputError(
                "--metric judges by itself: leave out --match, --exit-code and --crashes"
            )
        return [NO_INPUT]

    def needs(self, job: Job) -> Needs:
        return Needs(programs=sorted(set(self._aliases.values())), for_a_command=True)

    def observe(self, build: Build, job: Job, needs: Needs) -> Probe:
        host, command = self.resources.host, self._command
        revision = job.subject if isinstance(job.subject, str) else ""
        timeout = self.settings.timeout or _TIMEOUT
        trial = Trial(host, command, build, revision, self._aliases, timeout, self.metric)
        seen, uses_the_build = self.resources.provider.run_beside(build, trial.run)
        if uses_the_build is None:
            uses_the_build = bool(command.programs) or "LLAMA_BISECT_PREFIX" in command.lines
        if why := _why_blind(seen) if uses_the_build else _UNUSED:
            seen = replace(seen, values={**seen.values, BLIND: why})
        is_replaced = self._aliases.get("llama-cli") == "llama-completion"
        return Probe((seen,), build.level, (_CHAT,) if is_replaced else ())

    def describe(self, reached: frozenset[str] | None) -> Description:
        command = self._command
        watched, unwatched = "the exit status and standard output", "standard error"
        if command.ignores_output:
            watched, unwatched = "whether the command exits with 0", "its output"
        elif command.match:
            watched, unwatched = "the exit status and what --match finds", "the rest of the output"
        description = Description(
            topic="a command",
            watched="the command" if self.metric else watched,
            unwatched=[unwatched, "files that it writes"],
            if_unstable="Fix the seed, or narrow the output with --match. For a crash add"
            " --crashes, and for a timing --metric.",
            related=[upstream.COMPILED],
            runs=RUNS_FOR_A_RARE_FAULT if command.crashes else 20,
            seconds=math.inf if command.crashes else 120,
            least_for_lean=16,  # a lean build costs a third of a full one, and the proof takes four
            only_failures=command.ignores_output,
        )
        if reached is None:
            return description
        if runs_a_model(reached):
            return replace(description, likely=[upstream.INFERENCE, upstream.backend_files("cpu")])
        return replace(description, likely=[upstream.TOKENIZER], grafted=[upstream.TOKENIZER_UNITS])

    def reproduce(self, case: Case, seen: Observation) -> tuple[list[str], str]:
        command = self._command
        values = [("--exec", command.line), ("--match", command.match), ("--serve", command.serve)]
        values += [("--target", target) for target in command.targets]
        words = [word for option, value in values if value for word in (option, value)]
        return [*words, *["--exit-code"] * command.exit_code, *["--crashes"] * command.crashes], ""
