"""Describe a graph's operations in terms that hold across revisions.

Tensors get renamed, but the names of a GGUF's weights never change, so places are named by those.
"""

import math
import re
import struct
from dataclasses import dataclass

import numpy as np

from llama_bindings import Tensor
from llama_bisect.oracles.output.operations.findings import Setting

PRODUCTS = ("MUL_MAT", "MUL_MAT_ID")
ATTENTION = "FLASH_ATTN_EXT"
_LEAF = "NONE"
_NO_WORK = (_LEAF, "VIEW", "RESHAPE", "PERMUTE", "TRANSPOSE")
_WEIGHT = re.compile(r"blk\.\d+\.|\.(weight|bias)$")
_COPY = re.compile(r"^[^#]*#(?=.*#)|#\d+$")  # around the name of what another backend holds
_LAYER = re.compile(r"-(\d+)(?: |$)|blk\.(\d+)\.")
_MOST_READ = 1 << 23  # numbers

# The start of `op_params`, in struct's codes and by name. `_` is one that does not count.
_PARAMETERS = {
    "ROPE": (
        "5i6f",
        "_ n_dims mode _ n_ctx_orig freq_base freq_scale"
        " ext_factor attn_factor beta_fast beta_slow",
    ),
    "RMS_NORM": ("f", "eps"),
    "NORM": ("f", "eps"),
    "L2_NORM": ("f", "eps"),
    "SOFT_MAX": ("2f", "scale max_bias"),
    ATTENTION: ("3f", "scale max_bias logit_softcap"),
    "SCALE": ("2f", "factor bias"),
    "CLAMP": ("2f", "min max"),
}
VISIBLE_KEYS = "the number of keys that the mask shows"


@dataclass(frozen=True)
class Node:
    index: int
    """It counts on from one graph to the next."""
    name: str
    operation: str
    type: str
    source_types: tuple[str, ...]
    layer: int | None
    sources: tuple[int, ...]
    """The nodes that it reads."""
    cached: tuple[int, ...]
    """The nodes that last wrote to the caches that it reads."""
    weights: tuple[str, ...]
    place: str
    """The operation and the nearest weight before it. It is the same in every layer."""
    anchor: tuple[str, ...]
    """It is the same in any revision, whatever leads up to the node. Most nodes have none."""
    branch: int | None
    """If the node ends a block by adding its result to its input, that result."""
    writes_a_cache: bool
    settings: dict[str, Setting]
    score_size: float
    """For attention: the queries' length, times the largest number in a key, times the scale."""
    ids: tuple[int, ...]
    """The tokens, if it looks up their embeddings."""

    @property
    def ends_a_block(self) -> bool:
        return self.branch is not None

    @property
    def has_a_twin_type(self) -> bool:
        """Other types are casts and caches, which revisions place as they like."""
        return self.type in ("f32", "i32") and not self.writes_a_cache


def does_work(tensor: Tensor) -> bool:
    return tensor.operation not in _NO_WORK and all(tensor.shape)


def outermost_axis(shape: tuple[int, ...]) -> int:
    return next((axis for axis, extent in enumerate(shape) if extent != 1), 0)


def weight_name(tensor: Tensor) -> str:
    """The name of the weight that a tensor is, or is a view or a copy of. Else it is empty."""
    base = tensor.base
    name = _COPY.sub("", base.name)
    return name if base.operation == _LEAF and _WEIGHT.search(name) else ""


