"""How far apart two outputs are."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Numbers = NDArray[Any]

_IMPOSSIBLE = -1e4  # below this, all logits mean the same: never


def load(folder: Path, path: str) -> Numbers:
    return np.asarray(np.load(folder / f"{path}.npy", mmap_mode="r"))


def log_probabilities(logits: Numbers) -> Numbers:
    shifted = np.maximum(logits.astype(np.float64) - logits.max(), _IMPOSSIBLE)
    return np.asarray(shifted - math.log(np.exp(shifted).sum()))


def of_logits(one: Numbers, other: Numbers) -> float:
    """The root mean square by which log-probabilities move against each other, over all rows.

    Over the whole vocabulary it hardly varies from one rounding to the next, unlike the KL
    divergence, so a limit can lie close above it. Weighted by probability, it also sees a fault
    in a single likely token. The larger counts.
    """
    if one.shape != other.shape:
        return math.inf
    plain = weighted = 0.0
    for first, second in zip(one, other, strict=True):  # by rows, to need little memory
        p, q = log_probabilities(first), log_probabilities(second)
        plain += float(np.var(p - q))
        weighted += float(np.sum((np.exp(p) - np.exp(q)) * (p - q)))
    return math.sqrt(max(plain, weighted) / len(one))


def of_vectors(one: Numbers, other: Numbers) -> float:
    """The length of the difference, relative to that of the longer."""
    if one.shape != other.shape:
        return math.inf
    first, second = one.astype(np.float64), other.astype(np.float64)
    size = max(float(np.sum(first**2)), float(np.sum(second**2)))
    difference = float(np.sum((first - second) ** 2))
    if not math.isfinite(difference):
        return math.inf
    return math.sqrt(difference / size) if size else 0.0
