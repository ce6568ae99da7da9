"""What a comparison of operations found, and when two revisions have the same finding."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from llama_bisect.aspects import Aspect, Weight, shared_start
from llama_bisect.observations import TensorError

Setting = int | float | tuple[int, ...]

FUSED = "fused operations"
SAVED = "operation.npz"
_FAR = 3  # errors that are so many times apart are two faults
_SHOWN = 4


class Changed(NamedTuple):
    name: str
    old: Setting
    new: Setting

    def __str__(self) -> str:
        if not isinstance(self.old, tuple) or not isinstance(self.new, tuple):
            return f"{self.name} was {self.old:.7g} and is {self.new:.7g}"
        pairs = enumerate(zip(self.old, self.new, strict=False))
        at = next((at for at, (old, new) in pairs if old != new), 0)
        old, new = (" ".join(map(str, it[at : at + _SHOWN])) for it in (self.old, self.new))
        return f"{self.name}, from token {at} of the batch on: {old} became {new}"


@dataclass(frozen=True)
class Finding:
    """An operation that gives another result from the same inputs, which outlives its block."""

    tensor: TensorError
    """The first such tensor. Its `rounding` is the operation's bound."""
    path: str
    places: frozenset[str]
    """The baseline's operations that it stands for, by names that are the same in every layer."""
    changes: tuple[Changed, ...] = ()
    rewritten: tuple[tuple[str, ...], tuple[str, ...]] | None = None
    """The operations on each side since their last equal tensors, if those are not the same."""
    weight_type: str = ""
    layers: tuple[int, ...] = ()
    effect: float = 0
    """The largest relative error that it leaves at the end of a block."""
    largest: float = 0
    """The largest error in any of its layers."""
    is_by_bound: bool = True
    """Nothing but the size of its error speaks against it."""
    index: int = 0
    twin: int | None = None
    """The numbers of its node in the revision's run and in the baseline's."""

    @property
    def kind(self) -> Hashable:
        """Findings of one kind are stated once, with the layers of all."""
        return self.tensor.operation, self.weight_type, tuple(it.name for it in self.changes)

    @property
    def is_one_operation(self) -> bool:
        return self.twin is not None and not self.rewritten and len(self.places) == 1

    def statement(self, was: float | None = None) -> str:
        tensor, others = self.tensor, len(self.layers) - 1
        where = f"{tensor.name}, " if tensor.layer is None else f"layer {tensor.layer}, "
        if others > 0:
            where = f"layer {self.layers[0]} and {others} more, "
        weights = f" on {_as_written(self.weight_type)}" if self.weight_type else ""
        if self.changes:
            words = "; ".join(map(str, self.changes))
        else:
            words = f"relative error {short_number(tensor.error)}"
            words += "" if was is None else f", was {short_number(was)}"
        rewrite = f" ({_rewrite(*self.rewritten)})" if self.rewritten else ""
        return f"{where}{tensor.operation}{weights}: {words}{rewrite}"

    def is_like(self, other: "Finding") -> bool:
        if self.places.isdisjoint(other.places):
            return False
        if self.changes and other.changes:
            return self.changes == other.changes
        return not (self.is_far_below(other) or other.is_far_below(self))

    def is_far_below(self, other: "Finding") -> bool:
        """The errors of different operations cannot be compared."""
        is_comparable = self.tensor.operation == other.tensor.operation
        return is_comparable and self.largest * _FAR < other.largest


def _rewrite(old: tuple[str, ...], new: tuple[str, ...]) -> str:
    start = shared_start(old, new)
    end = shared_start(reversed(old[start:]), reversed(new[start:]))
    dropped, added = (", ".join(side[start : len(side) - end]) for side in (old, new))
    if dropped and added:
        return f"{added} in place of {dropped}"
    return f"added: {added}" if added else f"dropped: {dropped}"


def _as_written(kind: str) -> str:
    return kind if kind in ("f32", "f16", "bf16") else kind.upper()


def short_number(value: float) -> str:
    """5e-3, as maintainers write errors."""
    if 0 < value < 0.1:
        return f"{value:.0e}".replace("e-0", "e-")
    return f"{value:.2g}" if value < 10 else f"{value:.0f}"


@dataclass(frozen=True)
class Operations:
    """How a revision's operations compare with the baseline's."""

    findings: tuple[Finding, ...] = ()
    """The one with the largest effect comes first."""
    compared: int = 0
    largest: Mapping[str, float] = field(default_factory=dict)
    """For each place, its largest error."""
    first_to_differ: Finding | None = None
    """The first tensor that differs at all, if only by rounding."""
    loosest: Finding | None = None
    """Of the differences that were taken for rounding, the nearest to its bound."""
    layers: tuple[TensorError, ...] = ()
    """The end of each layer, where its error was largest."""
    saved: Path | None = None
    """The file that holds the `first` operation, if that was asked for."""

    @property
    def first(self) -> Finding | None:
        """Where the revision first departs from the baseline."""
        in_order = sorted(self.findings, key=lambda it: (it.tensor.operation == FUSED, it.index))
        return in_order[0] if in_order else self.first_to_differ

    @property
    def distinct(self) -> list[Finding]:
        """One finding for each thing that there is to say."""
        kinds = {it.kind: it for it in self.findings[::-1]}
        return sorted(kinds.values(), key=self.findings.index)

    def error_at(self, finding: Finding) -> float:
        return max(self.largest.get(place, 0) for place in finding.places)

    def not_in(self, other: "Operations") -> list[Finding]:
        return [it for it in self.findings if not any(map(it.is_like, other.findings))]


def _are_marginal(findings: Iterable[Finding], other: Operations) -> bool:
    return all(it.is_by_bound and other.error_at(it) > it.largest / 2 for it in findings)


class _Operations(Aspect[Operations]):
    def is_same(self, one: Operations, other: Operations) -> bool:
        return not one.not_in(other) and not other.not_in(one)

    def is_slight(self, one: Operations, other: Operations) -> bool:
        return _are_marginal(one.not_in(other), other) and _are_marginal(other.not_in(one), one)

    def lacks_the_fault(self, value: Operations, good: Operations, bad: Operations) -> bool:
        if not (faults := bad.not_in(good)):
            return False
        nearby = [it for it in value.not_in(good) if not it.places.isdisjoint(faults[0].places)]
        return all(it.is_far_below(faults[0]) for it in nearby)


OPERATIONS = _Operations("operations", Weight.VALUE)
"""A true change can be harmless, so one that moves the logits beyond rounding outweighs it."""
