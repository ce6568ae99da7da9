"""The logits and generated tokens, or the embedding, that a revision makes of each case."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from llama_bisect.aspects import IDS, OWN_LOG, PIECES, Aspect, Key
from llama_bisect.inputs.cases import Case
from llama_bisect.inputs.metric import Metric
from llama_bisect.inputs.model import ModelFile
from llama_bisect.inputs.random_model import RandomModel
from llama_bisect.observations import Departure, Job, Needs, Observation, Outcome, Probe
from llama_bisect.oracles import WORKLOADS
from llama_bisect.oracles.base import Clue, Description, Oracle, case_options
from llama_bisect.oracles.output import models
from llama_bisect.oracles.output.logits import LOGITS, MARGIN, Candidate, Inference, divergences
from llama_bisect.oracles.output.operations.findings import FUSED, OPERATIONS, Operations
from llama_bisect.oracles.output.planning import Planner, tell_the_cost
from llama_bisect.oracles.output.reproduction import upstream_command
from llama_bisect.oracles.output.rounding import UnknownRounding, rounding_between
from llama_bisect.oracles.output.running import Run, Runs, WrongInput
from llama_bisect.oracles.output.workloads import LONG, LONG_IDS, SHORT
from llama_bisect.quoting import listed
from llama_bisect.resources import Resources
from llama_build import Build, InputError, upstream

_DEFAULT_PROMPT = "Once upon a time, in a land far away, there lived a young engineer who"
_LONGEST_PROMPT = 1 << 20
_MOST_NAMED = 6
RUN: Key[Run] = Key("run")


class OutputOracle(Oracle):
    """Every revision is fed the ids of the job's baseline. A job without one makes them."""

    needs_weights = True
    runs_alone = True
    checks_itself = False

    def __init__(
        self, resources: Resources, ends: Sequence[Job] = (), metric: Metric | None = None
    ) -> None:
        super().__init__(resources, ends, metric)
        self.runs, self._planner = Runs(resources), Planner(resources)

    def cases(self, given: Sequence[Case]) -> list[Case]:
        if self.settings.reference:
            raise InputError("--reference is a tokenizer, so it cannot judge --watch output")
        for case in given:
            if case.ids is not None:
                raise InputError("expected ids cannot judge --watch output: a good revision does")
            if len(case.text) > _LONGEST_PROMPT:
                raise InputError("a prompt for --watch output is larger than the limit of 1 MiB")
        models.to_generate(self.settings)
        if lora := self.settings.params.get("lora"):
            self._planner.open_lora(str(lora))
        if isinstance(model := self.resources.model, ModelFile):
            models.require_weights(model, self.settings.model)
        prompts = map(self.resources.rendered, given or self.resources.complete(_DEFAULT_PROMPT))
        if given and SHORT not in self._workloads:
            raise InputError("only the workload short takes an input: add --workload short")
        cases = [replace(case, workload=SHORT) for case in prompts if SHORT in self._workloads]
        others = [name for name in self._workloads if name != SHORT]
        return cases + self.resources.complete(Case(b"", name=it, workload=it) for it in others)

    @property
    def _workloads(self) -> list[str]:
        wanted = self.settings.workloads or ([SHORT] if self.metric else WORKLOADS)
        return [name for name in WORKLOADS if name in wanted]

    def needs(self, job: Job) -> Needs:
        if isinstance(wanted := self.resources.model, RandomModel):
            names = {case.model.architecture for case in job.cases if case.model}
            architecture = names.pop() if len(names) == 1 else wanted.architecture
            reached = upstream.QUANTISING if wanted.type and not job.cases else frozenset()
            return Needs(architecture=architecture, inference=True, reached=reached)
        model, notes = self.resources.model_for(job)
        return Needs(model=model, architecture=model.architecture, inference=True, notes=notes)

    def observe(self, build: Build, job: Job, needs: Needs) -> Probe:
        def observe(case: Case) -> tuple[Observation, bool]:
            model = case.model or needs.model
            assert model
            return self._observe(build, job, model, case)

        if needs.model:
            observed = list(map(observe, job.cases))
        else:  # a random model is too small to keep several cores busy
            observed = self.resources.host.each(observe, job.cases, tidily=True)
        results = [seen for seen, _ in observed]
        recalled = {at for at, (_, is_recalled) in enumerate(observed) if is_recalled}
        notes = _without_operations(job.cases, results)
        for case, seen in zip(job.cases, results, strict=True):
            if case.workload == LONG and seen.ok and (model := case.model or needs.model):
                task = self._planner.task(build, model, case, job)
                if task.to_generate and task.length < LONG_IDS:
                    notes.append(f"the context holds only {task.length} ids of the workload long")
        return Probe(tuple(results), build.level, tuple(dict.fromkeys(notes)), recalled=recalled)

    def _observe(
        self, build: Build, job: Job, model: ModelFile, case: Case
    ) -> tuple[Observation, bool]:
        """The observation, and whether it may have come from the cache."""
        task = replace(
            self._planner.task(build, model, case, job), checks_itself=self.checks_itself
        )
        if reason := models.why_it_cannot_run(task):
            return Observation(Outcome.UNSUPPORTED, detail=reason), False
        baseline = job.baselines[case].get(RUN) if case in job.baselines else None
        if baseline:
            task = replace(
                task, script=baseline.answer.script, to_generate=baseline.task.to_generate
            )
        if baseline and job.until is not None:
            run_so_far = replace(baseline, build=build, model=model, task=task)
            return self._observe_short(job, baseline, run_so_far), not job.is_repeat
        try:
            run = self.runs.run(build, model, task, job.is_repeat, self.metric)
        except WrongInput as error:
            if not job.baselines:
                raise InputError(str(error)) from None
            run = Observation(Outcome.UNSUPPORTED, detail=str(error))
        if isinstance(run, Observation):
            if case.model and upstream.UNKNOWN_ARCHITECTURE.search(run.detail):
                detail = f"{job.name} lacks the architecture"
                run = Observation(Outcome.UNSUPPORTED, detail=detail)
            return run, not job.is_repeat
        if case == job.cases[0] and not (job.baselines or job.is_repeat or case.model):
            tell_the_cost(run, job.cases[1:])
        run = replace(run, name=job.name)
        if paths := run.answer.not_finite:
            values: dict[Key[Any], Any] = {RUN: run, OWN_LOG: run.log}
            return Observation(Outcome.NAN, values, detail=" and ".join(paths)), run.is_recalled
        try:
            return self._judged(case, baseline or run, run, job.is_repeat), run.is_recalled
        except UnknownRounding as error:
            if not case.is_optional:
                raise
            return Observation(Outcome.UNSUPPORTED, detail=str(error)), run.is_recalled

    def _observe_short(self, job: Job, baseline: Run, run: Run) -> Observation:
        compared = self.runs.compare(baseline, run, job.is_repeat, until=job.until)
        if isinstance(compared, Observation):
            return compared
        summary = compared.findings[0].statement() if compared.findings else "no fault up to there"
        return Observation(Outcome.OK, {OPERATIONS: compared}, summary=summary)

    def _allowance(self, baseline: Run, run: Run) -> tuple[float, float | None]:
        """It comes with the model's own rounding, unless the user has given a tolerance."""
        if self.settings.tolerance is not None:
            return self.settings.tolerance, None
        rounding = rounding_between(
            self.runs, baseline, run, models.rope_base(run.model, self.settings)
        )
        return MARGIN * rounding, rounding

    def _judged(self, case: Case, baseline: Run, run: Run, is_repeat: bool) -> Observation:
        answer, is_needless = run.answer, case.is_optional and run.numbers == baseline.numbers
        allowance, rounding = (0.0, 0.0) if is_needless else self._allowance(baseline, run)
        apart = divergences(baseline.numbers, run.numbers)
        steps = tuple(tuple(Candidate(*token) for token in step) for step in answer.steps)
        against = baseline.numbers, baseline.name, apart, allowance, rounding
        inference = Inference(run.numbers, *against, steps, answer.vector)
        if self.settings.tolerance is None:
            compared = self._operations(baseline, run, is_repeat)
            if isinstance(compared, Operations):
                inference = replace(inference, operations=compared)
            else:
                inference = replace(
                    inference, why_no_operations=compared.detail or compared.summary
                )
        values: dict[Key[Any], Any] = {LOGITS: inference, RUN: run, OWN_LOG: run.log}
        if run.task.workload == SHORT:  # pieces are shown here, and --watch tokens compares them
            values |= {IDS: answer.ids, Key(PIECES.name): answer.pieces}
        if inference.operations:
            values[OPERATIONS] = inference.operations
        return Observation(Outcome.OK, values, summary=inference.summary)

    def _operations(self, baseline: Run, run: Run, is_repeat: bool) -> Operations | Observation:
        if run.numbers == baseline.numbers:  # a difference that outlives its block would show here
            return Operations()
        compared = self.runs.compare(baseline, run, is_repeat)
        if isinstance(compared, Operations) and any(
            finding.tensor.operation == FUSED for finding in compared.findings
        ):
            own = self.runs.compare(baseline, baseline)  # it may have the same fault of fusion
            if isinstance(own, Operations):
                return replace(compared, findings=tuple(compared.not_in(own)))
        return compared

    def describe(self, reached: frozenset[str] | None) -> Description:
        kernels = upstream.backend_files(self.settings.backend)
        likely = [upstream.INFERENCE, kernels]
        if isinstance(model := self.resources.model, ModelFile | RandomModel):
            likely.append(upstream.architecture_file(model.architecture))
            grafted = [upstream.graph_files(model.architecture), kernels, upstream.AROUND_THE_GRAPH]
        else:
            likely.append(upstream.CONVERTER)
            grafted = []
        advice = "try the report's own prompt and settings (--param)"
        operations = ", and each operation on the way" if self.settings.tolerance is None else ""
        return Description(
            topic="generated text",
            watched=f"the prompt's ids, and the model's logits or embeddings{operations}",
            unwatched=[
                *(f"the workload {name}" for name in WORKLOADS if name not in self._workloads),
                *("other inputs", "later tokens", "sampling", "stop tokens", "chat templates"),
                "the programs' own defaults",
            ],
            advice=advice,
            if_unstable="If that is only noise, raise --tolerance.",
            likely=likely,
            related=[upstream.LIBRARY, upstream.backend_files("cpu")],
            grafted=grafted,
            seconds=20,
        )

    def reproduce(self, case: Case, seen: Observation) -> tuple[list[str], str]:
        words = []
        if self.settings.tolerance is not None:
            words += ["--tolerance", f"{self.settings.tolerance:g}"]
        for name, value in self.settings.params.items():
            text = str(value).lower() if isinstance(value, bool) else value
            words += ["--param", f"{name}={text}"]
        words += ["--workload", case.workload]
        if case.workload != SHORT:
            return words, ""
        model, run = str(self.settings.model or "CONVERTED.gguf"), seen.get(RUN)
        model = str(case.model.path) if case.model else model
        theirs = run and upstream_command(model, case, run.task, len(run.answer.script.prompt))
        return [*words, *case_options(case)], theirs or ""

    def clue(self, aspect: Aspect[Any], before: Observation, after: Observation) -> Clue | None:
        old, new, run = before.get(OPERATIONS), after.get(OPERATIONS), before.get(RUN)
        if not (old and new and run) or aspect not in (LOGITS, OPERATIONS) or self.settings.convert:
            return None
        faults = new.not_in(old) or old.not_in(new)
        alike = [it for it in faults if it.places == faults[0].places]  # in a batch and singly
        fault = min(alike, key=lambda it: it.index, default=None)
        if not fault or fault.twin is None or fault.tensor.operation == FUSED:
            return None
        operation, backend = fault.tensor.operation, self.settings.backend
        files = [upstream.kernel_files(backend, operation), upstream.backend_files(backend)]
        if fault.changes or fault.rewritten:
            files = [upstream.graph_files(run.model.architecture), upstream.AROUND_THE_GRAPH]
        return Clue(f"{operation} of {fault.tensor.name}", files, fault.twin, OPERATIONS)

    def departure(self, before: Observation, after: Observation) -> Departure | None:
        from llama_bisect.oracles.output.departure import find_departure

        old, new = before.get(RUN), after.get(RUN)
        if not old or not new:
            return None
        are_alike = all(before.agrees(after, it) is not False for it in (LOGITS, OPERATIONS))
        if before.ids != after.ids and before.ok and after.ok and are_alike:
            return None
        return find_departure(self.runs, old, new)


def _without_operations(cases: Sequence[Case], results: Sequence[Observation]) -> list[str]:
    """One note for all the cases whose operations could not be compared."""
    blind = [
        (case.name or case.workload, inference)
        for case, seen in zip(cases, results, strict=True)
        if (inference := seen.get(LOGITS)) and inference.why_no_operations
    ]
    if not blind:
        return []
    names, first = list(dict.fromkeys(name for name, _ in blind)), blind[0][1]
    where = "" if len(blind) == len(results) else f" in {listed(names, _MOST_NAMED)}"
    return [
        f"the operations were not compared{where} ({first.why_no_operations}), so a fault shows"
        f" only if it moves the output by more than the allowance of {first.allowance:.2g}"
    ]
