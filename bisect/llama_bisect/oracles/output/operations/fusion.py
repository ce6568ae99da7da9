"""Compare at the ends of blocks alone, which lets a backend fuse the operations between them.

A revision's fused blocks are held against its own unfused ones, from the baseline's inputs, so this
finds nothing but faults of fusion.
"""

import statistics
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace

from llama_bindings import Tensor
from llama_bisect.oracles.output.divergence import Numbers
from llama_bisect.oracles.output.operations.findings import FUSED, Finding
from llama_bisect.oracles.output.operations.graph import Node
from llama_bisect.oracles.output.operations.precision import row_errors
from llama_bisect.oracles.output.operations.recording import Feed, Recording
from llama_bisect.oracles.output.operations.twins import error_of


@dataclass(frozen=True)
class BlockEnd:
    twin: Node
    values: Numbers
    """What the revision computed there, one operation at a time."""
    bound: float
    """How far the rounding of either side may have moved those."""


class Fusing:
    """`ends` are numbered as the hook is asked about them."""

    def __init__(self, recording: Recording, ends: Mapping[int, BlockEnd]) -> None:
        self._recording, self._ends, self._asked = recording, ends, 0
        self._errors: defaultdict[tuple[str, str], list[tuple[float, BlockEnd]]] = defaultdict(list)

    def start(self, feed: Feed) -> None:
        self._feed = feed

    def wants(self, tensor: Tensor) -> bool:
        self._asked += 1
        return self._asked in self._ends

    def see(self, tensor: Tensor) -> None:
        end, recording = self._ends[self._asked], self._recording
        old, values = recording.values(end.twin.index), self._feed.read(tensor)
        if values is None or values.size != old.size:
            return
        # Errors are held against what the block adds, which can be a small part of the sum.
        added = recording.index.values.get(end.twin.branch or -1)
        scale = recording.read(added) if added and added.size == old.size else old
        rows = (it.reshape(self._feed.rows(old.shape), -1) for it in (end.values, values, scale))
        errors = self._errors[end.twin.place, self._feed.path]
        errors += [(float(error), end) for error in row_errors(*rows)]
        self._feed.force(tensor, old, all_tokens=True)

    def finish(self, output: Numbers | None) -> None:
        pass

    @property
    def findings(self) -> list[Finding]:
        """Most tokens and layers must err, since rounding can flip a choice of experts."""
        found = []
        for (place, path), errors in self._errors.items():
            if beyond := [end for error, end in errors if error > end.bound]:
                typical, first = statistics.median_low(it for it, _ in errors), beyond[0]
                tensor = replace(error_of(first.twin, typical, first.bound), operation=FUSED)
                layers = tuple(sorted({end.twin.layer or 0 for end in beyond}))
                places = frozenset([f"{FUSED} up to {place}"])
                if 2 * len(beyond) > len(errors):
                    found.append(
                        Finding(
                            tensor, path, places, layers=layers, effect=typical, largest=typical
                        )
                    )
        return found
