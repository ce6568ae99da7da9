"""The search under noise beside git_bayesect's, on the same simulated pass-or-fail histories."""

import random
from collections import Counter
from pathlib import Path

from git_bayesect import Bisector

from support.noise import COMMITS, Scenario, simulate

HISTORIES = 2000
ITS_CONFIDENCE = 0.95  # its default
REPEAT = 100  # git_bayesect takes it for granted that there is a change, so ours must see one


def ours(scenario: Scenario, seed: int) -> tuple[int | None, int, int]:
    """The commit that is named, the builds and the runs."""
    result, world = simulate(scenario, seed, repeat=REPEAT)
    named = int(result.culprit.revision.id) if result.status == "found" else None
    return named, len(world.compiled), len(world.jobs)


def bayesect(scenario: Scenario, seed: int) -> tuple[int | None, int, int]:
    """It counts from the newest commit. Every build is taken to be kept."""
    bisector, rng, runs = Bisector([1.0] * (COMMITS + 1)), random.Random(f"runs {seed}"), []
    while bisector.distribution.max() < ITS_CONFIDENCE:
        runs.append(bisector.select())
        bisector.record(runs[-1], rng.random() < scenario.does(COMMITS - runs[-1]) / 100)
    return COMMITS - int(bisector.distribution.argmax()), len(set(runs)), len(runs)


def measure(_work: Path) -> dict[str, float]:
    totals: Counter[str] = Counter()
    seeds = [seed for seed in range(2 * HISTORIES) if seed % 4 < 2]
    for seed in seeds:
        scenario = Scenario.drawn(seed)
        for name, search in (("llama-bisect", ours), ("git_bayesect", bayesect)):
            named, builds, runs = search(scenario, seed)
            group = f"{scenario.kind}, {name}"
            totals[f"{group}: mean builds"] += builds / (HISTORIES / 2)
            totals[f"{group}: mean runs"] += runs / (HISTORIES / 2)
            totals[f"{group}: wrong"] += named not in (None, scenario.culprit)
            totals[f"{group}: unnamed"] += named is None
    return dict(totals)
