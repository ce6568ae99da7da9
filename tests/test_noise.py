"""Failures that come and go, and numbers, each searched by the real engine."""

import random
import statistics
from collections import Counter
from unittest.mock import Mock

import pytest
from hypothesis import given, strategies

from llama_bisect import Command, Interrupted, Observation, Outcome, render, to_json
from llama_bisect.aspects import Lines, Number
from llama_bisect.inputs.metric import Metric
from llama_bisect.oracles.probing import measured
from llama_bisect.search import paired
from llama_bisect.search.posterior import Posterior, Prices, Tally
from support.noise import PASSED, Machine, crashing, measure, quiet, search
from support.worlds import FAILURES, graph, line, told

OUTPUT = Lines("output")
pytestmark = pytest.mark.quick


def last(world):
    return list(world.graph)[-1]


def crashes(world, seed=0, good="0", bad=None, **question):
    question.setdefault("repeat", 100)
    return search(world, crashing(random.Random(seed)), good, bad or last(world), **question)


def timed(world, seed=0, good="0", bad=None, noise=0.02, **question):
    return measure(world, Machine(random.Random(seed), noise), good, bad or last(world), **question)


def quietly(world, seed=0, good="0", bad=None, **question):
    return measure(world, quiet(random.Random(seed)), good, bad or last(world), **question)


def printing(world, numbers, metric="(x)", **question):
    """`numbers` gives a word's readings by their names."""

    better, least = {"bench": (1, 0.01), "(x)": (0, 0)}.get(metric, (-1, 0.01))
    kind = {"unit": "t/s", "about": "<tiny>", "better": better, "least_change": least}

    def run(word):
        return Observation(Outcome.OK, {Number(k, **kind): v for k, v in numbers(word).items()})

    return measure(world, run, "0", last(world), metric, **question)


# In these, A and B stand for two rates or two times.
LINES = {
    "one change": ("A*21 B*20", "found 21"),
    "neighbours": ("A B", "found 1"),
    "skips beside the change": ("A -*3 A B -*3 B", "found 5"),
    "skips over the change": ("A*3 -*3 B*3", "range 3 .. 6"),
    "another failure over the change": ("A*10 abort*10 B*5", "range 10 .. 20"),
    "another failure before the change": ("A abort*10 A*2 B*2", "found 13"),
    "a worse stretch that is mended": ("A*10 W*40 A*10 B*5", "found 60"),
    "an end does not build": ("A B -", "untestable"),
}
GRAPHS = {
    "on a merged branch": ("good=A a=A<good x=B<good y=B<x bad=B<a,y", "found x"),
    "in the merge itself": ("good=A a=A<good x=A<good bad=B<a,x", "found bad"),
    "on a branch that does not build": ("good=A a=A<good x=-<good bad=B<a,x", "range x bad"),
    "a branch predates an earlier fix": (
        "root=B good=A<root x=B<root merge=A<good,x fault=B<merge bad=B<fault",
        "found fault",
    ),
    "the good end is newer": ("bad=B x=B<bad fix=A<x good=A<fix", "found fix fix"),
    "diverged, the bad side changed": ("base=A good=A<base x=B<base bad=B<x", "found x"),
    "diverged, the good side has the fix": ("base=B x=A<base good=A<x bad=B<base", "found fix x"),
    "diverged from a base that does not build": ("base=- good=A<base bad=B<base", "untestable"),
}
WAYS = {
    "crashes": (crashes, {"A": "0", "B": "20", "W": "100"}),
    "crashes over a background": (crashes, {"A": "5", "B": "30", "W": "100"}),
    "time": (timed, {"A": "1", "B": "1.2", "W": "2"}),
    "a quiet number": (quietly, {"A": "1", "B": "1.5", "W": "3"}),
}


def spelled(world, words):
    world.does = {name: words.get(word, word) for name, word in world.does.items()}
    return world


@pytest.mark.parametrize(("way", "words"), WAYS.values(), ids=WAYS)
@pytest.mark.parametrize(("text", "answer"), LINES.values(), ids=LINES)
def test_a_straight_history(text, answer, way, words):
    assert told(way(spelled(line(text), words))) == answer


@pytest.mark.parametrize(("way", "words"), WAYS.values(), ids=WAYS)
@pytest.mark.parametrize(("text", "answer"), GRAPHS.values(), ids=GRAPHS)
def test_a_history_with_branches(text, answer, way, words):
    assert told(way(spelled(graph(text), words), good="good", bad="bad")) == answer


