"""Keep the baseline's tensors, within a fixed number of bytes whatever the model and the prompt.

If not all tokens fit, only the last few of each batch are kept. The others are then overwritten
with copies of those at the end of every block, on both sides, so that all of them still enter each
block with the same values.
"""

import math
import pickle
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from llama_bindings import Tensor
from llama_bisect.oracles.output.divergence import Numbers
from llama_bisect.oracles.output.operations.graph import Node, Walker, does_work, outermost_axis
from llama_bisect.oracles.output.operations.precision import Exact
from llama_bisect.oracles.output.steps import Edit, Ids
from llama_bisect.oracles.output.tasks import BATCH, INDEX, STEPS

_LARGEST = 16 << 20  # bytes of one tensor; a larger one's error shows in those that read it
_LARGEST_IF_NOT_BY_TOKEN = 1 << 20
_MOST_OUTPUTS = 8  # a row of logits can take a megabyte

WorkOut = Callable[[Node, Tensor, Callable[[Tensor], Numbers | None]], Exact | None]


@dataclass(frozen=True)
class Feed:
    """Ids that llama.cpp computes in one graph. Several sequences are always kept whole."""

    sequences: Mapping[int, Ids]
    kept: int
    edits: tuple[Edit, ...] = ()
    """What is done to the cache first."""
    is_for_the_encoder: bool = False

    @cached_property
    def size(self) -> int:
        return sum(map(len, self.sequences.values()))

    @property
    def path(self) -> str:
        return STEPS if self.size == len(self.sequences) else BATCH

    def _axis(self, shape: tuple[int, ...]) -> int | None:
        """Results are nearly always laid out token by token."""
        axis = outermost_axis(shape)
        return axis if shape[axis] == self.size else None

    @property
    def is_whole(self) -> bool:
        return self.kept == self.size

    @property
    def outputs(self) -> int:
        """The same number for each sequence."""
        count = len(self.sequences)
        return min(self.kept, _MOST_OUTPUTS) // count * count

    def rows(self, shape: tuple[int, ...]) -> int:
        """The number of tokens in the kept part of a tensor, or 1 if its layout hides it."""
        extent = next((it for it in shape if it != 1), 1)
        return extent if extent in (self.kept, self.outputs) else 1

    def part(self, tensor: Tensor) -> Tensor | None:
        """The part of a tensor that is kept."""
        largest = _LARGEST
        if not self.is_whole and (axis := self._axis(tensor.shape)) is not None:
            tensor = tensor.part(self.size - self.kept, self.kept, axis)
        elif not self.is_whole and self.rows(tensor.shape) == 1:
            largest = _LARGEST_IF_NOT_BY_TOKEN
        return tensor if tensor.is_readable and 4 * math.prod(tensor.shape) <= largest else None

    def read(self, tensor: Tensor) -> Numbers | None:
        part = self.part(tensor)
        return part.read() if part else None

    def force(self, tensor: Tensor, values: Numbers, all_tokens: bool) -> None:
        part, axis = self.part(tensor), self._axis(tensor.shape)
        assert part
        values = values.reshape(part.shape)
        if all_tokens and not self.is_whole and axis is not None:
            tensor.write(values.take(np.arange(-self.size, 0) % self.kept, axis))
        else:
            part.write(values)


class Stored(NamedTuple):
    start: int
    shape: tuple[int, ...]
    dtype: str

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass
class Index:
    feeds: list[Feed] = field(default_factory=list)
    starts: list[int] = field(default_factory=list)
    """The first node of each feed."""
    nodes: list[Node] = field(default_factory=list)
    values: dict[int, Stored] = field(default_factory=dict)
    exact: dict[int, Stored] = field(default_factory=dict)
    rounding: dict[int, float] = field(default_factory=dict)
    outputs: dict[int, Stored] = field(default_factory=dict)
    """The logits or the embedding of each feed, as llama.cpp handed them out."""


class Recorder:
    """Each feed has its share of the bytes. Beyond that, only the ends of its blocks are kept."""

    def __init__(
        self, file: BinaryIO, exact: WorkOut, feeds: Sequence[Feed], most_bytes: int
    ) -> None:
        self._file, self._exact = file, exact
        self._bytes_for_a_token, self._limit = most_bytes // sum(it.kept for it in feeds), 0
        self._walker = Walker()
        self.index = Index(nodes=self._walker.nodes)
        self._node: Node | None = None

    def start(self, feed: Feed) -> None:
        self._feed = feed
        self._limit += feed.kept * self._bytes_for_a_token
        self._walker.start_graph(feed.size)
        self.index.feeds.append(feed)
        self.index.starts.append(len(self.index.nodes))

    def wants(self, tensor: Tensor) -> bool:
        self._walker.note(tensor)
        if not does_work(tensor):
            return False
        self._node = node = self._walker.describe(tensor)
        if node and node.has_a_twin_type and self._has_room:
            exact = self._exact(node, tensor, self._feed.read)
            if exact and np.isfinite(exact.values).all():
                self.index.exact[node.index] = self._store(exact.values)
                self.index.rounding[node.index] = exact.rounding
        return True

    def see(self, tensor: Tensor) -> None:
        if not (node := self._node) or not node.has_a_twin_type:
            return
        if (self._has_room or node.ends_a_block) and (
            values := self._feed.read(tensor)
        ) is not None:
            self.index.values[node.index] = self._store(values)
            if node.ends_a_block and not self._feed.is_whole:
                self._feed.force(tensor, values, all_tokens=True)

    def finish(self, output: Numbers | None) -> None:
        if output is not None:
            self.index.outputs[len(self.index.feeds) - 1] = self._store(output)

    @property
    def _has_room(self) -> bool:
        return self._file.tell() < self._limit

    def _store(self, values: Numbers) -> Stored:
        stored = Stored(self._file.tell(), values.shape, values.dtype.str)
        self._file.write(values.tobytes())
        return stored

    def save(self, folder: Path) -> None:
        (folder / INDEX).write_bytes(pickle.dumps(self.index))


class Recording:
    """Tensors are read one at a time, so that the memory needed does not grow with the file."""

    def __init__(self, index: Path, values: BinaryIO) -> None:
        self.index: Index = pickle.loads(index.read_bytes())
        self._file = values

    def read(self, stored: Stored) -> Numbers:
        self._file.seek(stored.start)
        data = self._file.read(stored.size * np.dtype(stored.dtype).itemsize)
        return np.frombuffer(data, stored.dtype).reshape(stored.shape)

    def values(self, node: int) -> Numbers:
        return self.read(self.index.values[node])

    def feeds_up_to(self, node: int) -> list[Feed]:
        return self.index.feeds[: bisect_right(self.index.starts, node)]

    def nodes_of(self, feed: int) -> list[Node]:
        starts = [*self.index.starts, len(self.index.nodes)]
        return self.index.nodes[starts[feed] : starts[feed + 1]]
