"""The child that runs a model. It writes one record, and its numbers into `numbers/`."""

import hashlib
import logging
import os
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from llama_bindings import LlamaError, Model, ParameterError, Tensor, Tokenizer
from llama_bindings.model import Floats
from llama_bisect.inputs.settings import Value
from llama_bisect.oracles.child import emit, emit_error, serve
from llama_bisect.oracles.output.divergence import log_probabilities
from llama_bisect.oracles.output.tasks import BATCH, STEPS, Answer, Script, Task, context_size
from llama_bisect.oracles.output.traces import Recorder, add_noise, is_product
from llama_build.system.limits import confine, end_after, peak_bytes

_NUMBERS = Path("numbers")
_PROMPT_ROWS = 32  # a row of logits can take a megabyte, so only a prompt's end is kept
_CANDIDATES = 5
_SHOWN = 6  # of an embedding's numbers
# Spread over the sequence, it turns the last id by about as much as half precision errs.
_ROPE_NUDGE = 0.02


class _Run:
    def __init__(self, task: Task, model_path: str, library: str) -> None:
        self._task = task
        self._tokenizer = Tokenizer(model_path, library, overrides=task.overrides)
        self._ids = tuple(
            self._tokenizer.encode(
                task.text,
                add_special=task.add_special,
                parse_special=None if task.parse_special else False,
            )
        )
        self._prompt = task.script.prompt if task.script else self._ids
        self._recorder = Recorder(task.trace.only_layers) if task.trace else None
        self._random = np.random.default_rng(0)
        is_hooked = bool(task.noise or task.trace)
        self._model = Model(
            model_path,
            library,
            overrides=task.overrides,
            params=self._params(),
            hook=self._see if is_hooked else None,
            hook_filter=self._wants,
        )

    def _params(self) -> dict[str, Value]:
        task = self._task
        length = len(self._prompt) + task.to_generate
        if not self._prompt:
            raise ParameterError("the prompt has no tokens")
        if task.longest and length > task.longest:
            raise ParameterError(
                f"the prompt has {len(self._prompt)} tokens, and with {task.to_generate} to"
                f" generate that is more than the model's context of {task.longest}"
            )
        params: dict[str, Value] = {"n_ctx": context_size(length), **task.params}
        if task.rope_base:
            params["rope_freq_base"] = task.rope_base * (1 + _ROPE_NUDGE / length)
        return params

    def _wants(self, tensor: Tensor) -> bool:
        if self._task.noise and is_product(tensor):
            return True
        return bool(self._recorder and self._recorder.wants(tensor))

    def _see(self, tensor: Tensor) -> None:
        if self._task.noise and is_product(tensor):
            add_noise(tensor, self._task.noise, self._random)
        if self._recorder and self._recorder.wants(tensor):
            self._recorder.record(tensor)

    def _evaluate(self, ids: Sequence[int], last: int, path: str | None) -> Floats:
        if self._recorder and self._task.trace:
            self._recorder.start_graph(is_recorded=path == self._task.trace.path)
        if not self._task.to_generate:
            return np.atleast_2d(self._model.embed(ids))
        return self._model.evaluate(ids, last=last)

    def _in_a_batch(self, script: Script) -> Floats:
        self._model.reset()
        ids = script.prompt + script.generated[:-1]
        return self._evaluate(ids, _PROMPT_ROWS + len(script.generated), BATCH)

    def _stepwise(self, prompt: Sequence[int], choose: Callable[[list[Floats]], int]) -> Floats:
        """The logits from which each generated token is chosen."""
        self._model.reset()
        rows = [self._evaluate(prompt, 1, None)[0]]
        while len(rows) < self._task.to_generate:
            rows.append(self._evaluate([choose(rows)], 1, STEPS)[0])
        return np.stack(rows)

    def _generate(self, prompt: Sequence[int]) -> Floats:
        return self._stepwise(prompt, lambda rows: int(rows[-1].argmax()))

    def _follow(self, script: Script) -> Floats:
        return self._stepwise(script.prompt, lambda rows: script.generated[len(rows) - 1])

    def _candidates(self, logits: Floats) -> tuple[tuple[int, bytes, float], ...]:
        chances = np.exp(log_probabilities(logits))
        likeliest = map(int, np.argsort(-logits, kind="stable")[:_CANDIDATES])
        return tuple((id_, self._tokenizer.piece(id_), float(chances[id_])) for id_ in likeliest)

    def _own_generation(self, script: Script, followed: Floats) -> Floats:
        takes_the_same = tuple(followed.argmax(axis=1)) == script.generated
        if takes_the_same and self._ids == script.prompt:
            return followed
        has_room = 0 < len(self._ids) <= self._model.context_size - self._task.to_generate
        return self._generate(self._ids) if has_room else followed[:0]

    def answer(self) -> Answer:
        task, script = self._task, self._task.script or Script(self._ids)
        paths = (BATCH, STEPS) if task.to_generate else (BATCH,)
        paths = (task.trace.path,) if task.trace else paths
        numbers: dict[str, Floats] = {}
        start = time.perf_counter()
        if STEPS in paths and task.script:
            numbers[STEPS] = self._follow(script)
        elif STEPS in paths:
            numbers[STEPS] = self._generate(self._ids)
            script = Script(self._ids, tuple(map(int, numbers[STEPS].argmax(axis=1))))
        if BATCH in paths:
            numbers[BATCH] = self._in_a_batch(script)
        seconds, peak = time.perf_counter() - start, peak_bytes(os.getpid())

        # A model may rule a token out with minus infinity.
        not_finite = tuple(path for path in paths if not np.isfinite(numbers[path].max(1)).all())
        is_plain = not (task.noise or task.rope_base or task.trace or not_finite)
        own = self._own_generation(script, numbers[STEPS]) if is_plain and STEPS in paths else ()
        return Answer(
            ids=self._ids,
            pieces=tuple(self._tokenizer.pieces(self._ids)),
            script=script,
            steps=tuple(self._candidates(row) for row in own if np.isfinite(row.max())),
            bits=self._save(numbers),
            paths=paths,
            not_finite=not_finite,
            vector=() if task.to_generate else tuple(map(float, numbers[BATCH][0, :_SHOWN])),
            seconds=seconds,
            peak_bytes=peak,
        )

    def _save(self, numbers: dict[str, Floats]) -> str:
        _NUMBERS.mkdir()
        if self._recorder:
            self._recorder.save(_NUMBERS)
        else:
            for path, rows in numbers.items():
                np.save(_NUMBERS / f"{path}.npy", rows)
        total = hashlib.sha256()
        for file in sorted(_NUMBERS.iterdir()):
            total.update(file.read_bytes())
        return total.hexdigest()[:32]


def _main(request: dict[str, Any]) -> None:
    logging.basicConfig(level=logging.DEBUG, format="%(message)s")
    confine(sys.maxsize)
    end_after(request["timeout"])
    try:
        emit("answer", None, _Run(request["task"], request["model"], request["library"]).answer())
    except LlamaError as error:
        emit_error(error)


if __name__ == "__main__":
    serve(_main)