def test_the_result_has_both_rates_and_its_confidence():
    result = crashes(line("10*30 60*30"))
    [change] = to_json(result)["changes"]
    [effect] = change["effects"]
    assert effect["before"] < 0.25 < 0.4 < effect["after"]
    assert 0.999 <= change["confidence"] < 1
    assert (change["before"]["outcome"], change["after"]["outcome"]) == ("ok", "crash")
    assert to_json(line("A B").run("0", "1"))["changes"][0]["confidence"] == 1


def test_a_very_rare_fault_needs_repeat_and_no_change_says_what_it_rests_on():
    result = crashes(line("0*5 0.1*5"), repeat=None)
    assert result.status == "no-change"
    assert "ran 135 times, so a fault that shows less than once in 46 runs" in result.notes[0]
    assert told(crashes(line("0*5 1*5"), repeat=500)) == "found 5"


def test_a_crash_in_one_run_of_twenty_is_found_by_default():
    answers = Counter(told(crashes(line("0*9 5*9"), seed, repeat=None)) for seed in range(10))
    assert answers == {"found 9": 10}


@pytest.mark.parametrize("seed", range(40))
def test_a_crash_that_was_seen_outweighs_a_steady_change(seed):
    rng, crashed = random.Random(seed), []

    def run(word):
        if word == "crashy" and rng.random() < 0.05:
            crashed.append(word)
            return FAILURES["crash"]
        return Observation(Outcome.OK, {OUTPUT: b"old" if word == "old" else b"new"})

    result = search(line("old*3 new*9 crashy*20"), run, "0", "31", Command("x"))
    assert told(result) == ("found 12" if crashed else "found 3")
    assert [change.revision.id for change in result.changes] == ["3", *["12"] * bool(crashed)]


def test_a_bad_end_that_fails_twice_by_chance_does_not_blame_a_mended_crash():
    answers = {told(crashes(line("0*10 100*40 0*10 20*5"), seed)) for seed in range(20)}
    assert "found 60" in answers and answers <= {"found 60", "range 1 .. 64"}


@pytest.mark.parametrize(
    ("words", "status"), [("30 30", "unstable"), ("50 0", "good-fails"), ("100 0", "good-fails")]
)
def test_a_bad_end_that_fails_no_more_than_the_good_one(words, status):
    result = crashes(line(words))
    assert (result.status, result.changes) == (status, [])


def test_a_crash_is_followed_before_a_harmless_change_of_text():
    rng = random.Random(0)

    def run(word):
        if word == "crashy" and rng.random() < 0.5:
            return FAILURES["crash"]
        return Observation(Outcome.OK, {OUTPUT: b"old" if word == "old" else b"new"})

    world = line("old*3 new*9 crashy*3")
    assert told(search(world, run, "0", "14", Command("x"), repeat=20)) == "found 12"


def test_it_repeats_on_what_it_has_before_it_builds():
    world = line("0*700 30*325")
    assert told(crashes(world)) == "found 700"
    assert len(world.compiled) <= 2 + 11


def test_a_second_search_builds_nothing_new():
    first = line("1*700 1.2*325")
    timed(first)
    again = line("1*700 1.2*325", built=first.compiled)
    assert told(timed(again, seed=1)) == "found 700"
    assert again.compiled <= first.compiled


def test_when_the_runs_end_first_the_answer_is_a_range():
    result = crashes(line("0*700 30*325"), most_runs=50)
    names = [revision.id for revision in result.culprit.candidates]
    assert (result.status, result.culprit.revision) == ("range", None)
    assert "700" in names and len(names) < 1024
    assert "--max-runs" in result.message
    assert 0.99 <= result.culprit.confidence < 1


def test_an_interrupt_tells_a_range_that_holds_the_change():
    sizes = []
    for step in range(0, 160, 7):
        world = line("1*21 2*20")
        world.interrupt_at = step
        try:
            timed(world)
        except Interrupted as stop:
            [(old, new)] = stop.ranges
            assert int(old) < 21 <= int(new)
            sizes.append(int(new) - int(old))
    assert (sizes[0], min(sizes) < 5) == (40, True)


@pytest.mark.parametrize("seed", range(5))
def test_a_loss_in_steps_is_told_as_those_steps(seed):
    world = line("1*30 1.3*30 1.95*30 2.3*30")
    result = timed(world, seed)
    assert [change.revision.id for change in result.changes] == ["30", "60", "90"]
    assert [change.share for change in result.changes] == pytest.approx([0.31, 0.49, 0.2], abs=0.07)
    assert told(result) == "found 60"
    for step in result.path:
        if len(step.samples) > 10:
            relative = statistics.median(step.samples) / statistics.median(result.path[0].samples)
            assert relative == pytest.approx(float(world.does[step.revision]), rel=0.1)


