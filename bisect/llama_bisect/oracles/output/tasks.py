"""What one run of a model is asked to do, and what it answers. Both are plain data."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from llama_bindings.parameters import Value
from llama_bisect.oracles.output.steps import Step

if TYPE_CHECKING:  # a child must start quickly
    from llama_bisect.inputs.model import ModelFile

BATCH, STEPS = "in a batch", "token by token"
"""The ways of feeding ids. Backends have different kernels for them."""
ALL_STEPS = "over all steps"
"""The other workloads have too few outputs to be told apart by the way of feeding."""
INDEX, VALUES = "index", "values"
"""The files of a recording."""
MODEL = "random.gguf"
ONLY_EMBEDS = "only_embeds"
"""A key of our own, for a random model whose library reads none that would tell."""


@dataclass(frozen=True)
class Noise:
    """The largest relative error to add to each result of a matrix product."""

    with_floats: float
    with_quantised: float
    """Where the weights are quantised."""


@dataclass(frozen=True)
class Script:
    """The ids that every revision is fed."""

    prompt: tuple[int, ...]
    generated: tuple[int, ...] = ()
    steps: tuple[Step, ...] = ()
    """What a workload other than `short` does, in place of those."""


@dataclass(frozen=True)
class Task:
    text: bytes
    add_special: bool
    parse_special: bool
    params: dict[str, Value]
    overrides: dict[str, Value]
    to_generate: int
    """0 for an embedding model."""
    longest: int | None
    """How many ids the model can take, unless the user has set the context's size."""
    lora: "ModelFile | None" = None
    workload: str = "short"
    length: int = 0
    """For the other workloads, the most ids that a sequence may hold."""
    checks_itself: bool = False
    script: Script | None = None
    """None lets this run make it."""
    noise: Noise | None = None
    rope_base: float | None = None
    """The model's own, to be changed by a hair where there is no hook for noise."""


@dataclass(frozen=True)
class Answer:
    """The numbers go into files beside it: PATH.npy for each way of feeding."""

    script: Script
    paths: tuple[str, ...]
    not_finite: tuple[str, ...]
    """The paths that gave NaN."""
    seconds: float
    """The time of evaluating, without that of loading."""
    peak_bytes: int
    inconsistency: float = 0
    """If the task asks, the divergence from the same ids when they run fresh and alone."""
    # The rest is only for `short`.
    ids: tuple[int, ...] = ()
    pieces: tuple[bytes, ...] = ()
    steps: tuple[tuple[tuple[int, bytes, float], ...], ...] = ()
    """For each step of its own generation: the id, piece and chance of the likeliest tokens."""
    vector: tuple[float, ...] = ()
    """The start of an embedding."""
    seconds_for_an_id: float = 0
    """In a batch."""


def context_size(ids: int) -> int:
    """Room for so many, in the steps of 256 to which llama.cpp pads its caches."""
    return -(-ids // 256) * 256
