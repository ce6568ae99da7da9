"""The smallest faults that `--watch output` tells from rounding, with SmolLM2 on 0.3.38."""

from bisect import bisect_left
from pathlib import Path

from llama_bisect.oracles.output.logits import LOGITS
from mutants import FAULTS
from mutations import Bench

SIZES = [0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100]
"""By how many percent a value is too large."""
NAMES = [
    *("attention's scale", "RoPE's base", "the attention kernel's scale", "the RoPE kernel's base"),
    *("the kernel of Q8_0's product", "the fused norm kernel's scale"),
]
LAYER = 15


def smallest(bench: Bench, mutant, kind: str) -> float:
    def is_found(size: float) -> bool:
        return bench.observe(mutant, kind, LAYER, size / 100).get(LOGITS).agreement == "different"

    index = bisect_left(SIZES, True, key=is_found)
    return SIZES[index] if index < len(SIZES) else float("inf")


def measure(work: Path) -> dict[str, float]:
    bench = Bench(work)
    return {
        f"{kind}: {mutant.name}, percent": smallest(bench, mutant, kind)
        for mutant in FAULTS
        for kind in mutant.kinds
        if mutant.name in NAMES
    }