def test_a_loss_that_creeps_in_blames_nobody():
    world = line(" ".join(str(1.02**n) for n in range(40)))
    result = printing(world, lambda word: {"x": float(word)})
    assert (told(result), len(result.changes)) == ("range 1 .. 39", 1)


def test_no_change_says_what_could_have_been_seen():
    result = timed(line("1 1"), noise=0.05)
    assert result.status == "no-change"
    size = float(result.message.partition("more than ")[2].partition("%")[0])
    assert 2 < size < 8
    assert {timed(line(f"1 {1 + size / 100}"), n, noise=0.05).status for n in range(10)} == {
        "found"
    }
    assert timed(line("1 2"), repeat=1).status == "found"


def test_a_steady_difference_of_under_one_percent_counts_only_for_a_regular_expression():
    world = line("1000 1000 1001")
    assert printing(world, lambda word: {"x": float(word)}, "memory").status == "no-change"
    assert told(printing(world, lambda word: {"x": float(word)})) == "found 2"


def speeds(words, good="0", bad=None):
    """A word is the tokens a second of a prompt and of generating."""
    kind = {"unit": "t/s", "about": "<tiny>", "better": 1, "least_change": 0.01}

    def run(word):
        rows = zip(("pp512", "tg128"), word.split(","), strict=True)
        return Observation(Outcome.OK, {Number(name, **kind): float(it) for name, it in rows})

    world = line(words)
    return measure(world, run, good, bad or last(world), "bench")


@pytest.mark.parametrize(
    ("words", "ends", "answer", "changes"),
    [
        ("100,50*4 130,50*4 130,42*4", ("0", "11"), "found 8", ["4", "8"]),
        ("100,50*4 130,50*4 130,42*4", ("11", "0"), "found fix 4", ["4", "8"]),
        ("100,50*4 100,42*4", ("7", "0"), "found 4", ["4"]),
        ("100,50*4 130,50*4", ("0", "7"), "found fix 4", ["4"]),
        ("100,50*4 90,30*4", ("0", "7"), "found 4", ["4"]),
        ("100,50*4 90,50*4 90,30*4", ("0", "11"), "several", ["4", "8"]),
    ],
)
def test_a_gain_is_never_blamed_and_a_loss_is_never_a_fix(words, ends, answer, changes):
    result = speeds(words, *ends)
    assert (told(result), [change.revision.id for change in result.changes]) == (answer, changes)


@pytest.mark.parametrize(
    ("metric", "factor", "is_said"), [("time", 2, False), ("time", 0.5, True), ("(x)", 0.5, False)]
)
def test_a_bad_end_that_is_the_better_one_is_pointed_out(metric, factor, is_said):
    result = printing(line(f"1*3 {factor}*3"), lambda word: {"n": float(word)}, metric)
    assert (result.culprit.revision.id, "the better one" in result.message) == ("3", is_said)


def test_more_runs_are_not_suggested_where_they_would_not_be_made():
    result = printing(line("1 1"), lambda word: {"n": 1}, "memory", repeat=40)
    assert (result.status, "--repeat" in str(result.notes)) == ("no-change", False)


def test_a_number_may_be_zero_or_negative():
    for words, scale in (
        ("0*3 5*3", "difference"),
        ("-2*3 -7*3", "difference"),
        ("2*3 7*3", "ratio"),
    ):
        result = printing(line(words), lambda word: {"x": float(word)})
        assert (told(result), result.effects[0].scale) == ("found 3", scale)


def test_the_row_that_got_worse_is_followed_and_every_row_is_reported():
    result = speeds("100,50*8 110,30*4")
    assert told(result) == "found 8"
    table = "| Model | Test | t/s 7 | t/s 8 | Speedup |"
    assert f"{table}\n| --- | --- | --- | --- | --- |\n| \\<tiny\\> | tg128 | 50 | 30 | 0.60 |" in (
        render(result, "md")
    )
    page = render(result, "html")
    assert "<tiny>" not in page
    assert page.count('class="runs"') == sum(len(step.samples) for step in result.path)


