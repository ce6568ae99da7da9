"""Compare what models compute, although no two revisions need give the same bits."""

from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from llama_bisect.aspects import Aspect
from llama_bisect.oracles.output.operations.findings import Operations

MARGIN = 2
"""The allowance, in units of the model's own rounding. Harmless changes measure up to 1.3."""
# A fault can make a model far more sensitive to rounding, so two wrong outputs are alike if they
# are this many times closer to each other than to the baseline.
_FAR = 3
# Neighbours must be this share of the allowance apart: more than any rounding, yet a fault that
# only just passes the allowance is not lost.
_STEP = 0.75


class Candidate(NamedTuple):
    id: int
    piece: bytes
    probability: float


@dataclass(frozen=True)
class Numbers:
    """A folder with a file of logits or vectors for each way of feeding. Its name is its digest."""

    folder: Path
    paths: tuple[str, ...]
    are_logits: bool


@lru_cache(maxsize=4096)
def divergences(one: Numbers, other: Numbers) -> dict[str, float]:
    """Give the divergence for each way of feeding the ids."""
    if one == other:
        return dict.fromkeys(one.paths, 0.0)
    from llama_bisect.oracles.output import divergence  # other oracles must not wait for numpy

    measure = divergence.of_logits if one.are_logits else divergence.of_vectors
    return {
        path: measure(divergence.load(one.folder, path), divergence.load(other.folder, path))
        for path in one.paths
    }


@dataclass(frozen=True)
class Inference:
    """What a model computed when it was fed the ids of the baseline."""

    numbers: Numbers
    baseline: Numbers
    baseline_name: str
    divergences: dict[str, float]
    allowance: float
    """It is not measured, and 0, for an optional case that gives the baseline's bits."""
    rounding: float | None
    """The model's own. None if the user gave a tolerance, which then holds to the letter."""
    steps: tuple[tuple[Candidate, ...], ...] = ()
    """The likeliest tokens at each step of its own generation. The first was taken."""
    vector: tuple[float, ...] = ()
    """The start of an embedding."""
    operations: Operations | None = None
    why_no_operations: str = ""

    @property
    def divergence(self) -> float:
        return max(self.divergences.values())

    @property
    def agreement(self) -> str:
        if self.numbers == self.baseline:
            return "identical"
        has_findings = self.operations and self.operations.findings
        return "rounding" if self.is_within_the_allowance and not has_findings else "different"

    @property
    def is_within_the_allowance(self) -> bool:
        return bool(self.allowance) and self.divergence <= self.allowance

    @property
    def summary(self) -> str:
        if self.numbers == self.baseline:
            return f"identical to {self.baseline_name}"
        if self.operations and self.operations.findings:
            return self.operations.findings[0].statement()
        verdict = "within" if self.is_within_the_allowance else "beyond"
        return f"divergence {self.divergence:.2g}, {verdict} the allowance"

    @property
    def allowance_in_words(self) -> str:
        if self.rounding is None:
            return f"{self.allowance:g}, by --tolerance"
        return f"{self.allowance:.2g}, twice this model's own rounding of {self.rounding:.2g}"


class _Logits(Aspect[Inference]):
    def distance(self, one: Inference, other: Inference) -> float:
        return max(divergences(one.numbers, other.numbers).values())

    def is_same(self, one: Inference, other: Inference) -> bool:
        allowance = max(one.allowance, other.allowance)
        if one.numbers == other.numbers or not allowance:
            return one.numbers == other.numbers
        nearer = min(one.divergence, other.divergence)
        if one.rounding is not None and nearer < float("inf"):
            allowance = max(allowance, nearer / _FAR)
        return self.distance(one, other) <= allowance

    def is_slight(self, one: Inference, other: Inference) -> bool:
        allowance = max(one.allowance, other.allowance)
        return bool(allowance) and self.distance(one, other) <= _STEP * allowance

    def rounding(self, one: Inference, other: Inference) -> str:
        if one.numbers == other.numbers:
            return ""
        distance = self.distance(one, other)
        return (
            f"their divergence is {distance:.2g}, and the allowance is {other.allowance_in_words}"
        )

    def lacks_the_fault(self, value: Inference, good: Inference, bad: Inference) -> bool:
        if bad.rounding is None:
            return False
        return value.divergence <= max(bad.allowance, bad.divergence / _FAR)


LOGITS = _Logits("logits")
