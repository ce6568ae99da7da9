"""A command's standard output and exit status."""

import logging
from collections.abc import Hashable, Iterator, Sequence

from llama_bisect.inputs.cases import Case
from llama_bisect.inputs.metric import Metric
from llama_bisect.jobs import Job, Needs
from llama_bisect.observations import Observation, Probe
from llama_bisect.oracles.base import ROUNDS_AGAINST_LUCK, Aspect, Oracle, Paths, Repeats, Sides
from llama_bisect.oracles.command.trial import Trial
from llama_bisect.reports import texts as view
from llama_bisect.reports.document import Block
from llama_bisect.resources import Resources
from llama_bisect.settings import Settings
from llama_build import Build, InputError, Level, upstream
from llama_build.native.lean.selection import runs_a_model
from llama_build.native.options import SHORTCUTS
from llama_build.system.shells import users_shell

logger = logging.getLogger(__name__)

_TIMEOUT = 600
_UNUSED = (
    "the command uses nothing of the build's programs and libraries: name a program such as"
    " llama-cli without a path, or add --target PROGRAM, or look under $LLAMA_BISECT_PREFIX"
)
_CHAT = (
    "llama-cli became an interactive chat within this range, so llama-completion, which is what it"
    " was before, ran in its place"
)


def _key(seen: Observation) -> Hashable:
    if seen.output is None:  # under --exit-code, 1 is as bad as 2
        return seen.outcome, seen.signal, bool(seen.status)
    return seen.outcome, seen.output, seen.status


def _failure(seen: Observation) -> Hashable | None:
    if not seen.ok:
        return seen.outcome, seen.signal
    is_a_verdict = seen.output is None
    return seen.status if seen.status and not is_a_verdict else None


class CommandOracle(Oracle):
    """A command can depend on anything, so no result of it is ever reused."""

    name = "command"
    aspect = Aspect(_key, _failure)
    runs_alone = True  # two may share files, a port or a GPU
    can_guess = True
    endpoint_rounds = 1
    second_look = (20, 120)
    if_unstable = (
        "Fix the seed, or narrow the output with --match. For a crash add --crashes, and for a"
        " timing --metric."
    )

    def __init__(self, resources: Resources) -> None:
        super().__init__(resources)
        settings = self.settings
        if settings.model or settings.convert or settings.reference or settings.overrides:
            raise InputError(
                "--exec takes no model, reference or override: put those in the command"
            )
        assert settings.command
        self._command = settings.command
        self._cli_means_completion = False
        self._warned = self._uses_the_build = False
        self._runs_a_model: bool | None = None
        """Known only from what it has asked of a lean build."""

    @classmethod
    def is_asked_for(cls, settings: Settings) -> bool:
        return settings.command is not None

    def check_cases(self, cases: Sequence[Case]) -> None:
        if cases:
            raise InputError("--exec takes no input")

    def check_metric(self, metric: Metric) -> None:
        if self._command.match or self._command.ignores_output:
            raise InputError(
                "--metric judges by itself: leave out --match, --exit-code and --crashes"
            )

    def prepare(self, ends: Sequence[str] = ()) -> None:
        self._warned = self._uses_the_build = self._cli_means_completion = False
        self._runs_a_model = None
        if "llama-cli" in self._command.programs:  # or the rename would be the culprit
            meanings = set(map(self.resources.provider.cli_is_a_chat, ends))
            self._cli_means_completion = len(meanings) > 1

    def needs(self, job: Job) -> Needs:
        programs = set(self._command.programs)
        if self._cli_means_completion:
            programs = programs - {"llama-cli"} | {"llama-completion"}
        return Needs(full=True, programs=sorted(programs), for_a_command=True)

    def observe(self, build: Build, job: Job, needs: Needs) -> Probe:
        host, notes = self.resources.host, []
        revision = job.subject if isinstance(job.subject, str) else ""
        timeout = self.settings.timeout or _TIMEOUT
        trial = Trial(host, self._command, build, revision, self._aliases, timeout, job.metric)
        seen, read_the_build = self.resources.provider.run_beside(build, trial.run)
        if build.level in SHORTCUTS:
            self._runs_a_model = build.level != Level.LEAN or runs_a_model(needs.reached)
        if self._cli_means_completion:
            notes.append(_CHAT)
        self._uses_the_build |= self._names_the_build if read_the_build is None else read_the_build
        if not self._uses_the_build:
            notes.append(_UNUSED)
            if not self._warned:
                logger.warning("Warning: %s", _UNUSED)
                self._warned = True
        return Probe((seen,) * job.size, build.level, tuple(notes))

    @property
    def _aliases(self) -> dict[str, str]:
        aliases = {name: name for name in self._command.programs}
        if self._cli_means_completion:
            aliases["llama-cli"] = "llama-completion"
        return aliases

    @property
    def _names_the_build(self) -> bool:
        return bool(self._command.programs) or "LLAMA_BISECT_PREFIX" in self._command.lines

    @property
    def paths(self) -> Paths:
        if self._runs_a_model is None:
            return Paths(related=[upstream.COMPILED])
        if self._runs_a_model:
            return Paths([upstream.INFERENCE, upstream.backend_files("cpu")], [upstream.COMPILED])
        return Paths([upstream.TOKENIZER], [upstream.COMPILED], [upstream.TOKENIZER_UNITS])

    def can_be_good(self, seen: Observation) -> bool:
        if self._command.ignores_output:
            return seen.ok and not seen.status
        return seen.ok and seen.status not in users_shell().not_found

    @property
    def knows_what_is_right(self) -> bool:
        return self._command.ignores_output

    def repeats(self, case: Case | None, sides: Sequence[Observation]) -> Repeats:
        return Repeats(ROUNDS_AGAINST_LUCK)

    def scope(self, cases: int, closely: bool) -> str:
        if self._command.ignores_output:
            watched, unwatched = "whether the command exits with 0", "its output"
        elif self._command.match:
            watched, unwatched = "the exit status and what --match finds", "the rest of the output"
        else:
            watched, unwatched = "the exit status and standard output", "standard error"
        return f"watched: {watched}; not watched: {unwatched}, files that it writes, and its speed"

    def remark_on_agreement(self, good: Probe) -> str | None:
        if status := good.results[0].status:
            return f"The command fails alike at both endpoints, with exit status {status}."
        if self._command.match and not good.results[0].output:
            return "--match finds nothing in the standard output of either endpoint."
        return None

    def options(self, case: Case) -> list[str]:
        command = self._command
        words = ["--exec", command.line]
        if command.match:
            words += ["--match", command.match]
        if command.exit_code:
            words.append("--exit-code")
        if command.crashes:
            words.append("--crashes")
        if command.serve:
            words += ["--serve", command.serve]
        for target in command.targets:
            words += ["--target", target]
        return words

    @staticmethod
    def show(case: Case, sides: Sides) -> Iterator[Block]:
        return view.endings(sides)
