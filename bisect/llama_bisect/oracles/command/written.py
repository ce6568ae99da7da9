"""What can be compared of a model that a command has written."""

import contextlib
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from llama_bisect.inputs.gguf_metadata import read_weights
from llama_build import InputError


@dataclass(frozen=True)
class WrittenModel:
    size: int
    types: Mapping[str, int]
    """How many tensors there are of each kind, such as `ffn_down.weight as Q4_K`."""


def describe_model(path: Path) -> WrittenModel:
    """A file that a failed run has left empty or cut short has only a size."""
    from gguf import GGMLQuantizationType

    names = {kind.value: kind.name for kind in GGMLQuantizationType}
    size, types = path.stat().st_size, Counter[str]()
    with contextlib.suppress(InputError):
        for name, weight in read_weights(path).items() if size else ():
            in_any_layer = re.sub(r"^blk\.\d+\.", "", name)
            types[f"{in_any_layer} as {names.get(weight.kind, weight.kind)}"] += 1
    return WrittenModel(size, dict(sorted(types.items())))
