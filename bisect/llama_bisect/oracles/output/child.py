"""The child that runs a model. It writes one record, and its numbers into `numbers/`."""

import os
import time
from collections.abc import Callable, Sequence

import numpy as np

from llama_bindings import Tensor, Tokenizer
from llama_bindings.model import Floats
from llama_bisect.oracles.output.divergence import log_probabilities
from llama_bisect.oracles.output.opening import (
    NUMBERS,
    digest_of_numbers,
    open_model,
    serve_a_model,
)
from llama_bisect.oracles.output.operations.bounds import FLOATS
from llama_bisect.oracles.output.operations.graph import PRODUCTS, outermost_axis
from llama_bisect.oracles.output.tasks import BATCH, STEPS, Answer, Script, Task
from llama_build.system.limits import peak_bytes

_PROMPT_ROWS = 32  # a row of logits can take a megabyte, so only a prompt's end is kept
_CANDIDATES = 5
_SHOWN = 6  # of an embedding's numbers
_AT_ONCE = 16 << 20  # bytes; the scores of attention can take gigabytes
# Rounding now and then flips a choice of experts. This much makes sure that the measured one does.
_ROUTER_NOISE = 2**-4


def _is_product(tensor: Tensor) -> bool:
    return tensor.operation in PRODUCTS and tensor.type == "f32"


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
        self._random = np.random.default_rng(0)
        prompt = task.script.prompt if task.script else self._ids
        hook = self._add_noise if task.noise else None
        self._model = open_model(task, prompt, model_path, library, hook, _is_product)

    def _add_noise(self, tensor: Tensor) -> None:
        noise, weight = self._task.noise, tensor.sources[0]
        assert noise and weight
        size = noise.with_floats if weight.type in FLOATS else noise.with_quantised
        size = _ROUTER_NOISE if "ffn_gate_inp." in weight.name else size
        axis = outermost_axis(tensor.shape)
        extent, step = tensor.shape[axis], max(1, _AT_ONCE // max(1, tensor.strides[axis]))
        for start in range(0, extent, step):
            part = tensor.part(start, min(step, extent - start), axis)
            errors = 2 * self._random.random(part.shape, np.float32) - 1
            part.write(part.read() * (1 + size * errors))

    def _begin(self, prompt: Sequence[int]) -> tuple[int, ...]:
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
        numbers: dict[str, Floats] = {}
        start = time.perf_counter()
        if STEPS in paths and task.script:
            numbers[STEPS] = self._follow(script)
        elif STEPS in paths:
            numbers[STEPS] = self._generate(self._ids)
            script = Script(self._ids, tuple(map(int, numbers[STEPS].argmax(axis=1))))
        numbers[BATCH] = self._in_a_batch(script)
        seconds, peak = time.perf_counter() - start, peak_bytes(os.getpid())

        # A model may rule a token out with minus infinity.
        not_finite = tuple(path for path in paths if not np.isfinite(numbers[path].max(1)).all())
        is_plain = not (task.noise or task.rope_base or not_finite)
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
        NUMBERS.mkdir()
        for path, rows in numbers.items():
            np.save(NUMBERS / f"{path}.npy", rows)
        return digest_of_numbers()


if __name__ == "__main__":
    serve_a_model(lambda it: _Run(it["task"], it["model"], it["library"]).answer())
