"""The logits and generated tokens, or the embedding, that a revision makes of each case."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from threading import Lock
from typing import TYPE_CHECKING

from llama_bisect.inputs.cases import Case, require_cases
from llama_bisect.inputs.metric import Metric
from llama_bisect.inputs.model import ModelFile
from llama_bisect.jobs import Job, Needs
from llama_bisect.observations import Inference, Observation, Outcome, Probe
from llama_bisect.oracles.arguments import case_options
from llama_bisect.oracles.base import ROUNDS_AGAINST_LUCK, Aspect, Oracle, Paths, Repeats, Sides
from llama_bisect.oracles.output import models
from llama_bisect.oracles.output.reproduction import upstream_command
from llama_bisect.oracles.output.running import Run, Runs, Setup, WrongInput, threads_on
from llama_bisect.oracles.output.tasks import BATCH, Task
from llama_bisect.oracles.tokens.aspects import behaviour
from llama_bisect.quoting import counted
from llama_bisect.reports import outputs as view
from llama_bisect.reports.document import Block
from llama_bisect.resources import Resources
from llama_bisect.results import Bisection, Change, Departure
from llama_build import Build, InputError, upstream
from llama_build.native.options import SHORTCUTS

if TYPE_CHECKING:  # it loads numpy, for which other oracles must not wait
    from llama_bisect.oracles.output.baseline import Baseline

_DEFAULT_PROMPT = "Once upon a time, in a land far away, there lived a young engineer who"
_LONGEST_PROMPT = 1 << 20
_ALL_LAYERS = 999


def _key(seen: Observation) -> Hashable:
    return behaviour(seen), seen.inference and seen.inference.group


def _failure(seen: Observation) -> Hashable | None:
    return None if seen.ok else behaviour(seen)


class OutputOracle(Oracle):
    """The first revision to run a case is its baseline, until the next `prepare`."""

    name = "output"
    aspect = Aspect(_key, _failure)
    runs_alone = True
    keeps_order = True  # which makes the good revision the first
    second_look = (5, 20)
    cases_are_cheap = False
    if_unstable = "If that is only noise, raise --tolerance."

    def __init__(self, resources: Resources) -> None:
        super().__init__(resources)
        if self.settings.reference:
            raise InputError("--reference is a tokenizer, so it cannot judge --watch output")
        models.to_generate(self.settings)
        resources.wants_weights = True
        self._runs = Runs(resources.host, resources.provider, self.settings.timeout)
        self._lock = Lock()
        self._traits: dict[str, models.Traits] = {}
        self._baselines: dict[Case, Baseline] = {}
        self._past: dict[str, tuple[Run, Baseline | None]] = {}

    def check_cases(self, cases: Sequence[Case]) -> None:
        for case in require_cases(cases):
            if case.ids is not None:
                raise InputError("expected ids cannot judge --watch output: a good revision does")
            if len(case.text) > _LONGEST_PROMPT:
                raise InputError("a prompt for --watch output is larger than the limit of 1 MiB")

    def default_cases(self, job: Job, seed: int) -> list[Case]:
        return self.resources.complete(_DEFAULT_PROMPT)

    # Observing

    def prepare(self, ends: Sequence[str] = ()) -> None:
        self._baselines, self._past = {}, {}
        model = self.resources.reopen_model()
        if isinstance(model, ModelFile):
            models.require_weights(model, self.settings.model)

    def needs(self, job: Job) -> Needs:
        self.check_cases(job.cases)
        model, notes = self.resources.model_for(job)
        return Needs(architecture=model.architecture, inference=True, model=model, notes=notes)

    def observe(self, build: Build, job: Job, needs: Needs) -> Probe:
        assert needs.model
        setup = Setup(build, needs.model)
        with self._lock:
            if job.metric:
                results = tuple(self._measure(setup, case, job.metric) for case in job.cases)
            else:
                results = tuple(self._observe(setup, case, job.attempt) for case in job.cases)
        return Probe(results, build.level, tuple(needs.notes), needs.model)

    def _traits_of(self, model: ModelFile) -> models.Traits:
        if model.key not in self._traits:
            self._traits[model.key] = models.traits_of(model, self.settings)
        return self._traits[model.key]

    def _task(self, setup: Setup, case: Case) -> Task:
        traits, resources = self._traits_of(setup.model), self.resources
        cores = resources.provider.run_beside(setup.build, partial(threads_on, resources.host))
        layers = 0 if setup.build.backend == "cpu" else _ALL_LAYERS
        return Task(
            text=case.text,
            add_special=bool(case.add_special),
            parse_special=bool(case.parse_special),
            params={"n_gpu_layers": layers, "n_threads": cores, "n_threads_batch": cores}
            | traits.params,
            overrides=dict(self.settings.overrides),
            to_generate=traits.to_generate,
            longest=traits.longest,
        )

    def _measure(self, setup: Setup, case: Case, metric: Metric) -> Observation:
        """Each revision generates by itself, which is as much work whatever it generates."""
        try:
            return self._runs.measure(setup, self._task(setup, case), metric)
        except WrongInput as error:
            return Observation(Outcome.UNSUPPORTED, detail=str(error))

    def _observe(self, setup: Setup, case: Case, attempt: int) -> Observation:
        from llama_bisect.oracles.output.baseline import Baseline

        baseline, task = self._baselines.get(case), self._task(setup, case)
        if baseline:
            task = replace(task, script=baseline.script, to_generate=len(baseline.script.generated))
        try:
            run = self._runs.run(setup, task, attempt)
        except WrongInput as error:
            if not baseline:
                raise InputError(str(error)) from None
            return Observation(Outcome.UNSUPPORTED, detail=str(error))
        if isinstance(run, Observation):
            return run
        if paths := run.answer.not_finite:
            self._past[run.key] = run, baseline
            return Observation(Outcome.NAN, detail=" and ".join(paths), probe=run.key)
        if not baseline:
            rope_base = self._traits_of(setup.model).rope_base
            baseline = Baseline(self._runs, run, self.settings.tolerance, rope_base)
            self._baselines[case] = baseline
        self._past[run.key] = run, baseline
        return baseline.judge(run)

    @property
    def paths(self) -> Paths:
        likely = [upstream.INFERENCE, upstream.backend_files(self.settings.backend)]
        if isinstance(model := self.resources.model, ModelFile):
            likely.append(upstream.architecture_file(model.architecture))
        else:
            likely.append(upstream.CONVERTER)
        return Paths(likely, [upstream.LIBRARY, upstream.backend_files("cpu")])

    # Judging

    def can_judge(self, seen: Observation) -> bool:
        return seen.was_tried or seen.outcome == Outcome.LOAD_ERROR

    def _baseline_of(self, seen: Observation) -> "Baseline":
        _, baseline = self._past[seen.probe]
        assert baseline
        return baseline

    def is_slight(self, one: Observation, other: Observation) -> bool:
        if not one.inference or not other.inference or one.ids != other.ids:
            return False
        groups = self._baseline_of(one).groups
        return groups.is_slight(one.inference.bits, other.inference.bits, one.inference.allowance)

    def is_beside_the_point(self, seen: Observation, bad: Observation) -> bool:
        if not seen.inference or not bad.inference:
            return False
        groups = self._baseline_of(seen).groups
        return groups.is_minor(seen.inference.bits, bad.inference.bits, bad.inference.allowance)

    def repeats(self, case: Case | None, sides: Sequence[Observation]) -> Repeats:
        return Repeats(ROUNDS_AGAINST_LUCK)  # a race between threads or on a GPU comes and goes

    # Telling

    def scope(self, cases: int, closely: bool) -> str:
        count, inputs = models.to_generate(self.settings), counted(cases, "input")
        if any(not baseline.script.generated for baseline in self._baselines.values()):
            watched, unwatched = f"the embedding of {inputs}", "other inputs"
        else:
            watched = f"the logits for {inputs} and {count} tokens after, in a batch and one by one"
            unwatched = "other inputs, later tokens, sampling, stop tokens, chat templates"
        return (
            f"watched: the tokenization and {watched}; not watched: {unwatched}, several sequences"
            " at once, the programs' own default settings, and speed"
        )

    def advice(self, good: Probe) -> list[str]:
        ideas = [
            "try the report's own prompt and settings (--param), or more tokens (--param"
            " n_predict=256), for a fault that needs them"
        ]
        if self.settings.tolerance is None:
            ideas.append("if the model is quantised, try its f16, in which rounding hides far less")
            ideas.append(
                "where there is rounding, try --tolerance 0 to find the commit that brings it"
            )
        if good.level in SHORTCUTS:
            ideas.append("try --full, for a fault that needs the optimiser outside the backend")
        return ideas

    def rounding(self, one: Probe, other: Probe) -> str | None:
        found = [seen.inference for seen in other.results if seen.inference]
        if not (inexact := [inference for inference in found if not inference.is_identical]):
            return None
        most = max(inexact, key=_share_of_allowance)
        return (
            f"The endpoints differ only by rounding: their divergence is {most.divergence:.2g}, and"
            f" the allowance is {view.allowance_of(most)}."
        )

    def departure(self, change: Change) -> Departure | None:
        from llama_bisect.oracles.output.departure import find_departure

        before, after = change.before, change.after
        if not before.probe or not after.probe or _only_tokenization_differs(before, after):
            return None
        (old, one), (new, other) = self._past[before.probe], self._past[after.probe]
        baseline = one or other
        assert baseline
        if before.inference and after.inference:
            by_path = baseline.by_path(before.inference.bits, after.inference.bits)
            # A fault in the prompt's batch spoils the steps too, so the batch comes first.
            is_in_batch = by_path[BATCH] > max(by_path.values()) / 2
            path = BATCH if is_in_batch else max(by_path, key=by_path.__getitem__)
        else:
            path = (old.answer.not_finite or new.answer.not_finite)[0]
        is_exact = self.settings.tolerance == 0
        return find_departure(self._runs, old, new, baseline.script, path, is_exact)

    def options(self, case: Case) -> list[str]:
        words = ["--watch", self.name]
        if self.settings.tolerance is not None:
            words += ["--tolerance", f"{self.settings.tolerance:g}"]
        for name, value in self.settings.params.items():
            words += ["--param", f"{name}={str(value).lower()}"]
        return [*words, *case_options(case)]

    def upstream_command(self, case: Case) -> str:
        if not (baseline := self._baselines.get(case)):
            return ""
        model = str(self.settings.model or "CONVERTED.gguf")
        return upstream_command(model, case, baseline.task, len(baseline.script.prompt))

    @staticmethod
    def plots(result: Bisection) -> Iterator[Block]:
        return view.divergence_by_revision(result)

    @staticmethod
    def show(case: Case, sides: Sides) -> Iterator[Block]:
        return view.outputs(case, sides)


def _share_of_allowance(inference: Inference) -> float:
    return inference.divergence / inference.allowance if inference.allowance else 0


def _only_tokenization_differs(one: Observation, other: Observation) -> bool:
    return bool(one.inference and other.inference and one.inference.group == other.inference.group)
