"""What running a model needs to know of it, from its metadata and the user's settings."""

from dataclasses import dataclass
from functools import lru_cache

from llama_bisect.inputs.gguf_metadata import Metadata, count_tensors
from llama_bisect.inputs.model import ModelFile
from llama_bisect.inputs.settings import Value
from llama_bisect.settings import Settings
from llama_build import InputError

_TO_GENERATE, _MOST_TO_GENERATE = 32, 1024  # every step keeps its logits
_USUAL_ROPE_BASE = 10_000.0
_ON = (True, "on", "enabled")


@dataclass(frozen=True)
class Traits:
    to_generate: int
    """0 for an embedding model."""
    longest: int | None
    rope_base: float
    params: dict[str, Value]
    """Those that belong to `llama.h`."""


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


@lru_cache(maxsize=16)
def _numbers_of(model: ModelFile) -> Metadata:
    return {key: value for key, value in model.metadata().items() if isinstance(value, int | float)}


def traits_of(model: ModelFile, settings: Settings) -> Traits:
    metadata = {**_numbers_of(model), **settings.overrides}
    params = {name: value for name, value in settings.params.items() if name != "n_predict"}

    def number(key: str) -> float | None:
        value = metadata.get(f"{model.architecture}.{key}")
        return value if isinstance(value, int | float) else None

    embeds = number("attention.causal") is False or bool(number("pooling_type"))
    embeds |= model.architecture == "t5encoder"
    for name in ("embeddings", "embedding"):
        if name in params:
            embeds = params[name] in _ON
    if embeds:
        params = {"embeddings": True, **params}
    longest = None if "n_ctx" in params else number("context_length")
    rope_base = params.get("rope_freq_base") or number("rope.freq_base") or _USUAL_ROPE_BASE
    return Traits(
        to_generate=0 if embeds else to_generate(settings),
        longest=int(longest) if longest else None,
        rope_base=rope_base if isinstance(rope_base, int | float) else _USUAL_ROPE_BASE,
        params=params,
    )
