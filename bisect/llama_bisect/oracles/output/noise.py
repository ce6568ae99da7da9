"""A hook that disturbs a model's matrix products by as much as an honest kernel may."""

import math
from collections.abc import Callable

import numpy as np

from llama_bindings import Tensor
from llama_bisect.oracles.output.operations.bounds import FEW_KEYS, FLOATS
from llama_bisect.oracles.output.operations.graph import ATTENTION, PRODUCTS, outermost_axis
from llama_bisect.oracles.output.tasks import Noise

_AT_ONCE = 16 << 20  # bytes; the scores of attention can take gigabytes
_HALF_PRECISION = 2**-11
_OF_A_ROUTER = 2**-4


def is_disturbed(tensor: Tensor) -> bool:
    return tensor.operation in (*PRODUCTS, ATTENTION) and tensor.type == "f32"


class Disturbing:
    """`keys` tells how many ids the longest sequence holds by now."""

    def __init__(self, noise: Noise, keys: Callable[[], int]) -> None:
        self._noise, self._keys, self._random = noise, keys, np.random.default_rng(0)

    def __call__(self, tensor: Tensor) -> None:
        weight, factor, *_ = tensor.sources
        assert weight and factor
        size = self._noise.with_floats if weight.type in FLOATS else self._noise.with_quantised
        if "ffn_gate_inp." in weight.name:
            self._add(tensor, _OF_A_ROUTER)
            _flip_a_choice(tensor)
        elif tensor.operation == ATTENTION or factor.base.operation == "SOFT_MAX":
            # Flash attention sums its values in half precision. Tokens sum the same values in the
            # same order, so they err alike, and pooling does not average that out.
            of_the_sum = _HALF_PRECISION * math.sqrt(max(0, self._keys() - FEW_KEYS))
            self._add(tensor, max(size, of_the_sum), are_rows_alike=True)
        else:
            self._add(tensor, size)

    def _add(self, tensor: Tensor, size: float, are_rows_alike: bool = False) -> None:
        axis = outermost_axis(tensor.shape)
        extent, step = tensor.shape[axis], max(1, _AT_ONCE // max(1, tensor.strides[axis]))
        for start in range(0, extent, step):
            part = tensor.part(start, min(step, extent - start), axis)
            shape = part.shape[-1:] if are_rows_alike else part.shape
            errors = 2 * self._random.random(shape, np.float32) - 1
            part.write(part.read() * (1 + size * errors))


def _flip_a_choice(router: Tensor) -> None:
    """Take its second expert from a batch's last token.

    Rounding now and then flips a choice, and among few experts noise alone may flip none.
    """
    *_, tokens, experts = router.shape
    if tokens > 1 and experts > 2:
        scores = router.read()
        last = scores[-1, -1, -1]
        last[last.argsort()[-2]] = last.min() - 1
        router.write(scores)
