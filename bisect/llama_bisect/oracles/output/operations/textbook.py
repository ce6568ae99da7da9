"""Work out a sample of an operation's result in float64, to tell a better kernel from a worse."""

import math
from collections.abc import Callable

import gguf
import numpy as np

from llama_bindings import Tensor
from llama_bisect.inputs.gguf_metadata import Weight
from llama_bisect.oracles.output.divergence import Numbers
from llama_bisect.oracles.output.operations.bounds import FLOATS
from llama_bisect.oracles.output.operations.graph import PRODUCTS, Node
from llama_bisect.oracles.output.operations.precision import (
    Exact,
    relative_error,
    sample,
    sampled_columns,
)

_LARGEST_BLOCK = 256  # of activations that share a scale


def _silu(x: Numbers) -> Numbers:
    return np.asarray(x / 2 * (1 + np.tanh(x / 2)))


def _gelu(x: Numbers) -> Numbers:
    return np.asarray(x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))))


def _rms_norm(x: Numbers, eps: object) -> Numbers:
    return np.asarray(x / np.sqrt(np.mean(x**2, axis=-1, keepdims=True) + np.asarray(eps)))


# By the operation and the number of its inputs.
_FORMULAS: dict[tuple[str, int], Callable[..., Numbers]] = {
    ("RMS_NORM", 1): _rms_norm,
    ("NORM", 1): lambda x, eps: _rms_norm(x - x.mean(axis=-1, keepdims=True), eps),
    ("SILU", 1): _silu,
    ("GELU", 1): _gelu,
    ("SWIGLU", 2): lambda gate, up: _silu(gate) * up,
    ("GEGLU", 2): lambda gate, up: _gelu(gate) * up,
}


class Textbook:
    """Weights are read from the model's files, since a backend may have repacked its own."""

    def __init__(self, weights: dict[str, Weight]) -> None:
        self._weights = weights

    def result(
        self, node: Node, tensor: Tensor, read: Callable[[Tensor], Numbers | None]
    ) -> Exact | None:
        """Call it before the operation runs. None if there is no formula for it."""
        formula = _FORMULAS.get((node.operation, len(node.source_types)))
        is_product = node.operation in PRODUCTS and len(node.weights) == 1
        if not formula and not is_product:
            return None
        sources = [source for source in tensor.sources if source]
        inputs = [read(source) for source in sources[is_product:]]
        if not (arrays := [it for it in inputs if it is not None]) or len(arrays) < len(inputs):
            return None
        if formula:
            return Exact(sample(formula(*(it.astype(float) for it in arrays), **node.settings)))
        weight, matrix = self._weights.get(node.weights[0]), sources[0]
        if not weight or matrix.base is not matrix or not weight.size:
            return None
        x, *chosen = arrays
        rounded = x.astype(np.float16) if matrix.type in FLOATS else _in_eight_bits(x)
        try:
            right, off = _product(weight, matrix.shape, np.stack([x, rounded]), *chosen)
        except (NotImplementedError, ValueError):  # gguf cannot read the type, or it is a batch
            return None
        return Exact(right, relative_error(right, off, len(right)))


def _in_eight_bits(x: Numbers) -> Numbers:
    blocks = x.reshape(-1, math.gcd(x.shape[-1], _LARGEST_BLOCK))
    steps = np.maximum(np.abs(blocks).max(axis=1, keepdims=True) / 127, np.finfo(np.float32).tiny)
    return np.asarray((blocks / steps).round() * steps).reshape(x.shape)


def _product(
    weight: Weight, shape: tuple[int, ...], xs: Numbers, chosen: Numbers | None = None
) -> Numbers:
    """The sampled columns of the result, for each of several inputs."""
    _, experts, height, width = shape
    rows = sampled_columns(height)
    if chosen is None and experts > 1:
        raise ValueError("a batch of matrices")
    if chosen is None:
        return np.asarray(xs.reshape(len(xs), -1, width) @ _rows(weight, rows, height).T)
    chosen = chosen[0, 0]
    xs = np.broadcast_to(xs[:, 0], (len(xs), *chosen.shape, width))
    result = np.empty((len(xs), *chosen.shape, len(rows)))
    for expert in np.unique(chosen):
        matrix = _rows(weight, rows + int(expert) * height, experts * height)
        result[:, chosen == expert] = xs[:, chosen == expert] @ matrix.T
    return result.reshape(len(xs), -1, len(rows))


def _rows(weight: Weight, wanted: Numbers, count: int) -> Numbers:
    size = weight.size // count
    data = np.empty((len(wanted), size), np.uint8)
    with weight.path.open("rb", buffering=0) as file:
        for row, target in zip(wanted.tolist(), data, strict=True):
            file.seek(weight.start + row * size)
            file.readinto(target.data)
    return np.asarray(gguf.dequantize(data, gguf.GGMLQuantizationType(weight.kind)), float)
