"""What the children that run a model share: opening it for a task, and answering."""

import hashlib
import logging
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from llama_bindings import LlamaError, Model, ParameterError, Tensor
from llama_bisect.inputs.settings import Value
from llama_bisect.oracles.child import emit, emit_error, serve
from llama_bisect.oracles.output.tasks import Task, context_size
from llama_build.system.limits import confine, end_after

NUMBERS = Path("numbers")
"""The folder for what is too large for an answer."""
# Spread over the sequence, it turns the last id by about as much as half precision errs.
_ROPE_NUDGE = 0.02


def open_model(
    task: Task,
    prompt: Sequence[int],
    model: str,
    library: str,
    hook: Callable[[Tensor], object] | None,
    hook_filter: Callable[[Tensor], bool],
) -> Model:
    length = len(prompt) + task.to_generate
    if not prompt:
        raise ParameterError("the prompt has no tokens")
    if task.longest and length > task.longest:
        raise ParameterError(
            f"the prompt has {len(prompt)} tokens, and with {task.to_generate} to"
            f" generate that is more than the model's context of {task.longest}"
        )
    params: dict[str, Value] = {"n_ctx": context_size(length), **task.params}
    if task.rope_base:
        params["rope_freq_base"] = task.rope_base * (1 + _ROPE_NUDGE / length)
    return Model(
        model, library, overrides=task.overrides, params=params, hook=hook, hook_filter=hook_filter
    )


def digest_of_numbers() -> str:
    total = hashlib.sha256()
    for path in sorted(NUMBERS.iterdir()):
        with path.open("rb") as file:
            total.update(hashlib.file_digest(file, "sha256").digest())
    return total.hexdigest()[:32]


def serve_a_model(answer: Callable[[dict[str, Any]], object]) -> None:
    def main(request: dict[str, Any]) -> None:
        logging.basicConfig(level=logging.DEBUG, format="%(message)s")
        confine(sys.maxsize)
        end_after(request["timeout"])
        try:
            emit("answer", None, answer(request))
        except LlamaError as error:
            emit_error(error)

    serve(main)
