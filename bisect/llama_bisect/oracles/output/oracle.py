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
from llama_bisect.oracles.output.reproduction import upstream_command
from llama_bisect.oracles.output.rounding import measure_rounding
from llama_bisect.oracles.output.running import Run, Runs, WrongInput, threads_on
from llama_bisect.oracles.output.tasks import BATCH, Task
from llama_build import Build, InputError, upstream

_DEFAULT_PROMPT = "Once upon a time, in a land far away, there lived a young engineer who"
_LONGEST_PROMPT = 1 << 20
_ALL_LAYERS = 999
_RUN: Key[Run] = Key("run")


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
            baseline = job.baselines[case].get(_RUN) if case in job.baselines else None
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
                run = self._against(baseline or run, run)
            results.append(run)
        return Probe(tuple(results), build.level, is_recalled=is_recalled)

    def _task(self, build: Build, model: ModelFile, case: Case) -> Task:
        cores = self.resources.provider.run_beside(build, partial(threads_on, self.resources.host))
        layers = 0 if build.backend == "cpu" else _ALL_LAYERS
        defaults = {"n_gpu_layers": layers, "n_threads": cores, "n_threads_batch": cores}
        return models.task_for(case, model, self.settings, defaults)

    def _against(self, baseline: Run, run: Run) -> Observation:
        answer = run.answer
        if answer.not_finite:
            return Observation(Outcome.NAN, {_RUN: run}, detail=" and ".join(answer.not_finite))
        rounding, allowance = None, self.settings.tolerance
        if allowance is None:
            rope_base = models.rope_base(baseline.model, self.settings)
            rounding = measure_rounding(self.runs, baseline, run.build.backend, rope_base)
            allowance = MARGIN * rounding
        apart = divergences(baseline.numbers, run.numbers)
        steps = tuple(tuple(Candidate(*token) for token in step) for step in answer.steps)
        against = baseline.numbers, baseline.name, apart, allowance, rounding
        inference = Inference(run.numbers, *against, steps, answer.vector)
        values: dict[Key[Any], Any] = {LOGITS: inference, IDS: answer.ids, _RUN: run}
        values[Key(PIECES.name)] = answer.pieces  # they are shown here, and --watch tokens compares
        return Observation(Outcome.OK, values, summary=inference.summary)

    def describe(self, reached: frozenset[str] | None) -> Description:
        likely = [upstream.INFERENCE, upstream.backend_files(self.settings.backend)]
        if isinstance(model := self.resources.model, ModelFile):
            likely.append(upstream.architecture_file(model.architecture))
        else:
            likely.append(upstream.CONVERTER)
        advice = "try the report's own prompt and settings (--param)"
        if self.settings.tolerance is None:
            advice += ", an f16 model, in which rounding hides far less, or --tolerance 0"
        return Description(
            topic="generated text",
            watched="the prompt's ids, and its embedding or the logits for it and for"
            f" {models.to_generate(self.settings)} more tokens, in a batch and one by one",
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
        model, run = str(self.settings.model or "CONVERTED.gguf"), seen.get(_RUN)
        theirs = run and upstream_command(model, case, run.task, len(run.answer.script.prompt))
        return [*words, *case_options(case)], theirs or ""

    def departure(self, before: Observation, after: Observation) -> Departure | None:
        from llama_bisect.oracles.output.departure import find_departure

        old, new = before.get(_RUN), after.get(_RUN)
        if not old or not new or (before.ids != after.ids and before.agrees(after, LOGITS)):
            return None
        if before.ok and after.ok:
            by_path = divergences(old.numbers, new.numbers)
            # A fault in the prompt's batch spoils the steps too, so the batch comes first.
            is_in_batch = by_path[BATCH] > max(by_path.values()) / 2
            path = BATCH if is_in_batch else max(by_path, key=by_path.__getitem__)
        else:
            path = (old.answer.not_finite or new.answer.not_finite)[0]
        return find_departure(self.runs, old, new, path, is_exact=self.settings.tolerance == 0)
