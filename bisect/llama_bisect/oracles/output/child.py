"""The child that runs a model. It writes one record, and its numbers into `numbers/`."""

import os
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from llama_bindings import Model, Tokenizer, UnsupportedError
from llama_bindings.model import Floats
from llama_bisect.oracles.output import divergence, workloads
from llama_bisect.oracles.output.noise import Disturbing, is_disturbed
from llama_bisect.oracles.output.opening import (
    NUMBERS,
    open_model,
    outputs_of,
    serve_a_model,
)
from llama_bisect.oracles.output.steps import Batch, Ids, Step, histories
from llama_bisect.oracles.output.tasks import ALL_STEPS, BATCH, STEPS, Answer, Script, Task
from llama_build.system.limits import peak_bytes

_PROMPT_ROWS = 32  # a row of logits can take a megabyte, so only a prompt's end is kept
_CANDIDATES = 5
_SHOWN = 6  # of an embedding's numbers


class _Run:
    _model: Model

    def __init__(self, task: Task, model_path: str, library: str) -> None:
        self._task, self._paths = task, (model_path, library)

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return Tokenizer(*self._paths, overrides=self._task.overrides)

    @cached_property
    def _ids(self) -> Ids:
        task = self._task
        parse_special = None if task.parse_special else False
        return tuple(
            self._tokenizer.encode(
                task.text, add_special=task.add_special, parse_special=parse_special
            )
        )

    def _open(self, prompt: Sequence[int]) -> Model:
        noise = self._task.noise
        hook = Disturbing(noise, lambda: max(self._model.positions)) if noise else None
        return open_model(self._task, prompt, *self._paths, hook, is_disturbed)

    def _require_a_cache(self) -> None:
        if not self._model.keeps_a_cache:
            raise UnsupportedError("the model keeps no cache")

    def _answer(self, script: Script, numbers: dict[str, Floats], start: float) -> Answer:
        seconds, peak = time.perf_counter() - start, peak_bytes(os.getpid())
        for path, rows in numbers.items():
            np.save(NUMBERS / f"{path}.npy", rows)
        paths = tuple(sorted(numbers))
        # A model may rule a token out with minus infinity.
        not_finite = tuple(path for path in paths if not np.isfinite(numbers[path].max(1)).all())
        return Answer(script, paths, not_finite, seconds, peak)


class _Prompt(_Run):
    """The workload `short`: the user's prompt, and what the baseline generates from it."""

    def _begin(self, prompt: Sequence[int]) -> Ids:
        """Start a new sequence, and return the ids that the generated ones follow."""
        self._model.reset()
        return (self._model.encode(prompt),) if self._model.is_encoder_decoder else tuple(prompt)

    def _in_a_batch(self, script: Script) -> Floats:
        if not self._task.to_generate:
            return np.atleast_2d(self._model.embed(script.prompt))
        ids = self._begin(script.prompt) + script.generated[:-1]
        return self._model.evaluate(ids, last=_PROMPT_ROWS + len(script.generated))

    def _stepwise(self, prompt: Sequence[int], choose: Callable[[list[Floats]], int]) -> Floats:
        """The logits from which each generated token is chosen."""
        rows = [self._model.evaluate(self._begin(prompt), last=1)[0]]
        while len(rows) < self._task.to_generate:
            rows.append(self._model.evaluate([choose(rows)])[0])
        return np.stack(rows)

    def _generate(self, prompt: Sequence[int]) -> Floats:
        return self._stepwise(prompt, lambda rows: int(rows[-1].argmax()))

    def _follow(self, script: Script) -> Floats:
        return self._stepwise(script.prompt, lambda rows: script.generated[len(rows) - 1])

    def _candidates(self, logits: Floats) -> tuple[tuple[int, bytes, float], ...]:
        chances = np.exp(divergence.log_probabilities(logits))
        likeliest = map(int, np.argsort(-logits, kind="stable")[:_CANDIDATES])
        return tuple((id_, self._tokenizer.piece(id_), float(chances[id_])) for id_ in likeliest)

    def _own_generation(self, script: Script, followed: Floats) -> Floats:
        takes_the_same = tuple(followed.argmax(axis=1)) == script.generated
        if takes_the_same and self._ids == script.prompt:
            return followed
        has_room = 0 < len(self._ids) <= self._model.context_size - self._task.to_generate
        return self._generate(self._ids) if has_room else followed[:0]

    def answer(self) -> Answer:
        task, ids = self._task, self._ids
        if task.checks_itself and not task.to_generate:
            raise UnsupportedError("an embedding of one text has nothing to be held against")
        script, numbers = task.script or Script(ids), dict[str, Floats]()
        self._model = self._open(script.prompt)
        if task.checks_itself:
            self._require_a_cache()
        start = time.perf_counter()
        if task.to_generate and task.script:
            numbers[STEPS] = self._follow(script)
        elif task.to_generate:
            numbers[STEPS] = self._generate(ids)
            script = Script(ids, tuple(map(int, numbers[STEPS].argmax(axis=1))))
        start_of_the_batch = time.perf_counter()
        numbers[BATCH] = self._in_a_batch(script)
        pace = (time.perf_counter() - start_of_the_batch) / len(script.prompt + script.generated)
        answer = self._answer(script, numbers, start)
        pieces = tuple(self._tokenizer.pieces(ids))
        answer = replace(answer, ids=ids, pieces=pieces, seconds_for_an_id=pace)
        if task.noise or task.rope_base or answer.not_finite:
            return answer
        if not task.to_generate:
            return replace(answer, vector=tuple(map(float, numbers[BATCH][0, :_SHOWN])))
        if task.checks_itself:
            in_a_batch = numbers[BATCH][-len(script.generated) :]
            return replace(answer, inconsistency=divergence.of_logits(in_a_batch, numbers[STEPS]))
        own = self._own_generation(script, numbers[STEPS])
        steps = tuple(self._candidates(row) for row in own if np.isfinite(row.max()))
        return replace(answer, steps=steps)


