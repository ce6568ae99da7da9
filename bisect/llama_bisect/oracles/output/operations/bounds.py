"""How far apart two honest kernels may be, given the same inputs. Bounds are relative errors."""

import math
from dataclasses import dataclass

from llama_bisect.oracles.output.operations.graph import ATTENTION, PRODUCTS, VISIBLE_KEYS, Node

SINGLE = 2**-16
"""Single precision, with room for a long sum that is taken in another order."""
HALF = 2**-10
"""Half precision, in which kernels hold tables of functions, and the inputs of f16 weights."""
FLOATS = ("f32", "f16", "bf16")
_MARGIN = 3  # over the measured effect of rounding a product's input, which outliers can magnify
_GPU = 2**-7  # GPUs sum in half precision, or multiply in bf16
_QUANTISED = 2**-4  # activations get 8 bits, with one scale for up to 256 of them
_ATTENTION = 2**-8  # flash attention sums its values in half precision
_GPU_ATTENTION = 4  # times as much, since a GPU may sum the scores in half precision too
FEW_KEYS = 64  # beyond these, the error of that sum grows with their root
_PER_POSITION = 2**-22  # an angle's last bits, as it grows
_UNKNOWN = 2**-8
# Rounding a query or a key moves a score by this share of its size, and the exponential turns that
# into a relative error. A revision may rotate a quantised cache, and so round it anew.
_OF_SCORES = {"f32": 2**-12, "f16": 2**-12, "bf16": 2**-9, "q8_0": 2**-7}
_OF_COARSE_SCORES = 2**-3
_OF_VALUES = {"f32": 0, "f16": 0, "bf16": 2**-6, "q8_0": 2**-5}
_OF_COARSE_VALUES = 0.5

_COPIES = {"CONT", "CPY", "DUP", "CONCAT", "REPEAT", "PAD", "SET_ROWS"}
_CHOICES = {"ARGSORT", "TOP_K", "ARGMAX"}
_ARITHMETIC = {
    *("GET_ROWS", "ADD", "ADD_ID", "SUB", "MUL", "DIV", "SCALE", "SQR", "SQRT", "CLAMP", "RELU"),
    *("REGLU", "NEG", "ABS", "SUM_ROWS", "MEAN", "RMS_NORM", "NORM", "L2_NORM"),
}
_FUNCTIONS = {
    *("SILU", "GELU", "GELU_ERF", "GELU_QUICK", "SWIGLU", "SWIGLU_OAI", "GEGLU", "GEGLU_ERF"),
    *("GEGLU_QUICK", "SOFT_MAX", "TANH", "SIGMOID", "EXP", "SOFTPLUS"),
}
_FOR_EACH_TOKEN = {*_ARITHMETIC, *_FUNCTIONS, *_CHOICES, "ROPE"}


def is_for_each_token(node: Node) -> bool:
    """Whether a token's result depends on that token's inputs alone."""
    return node.operation in _FOR_EACH_TOKEN or bool(node.weights and node.operation in PRODUCTS)


def is_part_of_attention(node: Node) -> bool:
    """Revisions write attention in many ways, with copies and casts around it."""
    has_two_factors = len(node.sources + node.cached) > 1  # the rotation of a cache has one
    is_unfused = node.operation == "SOFT_MAX" or (node.operation in PRODUCTS and has_two_factors)
    return is_unfused or node.operation in (ATTENTION, *_COPIES)


@dataclass(frozen=True)
class Bounds:
    has_a_gpu: bool
    """At least one of the two sides runs on one."""

    @property
    def in_half_precision(self) -> float:
        return _GPU if self.has_a_gpu else HALF

    @property
    def after_rounding(self) -> float:
        """For a result that mixes in tokens which were not given the baseline's values."""
        return _QUANTISED

    def of(self, node: Node, rounding: float = 0) -> float:
        """`rounding` is that of `Exact`."""
        operation = node.operation
        if operation in _COPIES:
            return SINGLE if node.type == "f32" or node.writes_a_cache else self._of_type(node.type)
        if operation in _CHOICES:
            return 0
        if operation in _ARITHMETIC:
            return SINGLE
        if operation in _FUNCTIONS:
            return HALF
        if operation == "ROPE":  # a GPU's sine is good to half precision
            positions = node.settings.get("the positions")
            furthest = max(positions) if isinstance(positions, tuple) else 0
            return (HALF / 2 if self.has_a_gpu else SINGLE) + _PER_POSITION * furthest
        if operation in PRODUCTS and node.weights:
            usual = HALF if node.source_types[0] in FLOATS else _QUANTISED
            return self._of_type(node.source_types[0]) * max(1, _MARGIN * rounding / usual)
        if operation in PRODUCTS:
            return self._of_attention(node, node.source_types[:1], 0)
        if operation == ATTENTION:
            keys = node.settings.get(VISIBLE_KEYS)
            most = max(keys) if isinstance(keys, tuple) else 0
            return self._of_attention(node, node.source_types[1:3], most)
        return max(_UNKNOWN, self.in_half_precision)

    def _of_type(self, kind: str) -> float:
        if kind in ("f32", "f16"):  # a fast kernel for f32 may work in half precision too
            return self.in_half_precision
        return _GPU if kind == "bf16" else _QUANTISED

    def _of_attention(self, node: Node, cache_types: tuple[str, ...], keys: int) -> float:
        of_scores = node.score_size * _OF_SCORES.get(cache_types[0], _OF_COARSE_SCORES)
        of_values = max(_OF_VALUES.get(kind, _OF_COARSE_VALUES) for kind in cache_types)
        of_sum = _ATTENTION * math.sqrt(max(1, keys / FEW_KEYS))
        return max(of_scores, of_values, of_sum) * (_GPU_ATTENTION if self.has_a_gpu else 1)
