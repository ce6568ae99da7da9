"""Runs that vary, behind the real engine, and the histories of 1,024 commits that it is held to."""

import math
import random
from dataclasses import dataclass
from functools import cache

from llama_bisect import Command
from llama_bisect.inputs.cases import NO_INPUT
from llama_bisect.inputs.metric import Metric
from llama_bisect.oracles.probing import measured
from support.worlds import FAILURES, Script, World, exited, straight

COMMITS = 1024
PASSED = exited(0)


def search(world, run, good, bad, command=None, metric=None, full=False, **question):
    oracle = Script(run, command or Command("x", crashes=True), metric, full=full)
    return world.ask(oracle, (good, bad), [NO_INPUT], **question)


def crashing(rng):
    """A word is the percentage of runs that crash, or a failure of `worlds`."""

    def run(word):
        if word in FAILURES:
            return FAILURES[word]
        return FAILURES["crash"] if rng.random() < float(word) / 100 else PASSED

    return run


class Machine:
    """A word is a run's true time. Each run is off by `noise`, and the machine's speed wanders,
    halves for a while now and then, and one run in twenty takes up to four times as long.
    """

    def __init__(self, rng, noise=0.05):
        self._rng, self._noise, self._drift, self._is_loaded = rng, noise, 0.0, False

    def __call__(self, word):
        if word in FAILURES:
            return FAILURES[word]
        return measured(Metric("time"), self.time(word), 0)

    def time(self, word):
        rng = self._rng
        self._drift += rng.gauss(0, 0.005)
        self._is_loaded ^= rng.random() < 0.02
        outlier = rng.uniform(1.2, 4) if rng.random() < 0.05 else 1
        factor = math.exp(self._drift + rng.gauss(0, self._noise)) * outlier
        return float(word) * factor * (2 if self._is_loaded else 1)


def quiet(rng, noise=0.005):
    """A word is a run's true number, and each run is off by `noise` and nothing else."""

    def run(word):
        if word in FAILURES:
            return FAILURES[word]
        return measured(Metric("time"), float(word) * math.exp(rng.gauss(0, noise)), 0)

    return run


def measure(world, run, good, bad, metric="time", **question):
    return search(world, run, good, bad, Command("x"), metric=Metric(metric), **question)


@dataclass(frozen=True)
class Scenario:
    """What the commits before the culprit do, and those from it on."""

    kind: str
    before: float
    after: float
    culprit: int

    @classmethod
    def drawn(cls, seed):
        rng = random.Random(seed)
        kind = ("failures", "background", "slowdown", "no change")[seed % 4]
        rate, culprit = rng.uniform(10, 90), rng.randint(1, COMMITS)
        if kind == "failures":
            return cls(kind, 0, rate, culprit)
        if kind == "background":
            return cls(kind, rate * rng.uniform(0.05, 0.3), rate, culprit)
        if kind == "slowdown":
            return cls(kind, 1, 1 + 0.03 * 10 ** rng.random(), culprit)
        return cls("same time", 1, 1, 0) if seed % 8 == 3 else cls("same rate", rate, rate, 0)

    def does(self, commit):
        return self.after if commit >= self.culprit else self.before


@cache
def _long_world():
    return World(straight(COMMITS + 1), {})


def simulate(scenario, seed, **question):
    """The result, and the world with its record of builds and runs."""
    world, rng = _long_world(), random.Random(f"runs {seed}")
    world.does = {str(commit): str(scenario.does(commit)) for commit in range(COMMITS + 1)}
    world.jobs, world.compiled, world.real_builds = [], set(), set()
    if scenario.kind in ("slowdown", "same time"):
        return measure(world, Machine(rng), "0", str(COMMITS), **question), world
    return search(world, crashing(rng), "0", str(COMMITS), **question), world
