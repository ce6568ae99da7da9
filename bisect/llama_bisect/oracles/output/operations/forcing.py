"""One pass over a revision's graphs, in which every operation gets the baseline's inputs.

Each tensor is matched with its twin in the recording. If the two agree within the operation's
bound, it is overwritten with the twin, so that no rounding piles up. If they do not, it is a
suspect and is left as it is. A later tensor that agrees again clears it, as happens after a moved
scale. A suspect that reaches the end of its block is a finding.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Hashable
from dataclasses import dataclass, replace

from llama_bindings import Tensor, UnsupportedError
from llama_bisect.observations import TensorError
from llama_bisect.oracles.output.divergence import Numbers
from llama_bisect.oracles.output.operations.bounds import (
    SINGLE,
    Bounds,
    is_for_each_token,
    is_part_of_attention,
)
from llama_bisect.oracles.output.operations.findings import Finding
from llama_bisect.oracles.output.operations.fusion import BlockEnd
from llama_bisect.oracles.output.operations.graph import PRODUCTS, Node, Walker, does_work
from llama_bisect.oracles.output.operations.precision import Residuals, relative_error
from llama_bisect.oracles.output.operations.recording import Feed, Recording
from llama_bisect.oracles.output.operations.twins import Match, Twins, error_of, expected_error

# A difference that has shrunk so many times was made up for. Attention can shrink one tenfold, so
# the smaller number holds only after a second edit of the graph, or if the twin may be a wrong one.
_UNDONE, _PROBABLY_UNDONE = 200, 8
_FAR = 0.1
_MAGNIFIED = 4  # how far rounding that is overwritten here may grow in a fused block
_LAST_BITS = 2**-20
_REORDERED = "parts are joined in another order"
_OUTPUT = "the copy of the output"

Kernel = tuple[str, str, str]
"""An operation, the type of its weights and the way of feeding."""


@dataclass(frozen=True)
class _State:
    """By default, that of a tensor with the baseline's values."""

    twin: int | None = None
    unforced: tuple[Node, ...] = ()
    """The nodes that lead to it from tensors with the baseline's values, and itself."""
    edits: frozenset[Hashable] = frozenset()
    """How those differ from the baseline's graph."""
    slack: float = 0
    """How far rounding may have moved it."""
    suspect: Finding | None = None

    @property
    def size(self) -> float:
        return self.suspect.tensor.error if self.suspect else 0

    def outlives(self, error: float, size: float) -> bool:
        is_likely = len(self.edits) > 1 or (bool(self.edits) and size > _FAR)
        return error >= size / (_PROBABLY_UNDONE if is_likely else _UNDONE)

    def reaches_the_end(self, error: float) -> bool:
        """The sum that ends a block dilutes a difference, which is not to make up for it."""
        return error > (self.size / _UNDONE if self.size > _FAR else _LAST_BITS)


