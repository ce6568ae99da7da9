"""What the children that run a model share: opening it for a task, and answering."""

import hashlib
import logging
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from threadpoolctl import threadpool_limits

from llama_bindings import LlamaError, Model, ParameterError, Tensor
from llama_bindings.library import open_library
from llama_bindings.model import Floats
from llama_bindings.parameters import Value
from llama_bisect.oracles.child import emit, emit_error, serve
from llama_bisect.oracles.output.steps import Ids
from llama_bisect.oracles.output.tasks import Task, context_size
from llama_bisect.oracles.output.workloads import LONG, SHORT, WORKLOADS
from llama_build.system.limits import confine, end_after

NUMBERS = Path("numbers")
"""The folder for what is too large for an answer."""
# Spread over the sequence, it turns the last id by about as much as half precision errs.
_ROPE_NUDGE = 0.02
# gcc's OpenMP spins 300,000 times before a thread sleeps. If another program takes one core, two
# threads share the next, and a probe is up to 200 times slower. This costs an idle machine nothing.
_SPINS = "1000"


def open_model(
    task: Task,
    prompt: Sequence[int],
    model: str,
    library: str,
    hook: Callable[[Tensor], object] | None,
    hook_filter: Callable[[Tensor], bool],
) -> Model:
    """Only the workload `short` has a `prompt`."""
    length, sequences = task.length, 1
    if task.workload == SHORT:
        length = len(prompt) + task.to_generate
        _require_room(task, prompt)
    else:
        sequences = WORKLOADS[task.workload].sequences
    params: dict[str, Value] = {"n_ctx": sequences * context_size(length)}
    if task.workload == LONG and _has_a_window_cache(library):
        params["swa_full"] = False  # as llama.cpp's programs have it
    params |= task.params | ({"lora": str(task.lora.path)} if task.lora else {})
    if task.rope_base:
        params["rope_freq_base"] = task.rope_base * (1 + _ROPE_NUDGE / length)
    hooks: dict[str, Any] = {"hook": hook, "hook_filter": hook_filter}
    return Model(
        model, library, overrides=task.overrides, params=params, sequences=sequences, **hooks
    )


def _require_room(task: Task, prompt: Sequence[int]) -> None:
    if not prompt:
        raise ParameterError("the prompt has no tokens")
    if task.longest and len(prompt) + task.to_generate > task.longest:
        raise ParameterError(
            f"the prompt has {len(prompt)} tokens, and with {task.to_generate} to"
            f" generate that is more than the model's context of {task.longest}"
        )


def _has_a_window_cache(library: str) -> bool:
    opened = open_library(Path(library), None)
    return opened.has("context_params") and hasattr(opened.bind("context_params")(), "swa_full")


def outputs_of(model: Model, task: Task, ids: Mapping[int, Ids], last: int) -> Floats:
    """The logits or vectors of one batch, for the `last` few ids of each sequence."""
    if task.to_generate:
        return np.concatenate(list(model.evaluate_batch(ids, last=last).values()))
    return np.concatenate([np.atleast_2d(it)[-last:] for it in model.embed_batch(ids.values())])


def _digest_of_numbers() -> str:
    """It is empty if there are none."""
    if not any(NUMBERS.iterdir()):
        return ""
    total = hashlib.sha256()
    for path in sorted(NUMBERS.iterdir()):
        with path.open("rb") as file:
            total.update(hashlib.file_digest(file, "sha256").digest())
    return total.hexdigest()[:32]


def answer_and_end(answer: object) -> NoReturn:
    emit("answer", None, answer, _digest_of_numbers())
    os._exit(0)


def serve_a_model(answer: Callable[[dict[str, Any]], object]) -> None:
    def main(request: dict[str, Any]) -> None:
        logging.basicConfig(level=logging.DEBUG, format="%(message)s")
        if not request.get("is_timed") and "OMP_WAIT_POLICY" not in os.environ:
            os.environ.setdefault("GOMP_SPINCOUNT", _SPINS)
        confine(sys.maxsize)
        end_after(request["timeout"])
        NUMBERS.mkdir()
        try:
            answer_and_end(answer(request))
        except LlamaError as error:
            emit_error(error)

    threadpool_limits(1)  # numpy's threads spin while they wait, and so slow ggml's
    serve(main)