class Walker:
    """It must be shown every tensor, in order."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._writers: dict[str, int] = {}
        self._peaks: dict[str, float] = {}  # the largest number in each cache
        self.start_graph(0)

    def start_graph(self, tokens: int) -> None:
        self._tokens, self._first = tokens, len(self.nodes)
        self._by_address: dict[int, int] = {}
        self._address_of: dict[str, int] = {}
        self._ancestors: dict[int, int] = {}  # as sets of bits, and with the node itself
        self._products = 0
        self._masks: dict[int, Setting] = {}

    def note(self, tensor: Tensor) -> None:
        """A copy on another backend can be traced back to its origin only by its name."""
        self._address_of[tensor.name] = tensor.base.address

    def describe(self, tensor: Tensor) -> Node | None:
        """None for one that only prepares an input, such as the cast of a mask.

        That includes the shift of a quantised cache, which revisions keep in different bases.
        """
        inputs = tensor.sources
        weights, sources, cached = [], [], []
        for source in filter(None, inputs):
            base = source.base
            address = self._origin(base)
            if weight := weight_name(base):
                weights.append(weight)
            elif address in self._by_address:
                sources.append(self._by_address[address])
            elif base.operation == _LEAF and (cache := _cache_name(base)) in self._writers:
                cached.append(self._writers[cache])
        is_quantised = not all(source.is_readable for source in inputs if source)
        if not (weights or sources or (cached and not is_quantised)):
            self._by_address.pop(tensor.address, None)
            return None

        index, base, operation = len(self.nodes), tensor.base, tensor.operation
        latest = self.nodes[max(sources + cached)] if sources or cached else None
        stem = re.sub(r"\d+\.", "", weights[0]) if weights else ""
        branch = self._branch(sources) if operation == "ADD" else None
        self._link(index, sources, is_product=bool(weights) and operation in PRODUCTS)
        anchor = (operation, *weights) if weights else ()
        if branch is not None:
            last_product = (self._ancestors[branch] & self._products).bit_length() - 1
            anchor = "end", *self.nodes[self._first + last_product].weights
        settings = self._settings(tensor, inputs)
        is_a_result = tensor.name.startswith("result_")
        is_attention = operation == ATTENTION or (operation == "MUL_MAT" and not weights)
        node = Node(
            index=index,
            name=tensor.name,
            operation=operation,
            type=tensor.type,
            source_types=tensor.source_types,
            layer=_layer([*weights, tensor.name], None if weights or is_a_result else latest),
            sources=tuple(sources),
            cached=tuple(cached),
            weights=tuple(weights),
            place=f"{operation} {stem or (latest and latest.place.partition(' ')[2])}",
            anchor=anchor,
            branch=branch,
            writes_a_cache=base.operation == _LEAF,
            settings=settings,
            score_size=self._score_size(tensor, settings.get("scale")) if is_attention else 0,
            ids=_numbers(inputs[1]) if anchor == ("GET_ROWS", "token_embd.weight") else (),
        )
        self.nodes.append(node)
        if node.writes_a_cache:
            self._writers[base.name] = index
            self._peaks[base.name] = max(self._peaks.get(base.name, 0), _peak(inputs[0]))
        else:
            self._by_address[base.address] = index
        return node

    def _origin(self, base: Tensor) -> int | None:
        """An input has none, although it may lie where a node of a cache's shift lay before."""
        if base.operation != _LEAF:
            return base.address
        return self._address_of.get(_COPY.sub("", base.name)) if "#" in base.name else None

    def _link(self, index: int, sources: list[int], is_product: bool) -> None:
        own = 1 << (index - self._first)
        self._ancestors[index] = own
        for source in sources:
            self._ancestors[index] |= self._ancestors[source]
        if is_product:
            self._products |= own

    def _branch(self, sources: list[int]) -> int | None:
        """A block's result is computed from its input, by way of at least one weight matrix."""
        if len(sources) != 2:
            return None
        start, result = sorted(sources, key=self._before_selection)
        before, after = (self._ancestors[self._before_selection(it)] for it in (start, result))
        return result if before & after == before and after & ~before & self._products else None

    def _before_selection(self, index: int) -> int:
        """The last layer drops the tokens whose logits are not wanted, from both terms."""
        node = self.nodes[index]
        return node.sources[0] if node.operation == "GET_ROWS" and node.sources else index

    def _settings(self, tensor: Tensor, inputs: tuple[Tensor | None, ...]) -> dict[str, Setting]:
        operation, settings = tensor.operation, dict[str, Setting]()
        if operation in _PARAMETERS:
            codes, names = _PARAMETERS[operation]
            values = struct.unpack_from(codes, tensor.parameters)
            settings = dict(zip(names.split(), values, strict=True))
            settings.pop("_", None)
        if operation == "ROPE" and inputs[1]:
            settings["the positions"] = _numbers(inputs[1])
        at = {"SOFT_MAX": 1, ATTENTION: 3}.get(operation, len(inputs))
        if mask := inputs[at] if at < len(inputs) else None:
            if mask.address not in self._masks:
                self._masks[mask.address] = self._visible_keys(mask)
            settings[VISIBLE_KEYS] = self._masks[mask.address]
        return settings

    def _score_size(self, tensor: Tensor, scale: Setting | None) -> float:
        first, second, *_ = tensor.sources
        queries, keys = (first, second) if tensor.operation == ATTENTION else (second, first)
        if not queries or not keys or not _can_read(queries):
            return 0
        peak = self._peaks.get(_cache_name(keys.base)) or _peak(keys)
        length = float(np.linalg.norm(queries.read().astype(np.float32), axis=-1).mean())
        return length * peak * (scale if isinstance(scale, float) else queries.shape[-1] ** -0.5)

    def _visible_keys(self, mask: Tensor) -> Setting:
        """A count does not depend on where the cache keeps the keys, or on the mask's padding."""
        streams = mask.read()[:, 0]  # a cache may have one for each sequence
        counts = np.isfinite(streams[:, : self._tokens // len(streams)]).sum(axis=2)
        return tuple(counts.ravel().tolist())


def _numbers(tensor: Tensor | None) -> tuple[int, ...]:
    return tuple(tensor.read().ravel().tolist()) if tensor else ()


def _cache_name(tensor: Tensor) -> str:
    return _COPY.sub("", tensor.name).partition(" ")[0]


def _can_read(tensor: Tensor) -> bool:
    return tensor.is_readable and 0 < math.prod(tensor.shape) <= _MOST_READ


def _peak(tensor: Tensor | None) -> float:
    return float(np.abs(tensor.read()).max()) if tensor and _can_read(tensor) else 0


def _layer(names: list[str], before: Node | None) -> int | None:
    for name in names:
        if number := _LAYER.search(name):
            return int(number[1] or number[2])
    return before.layer if before else None
