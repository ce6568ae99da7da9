"""The pure search, over random histories, verdicts and skips."""

import math
import random

from hypothesis import given, settings
from hypothesis import strategies as st

from llama_bisect.search.boundaries import analyse, main_line
from llama_bisect.search.priors import choose, suspects, weigh
from llama_bisect.search.shrink import shrink_set, shrink_texts


def ancestors(graph, revision):
    found = {revision}
    for node in reversed(graph):
        if node in found:
            found.update(graph[node])
    return found


def search(graph, old, new, truth, touched=None, built=(), width=1):
    inside = ancestors(graph, new) - ancestors(graph, old)
    parents = {node: graph[node] for node in graph if node in inside}
    line = main_line(parents, old, new)
    weights = weigh(parents, touched or {}, suspects(touched or {}, converting=False))
    verdicts = {old: truth[old], new: truth[new]}
    while (state := analyse(parents, line, verdicts)).needed or state.gaps:
        chosen = state.needed or choose(state.gaps[0], verdicts, weights, built, width)
        assert chosen
        assert not verdicts.keys() & set(chosen)
        verdicts.update({node: truth[node] for node in chosen})
    return state.boundaries, verdicts


def straight(length):
    return {str(i): (str(i - 1),) * (i > 0) for i in range(length + 1)}


@st.composite
def scenes(draw):
    """A graph with merges, endpoints, and random hints that must not change the answer."""
    rng = random.Random(draw(st.integers()))
    graph = {"0": ()}
    for i in range(1, rng.randint(2, 40)):
        earlier = list(graph)[-6:]
        graph[str(i)] = tuple(
            rng.sample(earlier, min(len(earlier), rng.choice([1, 1, 1, 2, 2, 3])))
        )
    new = list(graph)[-1]
    old = rng.choice(sorted(ancestors(graph, new) - {new}))
    hints = {
        "touched": {
            n: ["src/llama-vocab.cpp"]
            for n in ancestors(graph, new) - ancestors(graph, old)
            if int(n) % 5 == 0
        },
        "built": rng.sample(list(graph), len(graph) // 4),
        "width": rng.choice([1, 1, 3]),
    }
    share = rng.choice([0, 0.1, 0.5])
    skipped = {node for node in graph if rng.random() < share} - {old, new}
    return rng, graph, old, new, skipped, hints


@settings(max_examples=1500)
@given(scenes())
def test_a_planted_fault_is_named_or_among_the_candidates(scene):
    rng, graph, old, new, skipped, hints = scene
    fault = rng.choice(sorted(ancestors(graph, new) - ancestors(graph, old)))
    truth = {n: None if n in skipped else fault in ancestors(graph, n) for n in graph}
    [boundary], _ = search(graph, old, new, truth, **hints)
    assert fault in boundary.candidates
    assert boundary.proven == (not skipped & {fault, *graph[fault]})
    if boundary.proven:
        assert boundary.candidates == (fault,)
        assert boundary.before == graph[fault]


@settings(max_examples=1500)
@given(scenes())
def test_with_any_verdicts_a_named_commit_differs_from_each_observed_parent(scene):
    rng, graph, old, new, skipped, hints = scene
    truth = {n: None if n in skipped else rng.choice("AABC") for n in graph} | {old: "A", new: "B"}
    boundaries, seen = search(graph, old, new, truth, **hints)
    assert "B" in {truth[boundary.after] for boundary in boundaries}
    for boundary in boundaries:
        assert boundary.after not in ancestors(graph, old)
        if boundary.proven:
            [old_behaviour] = {seen[parent] for parent in graph[boundary.after]}
            assert old_behaviour not in (None, seen[boundary.after])


@given(st.lists(st.sampled_from(["A", "B", "C", "D", None]), max_size=30))
def test_every_behaviour_that_is_met_is_reported(middle):
    truth = {str(i): verdict for i, verdict in enumerate(["A", *middle, "Z"])}
    boundaries, seen = search(straight(len(middle) + 1), "0", str(len(middle) + 1), truth)
    assert {truth[b.after] for b in boundaries} >= set(seen.values()) - {"A", None}


def test_a_branch_that_predates_an_earlier_fix_is_not_blamed():
    graph = {"root": (), "good": ("root",), "side": ("root",), "merge": ("good", "side")}
    graph |= {"fault": ("merge",), "bad": ("fault",)}
    truth = dict.fromkeys(graph, "wrong") | {"good": "right", "merge": "right"}
    [boundary], _ = search(graph, "good", "bad", truth)
    assert (boundary.after, boundary.proven) == ("fault", True)


def test_a_wrong_guess_costs_at_most_twice_plain_bisection():
    graph, rng = straight(1024), random.Random(1)
    touched = {node: ["src/llama-vocab.cpp"] for node in rng.sample(list(graph)[1:], 32)}
    costs = {}
    for fault in [*map(int, touched), *range(1, 1025, 37)]:
        _, seen = search(graph, "0", "1024", {n: int(n) >= fault for n in graph}, touched)
        costs[str(fault)] = len(seen) - 2
    assert max(costs.values()) <= 2 * math.log2(1024)
    assert sum(costs[node] for node in touched) / len(touched) < 7


def test_a_stretch_that_does_not_build_is_stepped_around():
    graph = straight(1000)
    truth = {n: None if 400 < int(n) < 600 else int(n) >= 900 for n in graph}
    [boundary], seen = search(graph, "0", "1000", truth)
    assert boundary.candidates == ("900",)
    assert len(seen) < 20


@given(st.sets(st.integers(0, 19), min_size=1, max_size=4))
def test_shrink_set_finds_exactly_the_needed_items(needed):
    assert set(shrink_set(list(range(20)), lambda items: needed <= set(items))) == needed


def test_shrink_texts_reaches_the_threshold():
    def shows(trials):
        return [(b"A" * 101, "é".encode())[index] in text for index, text in trials]

    texts = [b"x " + b"A" * 700 + b" y", "un café noir".encode()]
    assert shrink_texts(texts, shows) == [b"A" * 101, "é".encode()]