class _Workload(_Run):
    def _plan(self) -> Script:
        task = self._task
        if self._model.is_encoder_decoder:
            raise UnsupportedError("the model has an encoder and a decoder")
        if task.to_generate:
            self._require_a_cache()
        steps = workloads.steps_of(task.workload, self._ids, task.length, self._can_truncate())
        return Script((), steps=tuple(steps if task.to_generate else steps[:1]))

    def _can_truncate(self) -> bool:
        if self._task.workload != "reuse":
            return False
        self._model.evaluate(self._ids[:12], last=1)
        try:
            self._model.truncate(5)
        except UnsupportedError:
            return False
        finally:
            self._model.reset()
        return True

    def _run(self, steps: Sequence[Step]) -> Floats:
        rows = []
        for step in steps:
            if isinstance(step, Batch):
                rows.append(outputs_of(self._model, self._task, step.ids, step.last))
            else:
                step.apply(self._model)
        return np.concatenate(rows)

    def _alone(self, wanted: Sequence[Ids]) -> Floats:
        """The last output of each of these, in a new context and with batches cut elsewhere."""
        rows: dict[Ids, Floats] = {}
        for ids in sorted(wanted, key=len, reverse=True):
            if ids not in rows:
                start = min(len(it) for it in wanted if ids[: len(it)] == it) - 1
                self._model.reset()
                self._model.evaluate(ids[: start // 3], last=0)
                logits = self._model.evaluate(ids[start // 3 :], last=len(ids) - start)
                rows |= {ids[:end]: row for end, row in enumerate(logits, start + 1)}
        return np.stack([rows[ids] for ids in wanted])

    def _inconsistency(self, steps: Sequence[Step], outputs: Floats) -> float:
        if self._task.to_generate:
            return divergence.of_logits(self._alone(histories(steps)), outputs)
        [batch] = steps
        assert isinstance(batch, Batch)
        if len(batch.ids) == 1:
            raise UnsupportedError("an embedding of one text has nothing to be held against")
        alone = self._run([Batch({0: ids}, batch.last) for ids in batch.ids.values()])
        return divergence.of_vectors(alone, outputs)

    def answer(self) -> Answer:
        task, self._model = self._task, self._open(())
        script, start = task.script or self._plan(), time.perf_counter()
        outputs = self._run(script.steps)
        answer = self._answer(script, {ALL_STEPS: outputs}, start)
        if task.checks_itself and not answer.not_finite:
            return replace(answer, inconsistency=self._inconsistency(script.steps, outputs))
        return answer


def _answer(request: dict[str, Any]) -> Answer:
    kind = _Prompt if request["task"].workload == workloads.SHORT else _Workload
    return kind(request["task"], request["model"], request["library"]).answer()


if __name__ == "__main__":
    serve_a_model(_answer)
