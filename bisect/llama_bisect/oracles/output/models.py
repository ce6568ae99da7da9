"""Work out how to run a model, from its metadata and the user's settings."""

import math
from dataclasses import replace
from functools import lru_cache, partial

from llama_bisect.inputs.cases import Case
from llama_bisect.inputs.gguf_metadata import Metadata, count_tensors
from llama_bisect.inputs.model import ModelFile, open_model
from llama_bisect.inputs.settings import Value
from llama_bisect.oracles.output import workloads
from llama_bisect.oracles.output.tasks import ONLY_EMBEDS, Task
from llama_bisect.settings import Settings
from llama_build import Host, InputError

_TO_GENERATE, _MOST_TO_GENERATE = 32, 1024  # every step keeps its logits
_USUAL_ROPE_BASE = 10_000.0
_LEAST_CONTEXT = 96  # for any workload but `short`
_PAST_THE_MICRO_BATCH = 64
_USUAL_MICRO_BATCH = 512
_ON = (True, "on", "enabled")


def to_generate(settings: Settings) -> int:
    count = settings.params.get("n_predict", _TO_GENERATE)
    if type(count) is not int or not 2 <= count <= _MOST_TO_GENERATE:
        raise InputError(f"n_predict takes a number from 2 to {_MOST_TO_GENERATE}, not {count!r}")
    return count


def require_weights(model: ModelFile, name: object) -> None:
    if not model.is_gguf:
        raise InputError(f"{name} is older than GGUF, and --watch output needs a GGUF")
    if not any(map(count_tensors, model.files)):
        raise InputError(f"{name} has no weights, which --watch output needs")


def open_lora(host: Host, name: str) -> ModelFile:
    adapter = open_model(host, name, with_weights=True, role="the LoRA")
    if adapter.metadata().get("general.type") != b"adapter":
        raise InputError(f"{name} is not a LoRA adapter in GGUF")
    return adapter


@lru_cache(maxsize=16)
def _numbers_of(model: ModelFile) -> Metadata:
    return {key: value for key, value in model.metadata().items() if isinstance(value, int | float)}


def _number(model: ModelFile, settings: Settings, key: str) -> float | None:
    value = {**_numbers_of(model), **settings.overrides}.get(f"{model.architecture}.{key}")
    return value if isinstance(value, int | float) else None


def rope_base(model: ModelFile, settings: Settings) -> float:
    base = settings.params.get("rope_freq_base") or _number(model, settings, "rope.freq_base")
    return base if base and isinstance(base, int | float) else _USUAL_ROPE_BASE


def task_for(case: Case, model: ModelFile, settings: Settings, defaults: dict[str, Value]) -> Task:
    params: dict[str, Value] = {**defaults, **settings.params}
    number = partial(_number, model, settings)
    params.pop("n_predict", None)
    params.pop("lora", None)
    embeds = number("attention.causal") is False or bool(number("pooling_type"))
    embeds |= model.architecture == "t5encoder" or bool(number(ONLY_EMBEDS))
    for name in params.keys() & {"embeddings", "embedding"}:
        embeds = params[name] in _ON
    longest = None if "n_ctx" in params else number("context_length")
    task = Task(
        text=case.text,
        add_special=bool(case.add_special),
        parse_special=bool(case.parse_special),
        params={"embeddings": True, **params} if embeds else params,
        overrides=dict(settings.overrides),
        to_generate=0 if embeds else to_generate(settings),
        longest=int(longest) if longest else None,
    )
    if case.workload in ("", workloads.SHORT):
        return task
    task = replace(task, text=workloads.text(), workload=case.workload, length=_LEAST_CONTEXT)
    return _long(task, model, settings) if case.workload == workloads.LONG else task


def _long(task: Task, model: ModelFile, settings: Settings) -> Task:
    """A model with a short context is given all that it takes, in smaller micro-batches."""
    params, overrides = dict(task.params), dict(task.overrides)
    micro_batch, given_context = (_whole(params.get(name)) for name in ("n_ubatch", "n_ctx"))
    length = max(workloads.LONG_IDS, micro_batch + _PAST_THE_MICRO_BATCH)
    length = min(length, task.longest or given_context or length)
    window, key = workloads.WINDOW, "attention.sliding_window"
    if not task.to_generate:  # an embedding is computed in one graph
        length = min(length, micro_batch or _USUAL_MICRO_BATCH)
    if length < workloads.LONG_IDS:
        window = max(1, length // 128) * 32
        if task.to_generate:
            params.setdefault("n_batch", window)
    if (_number(model, settings, key) or 0) > window:
        overrides.setdefault(f"{model.architecture}.{key}", window)
    return replace(task, length=length, params=params, overrides=overrides)


def _whole(value: Value | None) -> int:
    """llama.cpp's own types decide whether a parameter is refused."""
    return value if type(value) is int and value > 0 else 0


def why_it_cannot_run(task: Task) -> str:
    if task.workload == workloads.SHORT:
        return ""
    if not task.to_generate and task.workload not in workloads.FOR_EMBEDDINGS:
        return "an embedding model keeps no cache"
    if (task.longest or _whole(task.params.get("n_ctx")) or math.inf) < _LEAST_CONTEXT:
        return f"the context holds fewer than {_LEAST_CONTEXT} ids"
    return ""
