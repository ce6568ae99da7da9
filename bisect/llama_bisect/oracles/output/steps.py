"""The steps of a workload: batches of ids, and edits of the cache between them."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from llama_bindings import UnsupportedError

if TYPE_CHECKING:
    from llama_bindings import Model

Ids = tuple[int, ...]


@dataclass(frozen=True)
class Batch:
    ids: Mapping[int, Ids]
    """By the number of their sequence."""
    last: int = 0
    """The outputs of so many ids of each sequence are compared."""

    def in_graphs(self, size: int) -> Iterator[dict[int, Ids]]:
        """Parts that any revision computes in one graph: small, and alike in each sequence."""
        rest = dict(self.ids)
        while rest:
            count = max(1, min(size // len(rest), *map(len, rest.values())))
            yield {sequence: ids[:count] for sequence, ids in rest.items()}
            rest = {sequence: ids[count:] for sequence, ids in rest.items() if ids[count:]}


@dataclass(frozen=True)
class Truncate:
    length: int

    def apply(self, model: "Model") -> None:
        model.truncate(self.length)


@dataclass(frozen=True)
class Copy:
    target: int
    by_saving: bool = False
    """As a server restores a slot while another is in use."""

    def apply(self, model: "Model") -> None:
        if self.by_saving:
            model.restore(model.save(0), sequence=self.target)
        else:
            model.copy(0, self.target)


@dataclass(frozen=True)
class Shift:
    start: int
    count: int

    def apply(self, model: "Model") -> None:
        model.shift(self.start, self.count)


@dataclass(frozen=True)
class Restore:
    """Save the state and load it into a new context: all of it, or one sequence as a slot does."""

    sequence: int | None = None

    def apply(self, model: "Model") -> None:
        state = model.save(self.sequence)
        model.reset()
        model.restore(state)


Edit = Truncate | Copy | Shift | Restore
"""Each acts on sequence 0."""
Step = Batch | Edit


def histories(steps: Sequence[Step]) -> list[Ids]:
    """For each output that is compared, the ids that give it in a new context."""
    held: defaultdict[int, Ids] = defaultdict(tuple)
    found = []
    for step in steps:
        match step:
            case Batch(batch, last):
                for sequence, ids in batch.items():
                    whole = held[sequence] = held[sequence] + ids
                    found += [whole[: len(whole) - it] for it in range(min(last, len(ids)))][::-1]
            case Truncate(length):
                held[0] = held[0][:length]
            case Copy(target):
                held[target] = held[0]
            case Shift():
                raise UnsupportedError(
                    "a shifted cache keeps traces of the dropped ids, so no fresh run is like it"
                )
    return found
