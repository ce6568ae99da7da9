"""Failures that come and go, and numbers, each searched by the real engine."""

import random
import statistics
from collections import Counter

import pytest
from hypothesis import given, strategies

from llama_bisect import Command, Interrupted, Observation, Outcome, render, to_json
from llama_bisect.observations import Reading
from llama_bisect.search import paired
from llama_bisect.search.posterior import Posterior, Prices, Tally
from support.noise import PASSED, Machine, crashing, measure, search
from support.worlds import FAILURES, graph, line, told

pytestmark = pytest.mark.quick


def last(world):
    return list(world.graph)[-1]


def crashes(world, seed=0, good="0", bad=None, **question):
    question.setdefault("repeat", 100)
    return search(world, crashing(random.Random(seed)), good, bad or last(world), **question)


def timed(world, seed=0, good="0", bad=None, noise=0.02, **question):
    return measure(world, Machine(random.Random(seed), noise), good, bad or last(world), **question)


def printing(world, numbers, metric="(x)", **question):
    """`numbers` gives a word's readings by their names."""

    def run(word):
        readings = tuple(Reading(*item, "t/s", "<tiny>") for item in numbers(word).items())
        return Observation(Outcome.OK, status=0, readings=readings)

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


def test_a_rare_fault_needs_repeat_and_no_change_says_what_it_rests_on():
    result = crashes(line("0*5 1*5"), repeat=None)
    assert result.status == "no-change"
    assert "rests on 20 runs of the bad revision" in result.notes[-1]
    assert told(crashes(line("0*5 1*5"), repeat=500)) == "found 5"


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
        return Observation(Outcome.OK, output=b"old" if word == "old" else b"new", status=0)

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


@pytest.mark.parametrize(
    ("metric", "factor", "is_said"),
    [
        ("time", 2, False),
        ("time", 0.5, True),
        ("bench", 2, True),
        ("bench", 0.5, False),
        ("(x)", 0.5, False),
    ],
)
def test_a_bad_end_that_is_the_better_one_is_pointed_out(metric, factor, is_said):
    result = printing(line(f"1*3 {factor}*3"), lambda word: {"n": float(word)}, metric)
    assert (told(result), "the better one" in result.message) == ("found 3", is_said)


def test_more_runs_are_not_suggested_where_they_would_not_be_made():
    result = printing(line("1 1"), lambda word: {"n": 1}, "memory", repeat=40)
    assert (result.status, "--repeat" in result.notes[0]) == ("no-change", False)


def test_a_number_may_be_zero_or_negative():
    for words, scale in (
        ("0*3 5*3", "difference"),
        ("-2*3 -7*3", "difference"),
        ("2*3 7*3", "ratio"),
    ):
        result = printing(line(words), lambda word: {"x": float(word)})
        assert (told(result), result.effects[0].scale) == ("found 3", scale)


def test_the_row_that_changed_most_is_followed_and_every_row_is_reported():
    rows = {"A": (100, 50), "B": (90, 50), "C": (90, 30)}
    result = printing(
        line("A*4 B*4 C*4"), lambda word: dict(zip(("pp512", "tg128"), rows[word], strict=True))
    )
    assert told(result) == "found 8"
    table = "| Model | Test | t/s 7 | t/s 8 | Speedup |"
    assert f"{table}\n| --- | --- | --- | --- | --- |\n| \\<tiny\\> | tg128 | 50 | 30 | 0.60 |" in (
        render(result, "md")
    )
    page = render(result, "html")
    assert "<tiny>" not in page
    assert page.count('class="runs"') == sum(len(step.samples) for step in result.path)


def test_a_number_is_never_taken_from_a_first_run_and_always_beside_the_fixed_build():
    world, seen = line("1*9 2*9"), Counter()

    def run(word):
        seen[world.jobs[-1].subject] += 1
        value = 1000 if seen[world.jobs[-1].subject] == 1 else float(word)
        return Observation(Outcome.OK, status=0, readings=(Reading("time", value, "s"),))

    result = measure(world, run, "0", "17")
    assert told(result) == "found 9"
    assert {round(value, 9) for step in result.path for value in step.samples} == {1, 2}
    assert all(job.full for job in world.jobs)
    assert seen["0"] > seen["17"]


@pytest.mark.parametrize(
    ("words", "status"), [("crash 1", "good-fails"), ("1 crash", "untestable")]
)
def test_an_end_that_cannot_be_measured(words, status):
    result = timed(line(words))
    assert (result.status, "SIGSEGV" in result.message) == (status, True)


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