class Forcing:
    """Differences at `known` places are overwritten, which shows those that they would hide.

    For `faulty` kernels, no difference counts as rounding.
    """

    def __init__(
        self,
        recording: Recording,
        bounds: Bounds,
        known: Collection[str] = (),
        faulty: Collection[Kernel] = (),
    ) -> None:
        self._recording, self._bounds, self._known, self._faulty = recording, bounds, known, faulty
        self._walker, self._states = Walker(), dict[int, _State]()
        self._number, self._asked, self._block_bound = -1, 0, 0.0
        self._has_unkept_tokens = False
        self.node: Node | None = None
        self.compared = 0
        self.findings: dict[int, Finding] = {}
        self.residuals: defaultdict[Kernel, Residuals] = defaultdict(Residuals)
        self.largest: dict[str, float] = {}
        self.first_to_differ: Finding | None = None
        self.loosest: Finding | None = None
        self.layers: dict[int, TensorError] = {}
        self.ends: dict[int, BlockEnd] = {}

    def start(self, feed: Feed) -> None:
        self._number += 1
        self._has_unkept_tokens |= not feed.is_whole
        self._feed, self._twins = feed, Twins(self._recording, self._number)
        self._first = len(self._walker.nodes)
        self._walker.start_graph(feed.size)

    def wants(self, tensor: Tensor) -> bool:
        self._asked += 1
        self._walker.note(tensor)
        self.node = self._walker.describe(tensor) if does_work(tensor) else None
        if self.node and self.node.ids:
            self._require_the_same_order(self.node.ids)
        return does_work(tensor)

    def see(self, tensor: Tensor) -> None:
        if not (node := self.node):
            return
        state, bound, match = self._inherited(node), self._bounds.of(node), None
        self._block_bound = max(self._block_bound, bound)
        if (values := self._feed.read(tensor) if node.has_a_twin_type else None) is not None:
            sources = [self._states[index].twin for index in node.sources]
            match = self._twins.match(node, values, sources, state.slack + bound)
            if match and node.operation == "CONCAT" and tuple(sources) != match.twin.sources:
                state = replace(state, edits=state.edits | {_REORDERED})
        if (not match or match.is_by_values) and not is_part_of_attention(node):
            state = replace(state, edits=state.edits | {(node.operation, str(node.settings))})
        if match and values is not None:
            self._block_bound = max(self._block_bound, self._bounds.of(match.twin))
            state = self._judge(node, values, state, match)
            if match.twin.ends_a_block:
                state = self._end_block(node, values, state, match)
            if not state.unforced:
                self._force(tensor, match)
        elif node.writes_a_cache and len(state.unforced) == 1:
            state = _State()  # attention's bound covers the cache's rounding
        else:
            state = replace(state, slack=state.slack + bound)
        self._states[node.index] = state

    def finish(self, output: Numbers | None) -> None:
        """The output ends the last block, whatever the revision has computed it from."""
        last = self._walker.nodes[-1]
        state, stored = self._states[last.index], self._recording.index.outputs.get(self._number)
        error, bound = state.size, state.slack + SINGLE + self._unkept_slack(last, ())
        if output is not None and stored:
            old = self._recording.read(stored)
            error = relative_error(old, output, len(old)) if old.shape == output.shape else math.inf
        if state.suspect and error:
            self._confirm(state.suspect, error)
        elif error > bound and state.unforced:
            twin = self._recording.nodes_of(self._number)[-1]
            self._confirm(self._twins.difference(state.unforced, twin, error, bound), error)
        elif error > bound:
            tensor = replace(error_of(last, error, bound), operation=_OUTPUT, layer=None)
            places = frozenset([_OUTPUT])
            self._confirm(Finding(tensor, self._feed.path, places, index=last.index), error)

    def _require_the_same_order(self, ids: tuple[int, ...]) -> None:
        """A library is free to arrange the sequences of a batch as it likes."""
        recorded = {it.ids for it in self._recording.nodes_of(self._number) if it.ids}
        if len(self._feed.sequences) > 1 and recorded and ids not in recorded:
            raise UnsupportedError("the two sides put a batch's sequences in different orders")

    def _inherited(self, node: Node) -> _State:
        sources = [self._states[index] for index in (*node.sources, *node.cached)]
        unforced = {it.index: it for source in sources for it in source.unforced}
        return _State(
            unforced=(*(it for it in unforced.values() if it.index >= self._first), node),
            edits=frozenset(edit for source in sources for edit in source.edits),
            slack=max((source.slack for source in sources), default=0),
            suspect=max(sources, key=lambda source: source.size, default=_State()).suspect,
        )

    def _force(self, tensor: Tensor, match: Match) -> None:
        twin = match.twin
        self._twins.note_forced(twin)
        if not twin.ends_a_block:
            self._block_bound = max(self._block_bound, _MAGNIFIED * match.error)
        if match.error or (twin.ends_a_block and not self._feed.is_whole):
            self._feed.force(tensor, self._recording.values(twin.index), twin.ends_a_block)

    def _unkept_slack(self, node: Node, shape: tuple[int, ...]) -> float:
        """Tokens that were not kept may carry a block's rounding, once anything has differed."""
        if not self._has_unkept_tokens or not self.first_to_differ:
            return 0
        is_by_token = self._feed.rows(shape) > 1 or self._feed.kept == 1
        return 0 if is_by_token and is_for_each_token(node) else self._bounds.after_rounding

    def _judge(self, node: Node, values: Numbers, state: _State, match: Match) -> _State:
        """A state with nothing unforced says that the tensor is to get the baseline's values."""
        twin, error = match.twin, match.error
        self.compared += 1
        if not error:
            return _State(twin.index)
        finding, is_rounding = self._measure(node, values, state, match)
        state = replace(state, twin=twin.index, edits=state.edits | set(finding.changes))
        state = replace(state, slack=finding.tensor.rounding)
        lasts = (
            state.reaches_the_end(error) if twin.ends_a_block else state.outlives(error, state.size)
        )
        if state.suspect and lasts:
            return state
        self.largest[twin.place] = max(error, self.largest.get(twin.place, 0))
        self.first_to_differ = self.first_to_differ or finding
        expected = max((expected_error(change, error) for change in finding.changes), default=0)
        if is_rounding and not (expected and state.outlives(error, expected)):
            self.loosest = max(self.loosest or finding, finding, key=_share_of_its_bound)
            return _State(twin.index)
        is_known = not finding.places.isdisjoint(self._known)
        return _State(twin.index) if is_known else replace(state, suspect=finding)

    def _measure(
        self, node: Node, values: Numbers, state: _State, match: Match
    ) -> tuple[Finding, bool]:
        """The difference, and whether its size is that of rounding."""
        twin, error, index = match.twin, match.error, self._recording.index
        bound = self._bounds.of(node)
        if not self._twins.is_forced(twin):  # or else its own rounding is behind us
            bound = max(bound, self._bounds.of(twin, index.rounding.get(twin.index, 0)))
        bound += state.slack + self._unkept_slack(node, values.shape)
        has_the_same_inputs = len(state.unforced) == 1 and not match.is_by_values
        is_rounding = error <= bound
        if has_the_same_inputs and twin.index in index.exact and error > SINGLE:
            is_rounding = self._is_rounding_by_the_textbook(values, match, bound)
        if is_rounding or error > bound:
            return self._twins.difference(state.unforced, twin, error, bound), is_rounding
        finding = self._twins.difference(state.unforced, twin, error, SINGLE)
        return replace(finding, is_by_bound=False), False

    def _is_rounding_by_the_textbook(self, values: Numbers, match: Match, bound: float) -> bool:
        twin, recording = match.twin, self._recording
        exact = recording.read(recording.index.exact[twin.index])
        residuals = Residuals.of(recording.values(twin.index), values, exact)
        if twin.operation not in PRODUCTS:
            return match.error <= bound or (
                residuals.is_much_closer and residuals.shows(match.error)
            )
        kernel = twin.operation, twin.source_types[0], self._feed.path
        if kernel in self._faulty or not residuals.shows(match.error):
            return False
        if is_rounding := residuals.is_within(bound):
            self.residuals[kernel].add(residuals)
        return is_rounding

    def _end_block(self, node: Node, values: Numbers, state: _State, match: Match) -> _State:
        self.ends[self._asked] = BlockEnd(match.twin, values, self._block_bound)
        self._block_bound = 0
        if state.suspect:
            self._confirm(state.suspect, match.error)
        if (layer := match.twin.layer) is not None:
            own = error_of(node, match.error, SINGLE)
            self.layers[layer] = max(own, self.layers.get(layer, own), key=lambda it: it.error)
        return _State(match.twin.index)

    def _confirm(self, suspect: Finding, effect: float) -> None:
        earlier = self.findings.get(suspect.index, suspect)
        self.findings[suspect.index] = replace(suspect, effect=max(effect, earlier.effect))


def _share_of_its_bound(finding: Finding) -> float:
    return finding.tensor.error / max(SINGLE, finding.tensor.rounding)