@pytest.mark.parametrize("culprit", range(1, 14))
def test_a_quiet_change_by_half_over_14_builds_takes_at_most_30_runs(culprit):
    world = line(f"1*{culprit} 1.5*{14 - culprit}")
    run = Mock(side_effect=quiet(random.Random(culprit)))
    result = measure(world, run, "0", "13")
    assert told(result) == f"found {culprit}"
    assert run.call_count <= 30
    assert result.culprit.confidence > 0.999
    low, high = result.culprit.effects[0].interval
    assert 1.45 < low < high < 1.55


def test_a_quiet_change_in_two_steps_has_both_with_their_shares():
    world = line("1*4 1.15*5 1.5*5")
    result = quietly(world)
    assert [(it.revision.id, round(it.share, 1)) for it in result.changes] == [
        ("4", 0.3),
        ("9", 0.7),
    ]
    assert (told(result), len(world.jobs) <= 52) == ("found 9", True)


def test_a_quiet_loss_that_creeps_in_has_no_culprit():
    assert quietly(line(" ".join(str(1.01**n) for n in range(41)))).status == "range"


def test_a_machine_that_changes_its_pace_after_a_quiet_start_blames_no_other_commit():
    for calm in range(8, 30):
        world = line("1*9 1.5*5")

        def run(word, world=world, calm=calm):
            return measured(Metric("time"), float(word) * (1.5 if len(world.jobs) > calm else 1), 0)

        assert told(measure(world, run, "0", "13")) == "found 9"


def test_a_quiet_row_does_not_hide_a_noisy_one_that_has_another_cause():
    rng = random.Random(0)

    def numbers(word):
        noisy = (80 if "b" in word else 100) * rng.choice([0.95, 1, 1.05])
        return {"pp": 50 if "a" in word else 100, "tg": noisy}

    result = printing(line("x*4 a*5 ab*5"), numbers, "bench")
    assert (result.status, [it.revision.id for it in result.changes]) == ("several", ["4", "9"])


def test_a_quiet_row_is_placed_in_few_runs_beside_one_that_needed_many():
    rng = random.Random(0)

    def numbers(word):
        noisy = (95 if "a" in word else 100) * rng.uniform(0.98, 1.02)
        return {"pp": 50 if "a" in word else 100, "tg": noisy}

    world = line("x*20 a*20")
    result = printing(world, numbers, "bench")
    assert (told(result), result.culprit.effects[0].pairs) == ("found 20", 7)


@pytest.mark.parametrize("repeat", [None, 13], ids=["quiet", "counted"])
def test_a_number_is_never_taken_from_a_first_run(repeat):
    world, seen = line("1*9 2*9"), Counter()

    def run(word):
        seen[world.jobs[-1].subject] += 1
        value = 1000 if seen[world.jobs[-1].subject] == 1 else float(word)
        return measured(Metric("time"), value, 0)

    result = measure(world, run, "0", "17", repeat=repeat)
    assert told(result) == "found 9"
    assert {round(value, 9) for step in result.path for value in step.samples} == {1, 2}
    assert world.real_builds == world.compiled
    assert (seen["0"] > seen["17"]) == bool(repeat)  # a counted run is paired with the old end's


def test_an_end_that_crashes_cannot_be_measured_and_the_bad_ones_crash_is_the_symptom():
    result = timed(line("crash 1"))
    assert (result.status, "SIGSEGV" in result.message) == ("good-fails", True)
    assert told(timed(line("1 2 2 crash crash"))) == "found 3"


def test_a_run_that_prints_no_number_hides_the_change():
    def run(word):
        return PASSED if word == "mute" else Machine(random.Random(0), 0)(word)

    assert told(measure(line("1*2 mute*2 2*2"), run, "0", "5")) == "range 2 .. 4"


def test_looking_after_every_pair_does_not_fool_the_sign_test():
    rng, fooled = random.Random(0), 0
    for _ in range(400):
        differences = [rng.gauss(0, 1) for _ in range(60)]
        fooled += any(paired.doubt(differences[:count]) <= 0.1 for count in range(60))
    assert 0 < fooled <= 40


@given(strategies.lists(strategies.tuples(strategies.integers(1, 19), strategies.booleans())))
def test_the_posterior_does_not_depend_on_the_order_of_runs(runs):
    names = list(map(str, range(21)))

    def after(order):
        posterior = Posterior(names, dict.fromkeys(names, 1.0), Tally(0, 9), Tally(5, 4))
        for place, is_hit in order:
            posterior.record(names[place], is_hit)
        return posterior

    one, other = after(runs), after(runs[::-1])
    assert one.likeliest == other.likeliest
    assert one.likely_range(0.01).chance >= 0.99
    assert one.choose_next(Prices(1, 100), ()) in names[1:-1]
