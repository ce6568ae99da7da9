"""Bisects of 1,024 commits under noise, judged by the change that was planted."""

import math
import random
from collections import Counter

import pytest

from llama_bisect.inputs.metric import Metric
from llama_bisect.oracles.probing import measured
from support.noise import Scenario, measure, simulate
from support.worlds import line


def sizes(few, many):
    return [pytest.param(few, marks=pytest.mark.quick), pytest.param(many, marks=pytest.mark.slow)]


def misses(result, scenario):
    return str(scenario.culprit) not in [revision.id for revision in result.culprit.candidates]


def is_honest(missed, doubt):
    """`doubt` is how many misses the stated confidences allow; chance may add a few."""
    return missed <= doubt + 3 * math.sqrt(doubt)


@pytest.mark.parametrize("count", sizes(40, 10_000))
def test_at_most_one_in_200_names_a_wrong_commit(count):
    outcomes, doubt, covered = Counter(), 0, Counter()
    for seed in range(count):
        scenario = Scenario.drawn(seed)
        result, _ = simulate(scenario, seed)
        named = {change.revision.id for change in result.changes if change.revision}
        is_wrong = bool(named - {str(scenario.culprit)})
        outcomes[scenario.kind, "wrong" if is_wrong else str(result.status)] += 1
        if result.culprit:
            doubt += 1 - result.culprit.confidence
            outcomes["all", "missed"] += misses(result, scenario)
        if result.effects and (interval := result.effects[0].interval):
            covered[interval[0] <= scenario.after <= interval[1]] += 1
    print(*sorted(outcomes.items()), f"doubt {doubt:.2f}, intervals {covered}", sep="\n")
    assert sum(n for (_, outcome), n in outcomes.items() if outcome == "wrong") <= count / 200
    assert sum(n for (_, outcome), n in outcomes.items() if outcome == "found") > 0.7 * count
    assert is_honest(outcomes["all", "missed"], doubt)
    assert is_honest(covered[False], 0.05 * covered.total())


@pytest.mark.parametrize("count", sizes(100, 10_000))
def test_a_number_that_only_seems_quiet_blames_no_wrong_commit(count):
    """The machine has two exact paces, as far apart as the change, and switches now and then."""
    outcomes = Counter()
    for seed in range(count):
        rng = random.Random(seed)
        culprit, switching = rng.choice([0, rng.randint(1, 13)]), rng.choice([0.02, 0.1, 0.5, 1])
        world, is_slow = line(f"1*{culprit or 14} 1.5*{14 - (culprit or 14)}"), [False]

        def run(word, rng=rng, switching=switching, is_slow=is_slow):
            is_slow[0] ^= rng.random() < switching
            return measured(Metric("time"), float(word) * (1.5 if is_slow[0] else 1), 0)

        result = measure(world, run, "0", "13")
        named = {change.revision.id for change in result.changes if change.revision}
        outcomes["wrong" if named - {str(culprit)} else (bool(culprit), str(result.status))] += 1
    print(outcomes)
    assert outcomes["wrong"] <= count / 1000
    assert outcomes[True, "found"] > 0.4 * count


@pytest.mark.quick
@pytest.mark.parametrize("seed", [416, 2828, 3588])
def test_a_streak_of_luck_does_not_hold_the_search_at_one_revision(seed):
    scenario = Scenario.drawn(seed)
    result, world = simulate(scenario, seed, repeat=100)
    assert (result.status, misses(result, scenario)) == ("found", False)
    assert len(world.jobs) < 3000


@pytest.mark.parametrize("count", sizes(40, 2000))
def test_the_confidence_of_a_range_is_honest(count):
    ranges, missed, doubt = 0, 0, 0
    for seed in range(count):
        scenario = Scenario.drawn(seed)
        if scenario.culprit:
            result, _ = simulate(scenario, seed, most_runs=random.Random(seed).randint(5, 150))
            if result.status == "range":
                ranges += 1
                missed += misses(result, scenario)
                doubt += 1 - result.culprit.confidence
    print(f"{ranges} ranges, {missed} missed, doubt {doubt:.2f}")
    assert ranges > count / 4
    assert is_honest(missed, doubt)
