"""Record every tensor of a run in a few numbers, and find where two runs part."""

import json
import re
from collections import Counter
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np

from llama_bindings import Tensor
from llama_bisect.observations import TensorError
from llama_bisect.oracles.output.divergence import Numbers, of_vectors
from llama_bisect.oracles.output.tasks import Noise

_SKETCH = 256  # numbers for each tensor, which keep a distance to within about 5%
_NO_WORK = ("NONE", "VIEW", "RESHAPE", "PERMUTE", "TRANSPOSE")
_LAYER = re.compile(r"-(\d+)(?: |$)|^cache_\w+_l(\d+)")
_NAMELESS = re.compile(r"node_\d+|leaf_\d+|$| ")
_LAYER_RESULT = re.compile(r"(l_out|layer_out)-\d+$|result_")
_FLOATS = ("f32", "f16", "bf16")


def is_product(tensor: Tensor) -> bool:
    return tensor.operation in ("MUL_MAT", "MUL_MAT_ID") and tensor.type == "f32"


def add_noise(tensor: Tensor, noise: Noise, random: np.random.Generator) -> None:
    size = noise.with_floats if tensor.source_types[0] in _FLOATS else noise.with_quantised
    values = tensor.read()
    tensor.write(values * (1 + size * (2 * random.random(values.shape, np.float32) - 1)))


@lru_cache(maxsize=8)
def _signs(count: int) -> Numbers:
    """numpy keeps this generator's stream the same for ever, so cached sketches stay comparable."""
    return np.random.RandomState(0).randint(0, 2, count, np.int8) * 2 - 1


def sketch(values: Numbers) -> Numbers:
    """Sum the values into a few buckets, under fixed random signs."""
    padded = np.zeros(-(-values.size // _SKETCH) * _SKETCH)
    padded[: values.size] = values.ravel()
    padded[np.isneginf(padded)] = 0  # what a mask hides
    return np.asarray((padded * _signs(padded.size)).reshape(-1, _SKETCH).sum(axis=0))


@dataclass
class Node:
    name: str
    layer: int | None
    operation: str
    type: str
    source_types: list[str]
    shapes: list[list[int]]
    """One for each graph, such as each step of a generation."""


class Recorder:
    """Tensors get keys that hold across revisions, which the numbers in `node_12` do not."""

    def __init__(self, only_layers: bool) -> None:
        self._only_layers = only_layers
        self._nodes: dict[str, Node] = {}
        self._sketches: dict[str, Numbers] = {}
        self.start_graph(is_recorded=False)

    def start_graph(self, is_recorded: bool) -> None:
        self._is_recording = is_recorded
        self._last_name = "the input"
        self._layer: int | None = None
        self._seen: Counter[str] = Counter()

    def wants(self, tensor: Tensor) -> bool:
        if self._only_layers and not _LAYER_RESULT.match(tensor.name):
            return False
        return self._is_recording and tensor.is_readable and tensor.operation not in _NO_WORK

    def record(self, tensor: Tensor) -> None:
        name = tensor.name
        if _NAMELESS.match(name):
            name = f"(unnamed, after {self._last_name})"
        else:
            self._last_name = name
            if number := _LAYER.search(name):
                self._layer = int(number[1] or number[2])
            elif name.startswith("result_"):
                self._layer = None
        kind = f"{name} {tensor.operation}"
        self._seen[kind] += 1
        key = f"{kind} {self._seen[kind]}"
        new = Node(name, self._layer, tensor.operation, tensor.type, [*tensor.source_types], [])
        node = self._nodes.setdefault(key, new)
        # Each graph's share is turned further, so that their errors do not cancel.
        share = np.roll(sketch(tensor.read()), len(node.shapes))
        self._sketches[key] = self._sketches.get(key, 0) + share
        node.shapes.append([extent for extent in tensor.shape if extent != 1])

    def save(self, folder: Path) -> None:
        nodes = {key: vars(node) for key, node in self._nodes.items()}
        (folder / "nodes.json").write_text(json.dumps(nodes))
        np.save(folder / "sketches.npy", np.array([self._sketches[key] for key in nodes]))


def _load(folder: Path) -> dict[str, tuple[Node, Numbers]]:
    nodes = json.loads((folder / "nodes.json").read_text())
    sketches = np.load(folder / "sketches.npy")
    return {key: (Node(**nodes[key]), row) for key, row in zip(nodes, sketches, strict=True)}


def errors(before: Path, after: Path, noisy_before: Path, least: float) -> list[TensorError]:
    """Of the tensors that both runs have, in their order. No rounding is below `least`."""
    old, noisy, found = _load(before), _load(noisy_before), []
    for key, (node, values) in _load(after).items():
        if key in old and key in noisy and old[key][0].shapes == node.shapes:
            error = of_vectors(old[key][1], values)
            rounding = max(least, of_vectors(old[key][1], noisy[key][1]))
            facts = node.name, node.layer, node.operation, node.type, tuple(node.source_types)
            found.append(TensorError(*facts, error, rounding))
    return found
