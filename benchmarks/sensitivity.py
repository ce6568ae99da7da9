"""The smallest faults that `--watch output` tells from rounding, with SmolLM2 on 0.3.38."""

import os
from bisect import bisect_left
from pathlib import Path

from llama_bisect import Lab, compare
from llama_bisect.oracles.output.logits import LOGITS
from support import faults, models
from support.repos import patch_of

PROMPT = "Once upon a time, in a land far away, there lived a young engineer who loved to"
SIZES = [0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100, 200, 300, 500, 900]
"""By how many percent a value is too large."""

_BASE = "hparams.rope_freq_base_train  :"
_SCALE = f"(y[ib].d));\n{faults.LOAD_QUANTS}"
FAULTS = {
    "one layer's attention scale": lambda factor: faults.one_layer(faults.NEW, factor),
    "RoPE's base": lambda factor: ("src/llama-context.cpp", _BASE, f"{factor}f * {_BASE}"),
    "Q8_0's dot product": lambda factor: (
        faults.kernel(faults.NEW)[0],
        _SCALE,
        _SCALE.replace("));", f") * {factor}f);", 1),
    ),
}


def is_found(lab: Lab, edit: tuple[str, str, str], work: Path) -> bool:
    patch = patch_of(faults.NEW, edit, work)
    result = compare(lab, [faults.NEW, f"{faults.NEW}+{patch}"], PROMPT)
    return result.columns[1].probe.results[0].get(LOGITS).agreement == "different"


def smallest(lab: Lab, fault, work: Path) -> float:
    index = bisect_left(SIZES, True, key=lambda size: is_found(lab, fault(1 + size / 100), work))
    return SIZES[index] if index < len(SIZES) else float("inf")


def measure(work: Path) -> dict[str, float]:
    results = {}
    f16 = models.converted(models.SMOLLM2, os.environ.get("LLAMA_TEST_TORCH_PYTHON"))
    for kind in ("f16", "Q8_0", "Q4_K_M"):
        model = models.quantised(f16, kind, work)
        with Lab(repo="pypi", watch="output", model=model, lean=True) as lab:
            [own] = compare(lab, faults.NEW, PROMPT).columns[0].probe.results
            results[f"{kind}: rounding"] = own.get(LOGITS).rounding
            for name, fault in FAULTS.items():
                if kind == "Q8_0" or "Q8_0" not in name:
                    results[f"{kind}: {name}, percent"] = smallest(lab, fault, work)
    return results
