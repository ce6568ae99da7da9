"""Measure errors, and hold two kernels against the exact result."""

import math
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from llama_bisect.oracles.output.divergence import Numbers
from llama_bisect.oracles.output.operations.bounds import SINGLE

_COLUMNS = 96
_SURE = 6  # standard errors
_LEAST_GAIN = 2e-3  # rounding is unbiased, but for about its own square


class Exact(NamedTuple):
    values: Numbers
    """The sampled columns of a result."""
    rounding: float = 0
    """For a product, the error that comes from rounding its input as a CPU does."""


@cache
def sampled_columns(width: int) -> Numbers:
    return np.unique(np.linspace(0, width - 1, _COLUMNS).round().astype(int))


def sample(values: Numbers) -> Numbers:
    width = values.shape[-1]
    return values.reshape(-1, width)[:, sampled_columns(width)]


def row_errors(old: Numbers, new: Numbers, scale: Numbers | None = None) -> Numbers:
    """The length of each row's difference, relative to that of its row in `scale` or `old`."""
    with np.errstate(all="ignore"):
        difference = np.where(old == new, 0, new.astype(float) - old)
        sizes = np.linalg.norm(
            np.nan_to_num(old if scale is None else scale, posinf=0, neginf=0).astype(float), axis=1
        )
        lengths = np.linalg.norm(difference, axis=1)
        return np.nan_to_num(np.where(lengths == 0, 0, lengths / sizes), nan=np.inf, posinf=np.inf)


def relative_error(old: Numbers, new: Numbers, rows: int) -> float:
    """Each token is held against its own size, since some are a thousand times the others."""
    old, new = old.reshape(rows, -1), new.reshape(rows, -1)
    if np.array_equal(old, new):
        return 0.0
    if old.dtype.kind == "i":
        return 1.0
    return _root_mean_square(row_errors(old, new))


def _root_mean_square(values: Numbers) -> float:
    return math.sqrt(float(np.mean(np.square(values))))


@dataclass
class Residuals:
    """Sums over the errors of an old and a new kernel, which can be pooled over many operations."""

    count: int = 0
    exact: float = 0
    old: float = 0
    new: float = 0
    change: float = 0
    old_gain: float = 0
    new_gain: float = 0
    variance: float = 0

    @classmethod
    def of(cls, old: Numbers, new: Numbers, exact: Numbers) -> "Residuals":
        sizes = np.sqrt(np.mean(np.square(old, dtype=float), axis=-1)).reshape(-1, 1)
        sizes[sizes == 0] = 1
        right = exact / sizes
        before, after = (sample(values) / sizes - right for values in (old, new.reshape(old.shape)))
        change = after - before
        terms = right**2, before**2, after**2, change**2, before * right, after * right
        return cls(right.size, *(float(it.sum()) for it in (*terms, (2 * before * change) ** 2)))

    def add(self, other: "Residuals") -> None:
        for name, value in vars(other).items():
            setattr(self, name, getattr(self, name) + value)

    def _size(self, squares: float) -> float:
        return math.sqrt(squares / self.count)

    def shows(self, error: float) -> bool:
        """Whether a difference of the whole tensors is in the sample too."""
        return error <= 4 * self._size(self.change) + SINGLE or error <= 2 * self._size(self.old)

    @property
    def is_much_closer(self) -> bool:
        return self.new < self.old / 4

    def is_within(self, bound: float) -> bool:
        """Whether the new kernel errs as rounding may, or not much more than the old one does."""
        return self._size(self.new) <= max(bound, 2 * self._size(self.old))

    def has_a_fault(self, least: float) -> bool:
        """Find an error that is smaller than the rounding beside it. `least` can be rounding too.

        Either the results are scaled, or the new kernel has kept the old one's rounding and added
        to it. A kernel that only rounds otherwise has errors that owe nothing to the old ones.
        """
        if not self.exact:  # all results are zero, and `is_within` has judged what is not
            return False
        if (abs(self.new_gain) - abs(self.old_gain)) / self.exact > _LEAST_GAIN + self._noise:
            return True
        growth, shared = self.new - self.old, (self.new + self.old - self.change) / 2
        return (
            self._size(self.change) > least
            and shared > math.sqrt(self.old * self.new) / 2
            and growth > max(self.change / 2, _SURE * math.sqrt(self.variance))
        )

    @property
    def _noise(self) -> float:
        """The most by which chance moves the gain."""
        return _SURE * math.sqrt(self.change / self.count / self.exact)
