"""Telling a fault from rounding: the real engine and oracle, on made-up logits."""

import json
import math
import random

import numpy as np
import pytest
from hypothesis import given, strategies as st

from llama_bisect import render, to_json
from llama_bisect.oracles.output import divergence
from support import outputs
from support.worlds import World, random_graph, straight

pytestmark = pytest.mark.quick


def line(words):
    does = {str(number): word for number, word in enumerate(words.split())}
    return World(straight(len(does)), does), "0", str(len(does) - 1)


def places(result):
    return [[candidate.id for candidate in change.candidates] for change in result.changes]


# The words of the revisions, the status, the culprit's candidates, and how many changes there are.
HISTORIES = {
    "the same bits": ("r0 r0 r0", "no-change", None, 0),
    "only rounding": ("r0 r1 r2", "rounding", None, 0),
    "a fault between roundings": ("r0 r1 r1+a*5 r2+a*5 r3+a*5", "found", ["2"], 1),
    "only token by token": ("r0 r1 r1+kv*5 r2+kv*5", "found", ["2"], 1),
    "a fault just under the allowance, then rounding": ("r0 r0+a*1.9 r1+a*1.9", "found", ["1"], 1),
    "a drift": (" ".join(f"r0+a*{n / 2}" for n in range(9)), "rounding", None, 0),
    "a drift, then a step": ("r0 r0+a*1 r0+a*1.9 r0+a*2.2 r0+a*2.2+b*5", "found", ["4"], 1),
    "a small change, then the fault": ("r0 r0+a*4 r0+a*4 r0+a*4+b*50", "found", ["3"], 2),
    "two faults of a size": ("r0 r0+a*9 r0+a*9 r0+a*9+b*9", "found", ["1"], 2),
    "a fault that magnifies rounding": ("r0 r0+a*90 r1+a*90+x*9 r2+a*90+y*9", "found", ["1"], 1),
    "another fault, undone": ("r0 r0+b*9 r0+b*9 r0+b*9 r0 r0+a*9", "found", ["5"], 3),
    "a fault that only an operation shows": ("r0 r1 r1+ROPE:3 r2+ROPE:3", "found", ["2"], 1),
    "an operation's rounding that drifts": ("r0 r0+ROPE:1.2 r0+ROPE:2.2", "rounding", None, 0),
    "a harmless change, then the fault": ("r0 r0+ROPE:3 r0+ROPE:3+a*9", "found", ["2"], 2),
    "two operations": ("r0 r0+ROPE:3 r0+ROPE:3 r0+ROPE:3+NORM:9", "found", ["3"], 2),
    "one operation twice": ("r0 r0+ROPE:3 r0+ROPE:3 r0+ROPE:50", "found", ["3"], 2),
    "an operation's change, undone": ("r0 r0+NORM:9 r0+NORM:9 r0 r0+ROPE:3", "found", ["4"], 3),
    "tokenization": ("r0 r1 r1+tok r2+tok", "found", ["2"], 1),
    "tokenization, then the fault": ("r0 r0+tok r0+tok r0+tok+a*9", "several", None, 2),
    "NaN": ("r0 r1 nan nan", "found", ["2"], 1),
    "NaN that hides the fault": ("r0 nan nan r0+a*9", "range", ["1", "2", "3"], 1),
    "a crash": ("r0 r1 r1+a*9 crash", "found", ["3"], 1),
    "a load error": ("r0 r1 refuse refuse", "found", ["2"], 1),
    "a good revision with NaN": ("nan r0", "good-fails", None, 0),
}


@pytest.mark.parametrize("name", HISTORIES)
def test_histories(name, tmp_path):
    words, status, candidates, changes = HISTORIES[name]
    world, good, bad = line(words)
    result = outputs.run(world, tmp_path, good, bad)
    culprit = result.culprit and [candidate.id for candidate in result.culprit.candidates]
    assert (result.status, culprit, len(result.changes)) == (status, candidates, changes)
    json.dumps(to_json(result), allow_nan=False)
    assert "<b>" not in render(result, "html")
    assert ("tokenization differs" in render(result)) == ("tok" in words)


@pytest.mark.parametrize(("tolerance", "named"), [(0, "1"), (0.03, "2"), (0.2, "3"), (9, None)])
def test_a_tolerance_replaces_the_allowance(tolerance, named, tmp_path):
    world, good, bad = line("r0 r1 r1+a*5 r1+a*5+b*50")
    result = outputs.run(world, tmp_path, good, bad, tolerance)
    assert (result.culprit and result.culprit.revision.id) == named


def test_a_timeline_lists_faults_and_no_rounding(tmp_path):
    world, old, new = line("r0 r1 r1+a*9 r2+a*9 r2 r3 nan r4")
    assert places(outputs.timeline(world, tmp_path, old, new)) == [["2"], ["4"], ["6"], ["7"]]
    world, old, new = line("r0 r1 r2")
    assert outputs.timeline(world, tmp_path, old, new).status == "rounding"


@pytest.mark.parametrize("seed", range(60))
def test_a_commit_that_only_rounds_is_never_blamed(seed, tmp_path):
    """Faults lie around the allowance, where a threshold alone would blame their neighbours."""
    rng = random.Random(seed)
    graph = random_graph(rng)
    world, tip = World(graph, {}), list(graph)[-1]
    later = sorted(world.ancestors[tip] - {"0"})
    fault, size = rng.choice(later), rng.choice([1.5, 1.7, 1.75, 1.8, 2, 3, 30])
    rounders = set(rng.sample(later, min(len(later), 6)))
    for name, ancestors in world.ancestors.items():
        parts = [f"r{way}" for way in sorted(ancestors & rounders)] or ["r0"]
        world.does[name] = "+".join(parts + ([f"a*{size}"] if fault in ancestors else []))
    result = outputs.run(world, tmp_path, "0", tip)
    assert places(result) == [[fault]] or (result.status == "rounding" and size < 2)


@given(st.integers(0, 99), st.floats(-50, 50))
def test_logits_are_compared_as_distributions(seed, shift):
    rng = np.random.default_rng(seed)
    one, error = rng.normal(size=(2, 3, 5000))
    other = one + 0.01 * error
    assert divergence.of_logits(one, one + shift) < 1e-6
    assert divergence.of_logits(one, other) == divergence.of_logits(other, one)
    assert divergence.of_logits(one, other + shift) == pytest.approx(0.01, rel=0.1)


def test_one_likely_token_counts_and_a_ruled_out_one_does_not():
    one = np.zeros((1, 50_000))
    one[0, :2] = 15, -np.inf
    other = one.copy()
    other[0, :2] = 5, -3e38
    assert divergence.of_logits(one, other) > 1
    other[0, 0] = 15
    assert divergence.of_logits(one, other) == 0
    assert divergence.of_logits(one, other[:, 1:]) == math.inf
