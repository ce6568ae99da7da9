"""Seeded mutations of llama.cpp, and rewrites that compute the same, under `--watch output`."""

import os
import random
import sys
from collections import Counter
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

from llama_bisect import Lab
from llama_bisect.commands.subjects import Subject
from llama_bisect.commands.work import Work
from llama_bisect.oracles.output import divergence
from llama_bisect.oracles.output.logits import LOGITS
from llama_bisect.oracles.output.oracle import RUN
from mutants import FAULTS, REWRITES, SWITCH, all_edits
from support import faults, models
from support.repos import patch_of

PROMPT = "Once upon a time, in a land far away, there lived a young engineer who loved to"
COUNTS = {"mutations": (FAULTS, 100), "rewrites": (REWRITES, 30)}
LAYERS, SIZES = 30, (0.005, 0.5)
UPSTREAMS_NMSE = 1e-6


def nmse(inference) -> float:
    """As upstream's `llama-results` has it, of the logits in a batch."""
    old, new = (
        divergence.load(it.folder, "in a batch") for it in (inference.baseline, inference.numbers)
    )
    return float(np.sum(np.square(new - old, dtype=float)) / np.sum(np.square(old, dtype=float)))


def drawn(mutants, rng: random.Random):
    """Every mutant in turn, each time with a model, a size, and one layer or all."""
    while True:
        for mutant in rng.sample(mutants, len(mutants)):
            size = SIZES[0] * (SIZES[1] / SIZES[0]) ** rng.random()
            yield mutant, rng.choice(mutant.kinds), rng.choice([-1, rng.randrange(LAYERS)]), size


class Bench:
    def __init__(self, work: Path) -> None:
        self._work, self._switch = work, work / "mutant"
        self._revision = f"{faults.NEW}+{patch_of(faults.NEW, all_edits(), work)}"
        self._f16 = models.converted(models.SMOLLM2, os.environ.get("LLAMA_TEST_TORCH_PYTHON"))
        self._baseline = cache(self._observe_baseline)
        os.environ[SWITCH] = str(self._switch)

    def _observe_baseline(self, kind: str, params: tuple):
        """It is recorded here, since no key of the cache knows what the switch says."""
        self._switch.write_text("-1 -1 0")
        model = models.quantised(self._f16, kind, self._work)
        lab = Lab(
            repo="pypi",
            watch="output",
            workloads="short",
            model=model,
            lean=True,
            params=dict(params),
        )
        work = Work(lab.resources)
        job = Subject.parse(lab, self._revision).job(work.cases(PROMPT))
        observer = work.without_search([job])
        [seen] = observer.observe(job).results
        assert seen.ok, seen.summary
        runs = observer.oracle_of(job.cases[0]).runs
        runs.record(seen.get(RUN))
        return observer, replace(job, is_repeat=True, baselines={job.cases[0]: seen})

    def observe(self, mutant, kind: str, layer: int, size: float):
        observer, job = self._baseline(kind, tuple(mutant.params.items()))
        self._switch.write_text(f"{(FAULTS + REWRITES).index(mutant)} {layer} {size}")
        [seen] = observer.observe(job).results
        print(f"{mutant.name}, {kind}, layer {layer}, {size:.3f}: {seen.summary}", file=sys.stderr)
        return seen

    def has_findings(self, mutant, kind: str, seen) -> bool:
        """Compare the operations, although equal logits make that needless."""
        observer, job = self._baseline(kind, tuple(mutant.params.items()))
        runs, baseline = observer.oracle_of(job.cases[0]).runs, job.baselines[job.cases[0]]
        return bool(runs.compare(baseline.get(RUN), seen.get(RUN), is_repeat=True).findings)


def measure(work: Path) -> dict[str, float]:
    bench, totals = Bench(work), Counter[str]()
    for group, (mutants, count) in COUNTS.items():
        draws = drawn(mutants, random.Random(group))
        while totals[group] < count:
            mutant, kind, layer, size = next(draws)
            seen = bench.observe(mutant, kind, layer, size)
            inference = seen.get(LOGITS)
            if group == "mutations" and inference and inference.agreement == "identical":
                totals["mutations that the model does not reach"] += 1
                continue
            totals[group] += 1
            if inference and inference.agreement == "identical":
                totals[f"{group}: blamed"] += bench.has_findings(mutant, kind, seen)
            totals[f"{group}: blamed"] += not inference or inference.agreement == "different"
            totals[f"{group}: by the logits alone"] += not (
                inference and inference.is_within_the_allowance
            )
            totals[f"{group}: by upstream's limit"] += (
                not inference or nmse(inference) > UPSTREAMS_NMSE
            )
    return dict(totals)
