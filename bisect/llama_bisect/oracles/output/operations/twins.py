"""Match a revision's tensors with their twins in a recording, and say how two twins differ."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

from llama_bisect.observations import TensorError
from llama_bisect.oracles.output.divergence import Numbers
from llama_bisect.oracles.output.operations.bounds import SINGLE
from llama_bisect.oracles.output.operations.findings import Changed, Finding
from llama_bisect.oracles.output.operations.graph import PRODUCTS, VISIBLE_KEYS, Node
from llama_bisect.oracles.output.operations.precision import relative_error
from llama_bisect.oracles.output.operations.recording import Recording

_NEAR = 0.3  # tensors that have nothing to do with each other are 1 or more apart
_SHOWN = 6  # operations on each side of a rewrite


@dataclass(frozen=True)
class Match:
    twin: Node
    error: float
    is_by_values: bool
    """The graphs do not show that the two stand for each other."""


class Twins:
    """The recorded tensors of one feed."""

    def __init__(self, recording: Recording, number: int) -> None:
        self._recording, self._feed = recording, recording.index.feeds[number]
        self._nodes = [
            it for it in recording.nodes_of(number) if it.index in recording.index.values
        ]
        self._block = self._nodes[0].index if self._nodes else 0
        self._forced: set[int] = set()
        self._by_key: defaultdict[Hashable, list[Node]] = defaultdict(list)
        for old in self._nodes:
            self._by_key[_key(old, old.sources)].append(old)
            self._by_key[old.anchor].append(old)

    def match(
        self, node: Node, values: Numbers, sources: Sequence[int | None], slack: float
    ) -> Match | None:
        """Match by the twins of a node's `sources`, else by its anchor, and else by its values."""
        for key in filter(None, (_key(node, sources), node.anchor)):
            if match := self._nearest(self._by_key.get(key, ()), values, is_by_values=False):
                return match
        match = self._nearest(self._two_blocks(), values, is_by_values=True)
        return match if match and match.error < max(_NEAR, min(slack, 2 * _NEAR)) else None

    def is_forced(self, twin: Node) -> bool:
        return twin.index in self._forced

    def note_forced(self, twin: Node) -> None:
        self._forced.add(twin.index)
        if twin.ends_a_block:
            self._block = max(self._block, twin.index)

    def _two_blocks(self) -> Iterable[Node]:
        ends = 0
        for old in self._nodes:
            if old.index >= self._block and ends < 2:
                ends += old.ends_a_block and old.index > self._block
                yield old

    def _nearest(self, nodes: Iterable[Node], values: Numbers, is_by_values: bool) -> Match | None:
        """A copy is as near as its source. Then the later stands for both."""
        matches = []
        for old in nodes:
            stored = self._recording.index.values[old.index]
            if (stored.size, stored.dtype) == (values.size, values.dtype.str):
                rows = self._feed.rows(stored.shape)
                error = relative_error(self._recording.read(stored), values, rows)
                matches.append(Match(old, error, is_by_values))
        return min(matches, key=lambda it: (it.error, -it.twin.index), default=None)

    def difference(self, new: Sequence[Node], twin: Node, error: float, bound: float) -> Finding:
        """`new` leads from tensors with the baseline's values to the one that has this twin."""
        old = self._unforced_up_to(twin)
        before, after = (
            {k: v for it in side for k, v in it.settings.items()} for side in (old, new)
        )
        pairs = (Changed(name, before[name], after[name]) for name in before if name in after)
        changes = tuple(change for change in pairs if expected_error(change, 1) > SINGLE)
        olds, news = (tuple(it.operation for it in side) for side in (old, new))
        olds = () if twin.index in self._forced else olds
        culprit = next((it for it in new if changes and changes[0].name in it.settings), new[-1])
        has_weights = culprit.operation in PRODUCTS and culprit.weights and olds == news
        return Finding(
            tensor=error_of(culprit, error, bound),
            path=self._feed.path,
            places=frozenset(it.place for it in old),
            changes=changes,
            rewritten=None if olds == news else (olds[-_SHOWN:], news[-_SHOWN:]),
            weight_type=culprit.source_types[0] if has_weights else "",
            is_by_bound=not changes,
            index=new[-1].index,
            twin=twin.index,
        )

    def _unforced_up_to(self, twin: Node) -> list[Node]:
        """The baseline's nodes that lead to one from tensors that both sides have."""
        nodes, found = self._recording.index.nodes, {twin.index}
        pending = [] if twin.index in self._forced else [twin.index]
        while pending:
            for index in nodes[pending.pop()].sources:
                if index not in found and index not in self._forced and index > self._block:
                    found.add(index)
                    pending.append(index)
        return [nodes[index] for index in sorted(found)]


def _key(node: Node, sources: Sequence[int | None]) -> Hashable:
    """The order of the sources is left out, since sums and products do not depend on it."""
    return node.operation, node.weights, frozenset(sources)


def error_of(node: Node, error: float, bound: float) -> TensorError:
    facts = node.name, node.layer, node.operation, node.type, node.source_types
    return TensorError(*facts, error, bound)


def expected_error(change: Changed, seen: float) -> float:
    """The error that a changed setting would cause, if nothing made up for it."""
    _, old, new = change
    if old == new:
        return 0
    if isinstance(old, tuple) or isinstance(new, tuple):
        return seen if change.name == VISIBLE_KEYS else 1
    # Where an older revision had no such parameter, its bytes can read as a tiny number.
    share = abs(new - old) / max(abs(old), abs(new), SINGLE**4)
    if change.name == "eps" and share > SINGLE:  # its effect depends on the size of the input
        return seen
    return share if math.isfinite(share) else 1
