"""Sort outputs into behaviours, although no two need be exactly equal."""

from collections.abc import Callable
from dataclasses import dataclass, field

MARGIN = 2
"""The allowance, in units of the model's own rounding. Harmless changes measure up to 1.3."""
# A fault can make a model far more sensitive to rounding, so two wrong outputs are alike if they
# are this many times closer to each other than to the baseline.
_FAR = 3
# Neighbours must be this share of the allowance apart: more than any rounding, yet a fault that
# only just passes the allowance is not lost.
_STEP = 0.75


@dataclass
class Groups:
    """Outputs are known by their bits. A group is led by its first, and 0 by the baseline."""

    distance: Callable[[str, str], float]
    baseline: str
    is_measured: bool
    """False if the user set the allowance, which then holds to the letter."""
    _leaders: list[str] = field(default_factory=list)
    _members: dict[tuple[str, float], int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._leaders.append(self.baseline)

    def group_of(self, bits: str, allowance: float) -> int:
        if (bits, allowance) not in self._members:
            self._members[bits, allowance] = self._choose(bits, allowance)
        return self._members[bits, allowance]

    def is_slight(self, one: str, other: str, allowance: float) -> bool:
        return bool(allowance) and self.distance(one, other) <= _STEP * allowance

    def is_minor(self, bits: str, worst: str, allowance: float) -> bool:
        """Whether an output has gone only a small part of the way that the `worst` has."""
        if not self.is_measured or self._departure(worst) <= allowance:
            return False
        return self._departure(bits) <= max(allowance, self._departure(worst) / _FAR)

    def _departure(self, bits: str) -> float:
        return self.distance(self.baseline, bits)

    def _is_near(self, bits: str, leader: str, allowance: float) -> bool:
        if bits == leader or not allowance:
            return bits == leader
        departure = min(self._departure(bits), self._departure(leader))
        if self.is_measured and departure < float("inf"):
            allowance = max(allowance, departure / _FAR)
        return self.distance(leader, bits) <= allowance

    def _choose(self, bits: str, allowance: float) -> int:
        """The endpoints come first, so that a trial build never takes a revision from them."""
        leaders = self._leaders
        near = [at for at, leader in enumerate(leaders) if self._is_near(bits, leader, allowance)]
        if near:
            return min(near, key=lambda at: (at > 1, self.distance(leaders[at], bits)))
        leaders.append(bits)
        return len(leaders) - 1
