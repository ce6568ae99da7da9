"""The logits and generated tokens, or the embedding, that a revision makes of each case."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from llama_bisect.aspects import IDS, PIECES, Key
from llama_bisect.inputs.cases import Case
from llama_bisect.inputs.model import ModelFile
from llama_bisect.observations import Departure, Job, Needs, Observation, Outcome, Probe
from llama_bisect.oracles.base import Description, Oracle, case_options
from llama_bisect.oracles.output import models
from llama_bisect.oracles.output.logits import LOGITS, MARGIN, Candidate, Inference, divergences
from llama_bisect.oracles.output.operations.findings import FUSED, OPERATIONS, Operations
from llama_bisect.oracles.output.reproduction import upstream_command
from llama_bisect.oracles.output.rounding import measure_rounding
from llama_bisect.oracles.output.running import Run, Runs, WrongInput, threads_on
from llama_bisect.oracles.output.tasks import Task
from llama_build import Build, InputError, upstream

_DEFAULT_PROMPT = "Once upon a time, in a land far away, there lived a young engineer who"
_LONGEST_PROMPT = 1 << 20
_ALL_LAYERS = 999
RUN: Key[Run] = Key("run")


class OutputOracle(Oracle):
    """Every revision is fed the ids of the job's baseline. A job without one makes them."""

    needs_weights = True
    runs_alone = True

    @cached_property
    def runs(self) -> Runs:
        return Runs(self.resources)

    def cases(self, given: Sequence[Case]) -> list[Case]:
        if self.settings.reference:
            raise InputError("--reference is a tokenizer, so it cannot judge --watch output")
        for case in given:
            if case.ids is not None:
                raise InputError("expected ids cannot judge --watch output: a good revision does")
            if len(case.text) > _LONGEST_PROMPT:
                raise InputError("a prompt for --watch output is larger than the limit of 1 MiB")
        models.to_generate(self.settings)
        if isinstance(model := self.resources.model, ModelFile):
            models.require_weights(model, self.settings.model)
        return [self.resources.rendered(case) for case in given]

    def corpus(self, jobs: Sequence[Job], seed: int) -> list[tuple[Case, float]]:
        return [(case, 1) for case in self.resources.complete(_DEFAULT_PROMPT)]

    def needs(self, job: Job) -> Needs:
        model, notes = self.resources.model_for(job)
        return Needs(model=model, architecture=model.architecture, inference=True, notes=notes)

    def observe(self, build: Build, job: Job, needs: Needs) -> Probe:
        assert needs.model
        results, is_recalled = [], False
        for case in job.cases:
            task = self._task(build, needs.model, case)
            baseline = job.baselines[case].get(RUN) if case in job.baselines else None
            if baseline:
                script = baseline.answer.script
                task = replace(task, script=script, to_generate=len(script.generated))
            try:
                run = self.runs.run(build, needs.model, task, job.is_repeat, self.metric)
            except WrongInput as error:
                if not job.baselines:
                    raise InputError(str(error)) from None
                run = Observation(Outcome.UNSUPPORTED, detail=str(error))
            is_recalled |= isinstance(run, Observation) and not job.is_repeat
            if isinstance(run, Run):
                is_recalled |= run.is_recalled
                run = replace(run, name=job.name)
                run = self._against(baseline or run, run, job.is_repeat)
            results.append(run)
        notes = [
            f"the operations were not compared ({it.why_no_operations}), so a fault shows only if"
            f" it moves the output by more than the allowance of {it.allowance:.2g}"
            for seen in results
            if (it := seen.get(LOGITS)) and it.why_no_operations
        ]
        return Probe(tuple(results), build.level, tuple(notes[:1]), is_recalled=is_recalled)

    def _task(self, build: Build, model: ModelFile, case: Case) -> Task:
        cores = self.resources.provider.run_beside(build, partial(threads_on, self.resources.host))
        layers = 0 if build.backend == "cpu" else _ALL_LAYERS
        defaults = {"n_gpu_layers": layers, "n_threads": cores, "n_threads_batch": cores}
        return models.task_for(case, model, self.settings, defaults)

    def _against(self, baseline: Run, run: Run, is_repeat: bool) -> Observation:
        answer = run.answer
        if answer.not_finite:
            return Observation(Outcome.NAN, {RUN: run}, detail=" and ".join(answer.not_finite))
        rounding, allowance = None, self.settings.tolerance
        if allowance is None:
            rope_base = models.rope_base(baseline.model, self.settings)
            rounding = measure_rounding(self.runs, baseline, run.build.backend, rope_base)
            allowance = MARGIN * rounding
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
        values: dict[Key[Any], Any] = {LOGITS: inference, IDS: answer.ids, RUN: run}
        values[Key(PIECES.name)] = answer.pieces  # they are shown here, and --watch tokens compares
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
        likely = [upstream.INFERENCE, upstream.backend_files(self.settings.backend)]
        if isinstance(model := self.resources.model, ModelFile):
            likely.append(upstream.architecture_file(model.architecture))
        else:
            likely.append(upstream.CONVERTER)
        advice = "try the report's own prompt and settings (--param)"
        operations = ", and each operation on the way" if self.settings.tolerance is None else ""
        return Description(
            topic="generated text",
            watched="the prompt's ids, and its embedding or the logits for it and for"
            f" {models.to_generate(self.settings)} more tokens, in a batch and one by one"
            + operations,
            unwatched=[
                *("other inputs", "later tokens", "sampling", "stop tokens", "chat templates"),
                *("several sequences at once", "a reused cache", "the programs' own defaults"),
            ],
            advice=advice,
            if_unstable="If that is only noise, raise --tolerance.",
            likely=likely,
            related=[upstream.LIBRARY, upstream.backend_files("cpu")],
            seconds=20,
        )

    def reproduce(self, case: Case, seen: Observation) -> tuple[list[str], str]:
        words = []
        if self.settings.tolerance is not None:
            words += ["--tolerance", f"{self.settings.tolerance:g}"]
        for name, value in self.settings.params.items():
            words += ["--param", f"{name}={str(value).lower()}"]
        model, run = str(self.settings.model or "CONVERTED.gguf"), seen.get(RUN)
        theirs = run and upstream_command(model, case, run.task, len(run.answer.script.prompt))
        return [*words, *case_options(case)], theirs or ""

    def departure(self, before: Observation, after: Observation) -> Departure | None:
        from llama_bisect.oracles.output.departure import find_departure

        old, new = before.get(RUN), after.get(RUN)
        if not old or not new:
            return None
        are_alike = all(before.agrees(after, it) is not False for it in (LOGITS, OPERATIONS))
        if before.ids != after.ids and before.ok and after.ok and are_alike:
            return None
        return find_departure(self.runs, old, new)
