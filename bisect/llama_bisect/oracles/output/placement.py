"""Place a model that does not fit the GPUs, as llama.cpp's programs do.

Experts go to the CPU first, since few of them work on each token. Then whole layers follow.
"""

import re
from collections import Counter
from collections.abc import Mapping, Sequence

from llama_bisect.inputs.flags import ALL_LAYERS, PLACES, experts_on_the_cpu
from llama_bisect.inputs.settings import Value

_RESERVE = 2 << 30  # on each device: the programs' margin of 1 GiB, and as much for the context
_LAYER = re.compile(r"blk\.(\d+)\.(ffn_\w+exps)?")


def fit(sizes: Mapping[str, int], free: Sequence[int]) -> dict[str, Value]:
    """`sizes` are the bytes of each weight, and `free` those of each device."""
    dense, experts = Counter[int](), Counter[int]()
    for name, size in sizes.items():
        if layer := _LAYER.match(name):
            (experts if layer[2] else dense)[int(layer[1])] += size
    output = sizes.get("output.weight") or sizes.get("token_embd.weight", 0)
    room = sum(max(0, each - min(_RESERVE, each // 2)) for each in free) - output
    if not free or dense.total() + experts.total() <= room:
        return {"n_gpu_layers": ALL_LAYERS}
    if dense.total() > room:
        count = max(1, room // max(dense.values()))
        layers: dict[str, Value] = {"n_gpu_layers": count}
        return layers | ({PLACES: experts_on_the_cpu(sorted(experts))} if experts else {})
    layers_with_experts = sorted(experts)
    total, kept = len(layers_with_experts), (room - dense.total()) // max(experts.values())
    moved = layers_with_experts[kept:]
    if len(free) > 1:  # each device holds a stretch of layers, so each must be relieved alike
        moved = [layers_with_experts[at * total // len(moved)] for at in range(len(moved))]
    return {"n_gpu_layers": ALL_LAYERS, PLACES: experts_on_the_cpu(moved)}
