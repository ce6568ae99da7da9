"""A table of histories, each bisected by the real engine."""

import itertools
import math
import random

import pytest

from llama_bisect import Interrupted
from llama_build.tree import File, Tree
from support.worlds import BUILD_SECONDS, LEFT_OUT, TokensWithAClue, graph, line, told

pytestmark = pytest.mark.quick


LINES = {
    "one change": ("A*5 B*5", "found 5"),
    "neighbours": ("A B", "found 1"),
    "no change": ("A B A", "no-change"),
    "skips beside the change": ("A -*3 A B -*3 B", "found 5"),
    "skips over the change": ("A*3 -*3 B*3", "range 3 .. 6"),
    "a crashing stretch over the change": ("A*10 crash*10 B*5", "range 10 .. 20"),
    "a crashing stretch before the change": ("A crash*10 A*2 B*2", "found 13"),
    "a crashing stretch after the change": ("A*2 B*2 crash*10 B", "found 2"),
    "hangs and load errors over the change": ("A*2 hang refuse B*2", "range 2 .. 4"),
    "the bad end crashes": ("A*4 crash*3", "found 4"),
    "the ids drift before the crash": ("A*2 B*6 crash*2", "found 8"),
    "another crash hides the bad end's": ("A*2 abort*3 crash*2", "range 2 .. 5"),
    "the bad end does not load": ("A*3 refuse*2", "found 3"),
    "wrong ids drift to other wrong ids": ("A*2 B*5 C*2", "found 2"),
    "an earlier change is undone": ("A B*8 A*2 C*2", "found 11"),
    "the good end crashes": ("crash A", "good-fails"),
    "the model is too new": ("refuse A", "model-too-new"),
    "an end does not build": ("A B -", "untestable"),
}


@pytest.mark.parametrize("cores", [1, 32])
@pytest.mark.parametrize(("words", "answer"), LINES.values(), ids=LINES)
def test_a_straight_history(words, answer, cores):
    world = line(words, cores=cores)
    assert told(world.run("0", list(world.graph)[-1])) == answer


GRAPHS = {
    "on a merged branch": ("good=A a=A<good x=B<good y=B<x bad=B<a,y", "found x"),
    "in the merge itself": ("good=A a=A<good x=A<good bad=B<a,x", "found bad"),
    "on a branch that does not build": ("good=A a=A<good x=-<good bad=B<a,x", "range x bad"),
    "a branch predates an earlier fix": (
        "root=B good=A<root x=B<root merge=A<good,x fault=B<merge bad=B<fault",
        "found fault",
    ),
    "a merge of unlike sides is not blamed": (
        "root=Z good=A<root x=Z<root bad=B<good,x",
        "range bad",
    ),
    "on a branch from a base that does not build": (
        "root=- good=A<root x=B<root drift=C<x bad=C<good,drift",
        "range x",
    ),
    "a merge mends the crash and brings other ids": (
        "root=Z bad=crash<root x=A<root good=A<bad,x",
        "range fix good",
    ),
    "the good end is newer": ("bad=B x=B<bad fix=A<x good=A<fix", "found fix fix"),
    "diverged, the bad side changed": ("base=A good=A<base x=B<base bad=B<x", "found x"),
    "diverged, the good side has the fix": ("base=B x=A<base good=A<x bad=B<base", "found fix x"),
    "diverged, with the fix and a drift": (
        "base=B x=A<base good=A<x drift=C<base bad=C<drift",
        "found fix x",
    ),
    "diverged, with a drift and the bad side's crash": (
        "base=B drift=A<base good=A<drift x=crash<base bad=crash<x",
        "found x",
    ),
    "diverged from a base that does not build": ("base=- good=A<base bad=B<base", "untestable"),
    "diverged from a base that crashes": ("base=crash good=A<base bad=B<base", "untestable"),
}


@pytest.mark.parametrize("expect", [None, "A"])
@pytest.mark.parametrize(("text", "answer"), GRAPHS.values(), ids=GRAPHS)
def test_a_history_with_branches(text, answer, expect):
    assert told(graph(text).run("good", "bad", expect)) == answer


@pytest.mark.parametrize(("expect", "status"), [("B", "swapped"), ("C", "never-right")])
def test_an_expectation_that_the_good_end_misses(expect, status):
    assert line("A B").run("0", "1", expect).status == status


def test_other_changes_and_crashes_are_told_apart_from_the_culprit():
    result = line("A B*8 A*2 C*2").run("0", "12")
    assert [change.revision.id for change in result.changes] == ["1", "9", "11"]
    [note] = line("A*10 crash*10 B*5").run("0", "24").notes
    assert "could not be judged" in note
    assert "SIGSEGV" in note


def test_no_change_says_what_was_watched_and_what_was_not():
    world = line("A A")
    for result in (world.run("0", "1"), world.run_command("0", "1", lambda _: 0)):
        assert any(
            note.startswith("watched: ") and "not watched: " in note for note in result.notes
        )


LEAN = {
    "a crash at the bad end": ("A*4", {"3": "crash"}, "no-change"),
    "a crash at the good end": ("A*2 B*2", {"0": "crash"}, "found 2"),
    "a crash over the change": ("A*2 B*2", {"1": "crash", "2": "crash"}, "found 2"),
    "a crash that comes early": ("A*3 crash", {"1": "crash", "2": "crash"}, "found 3"),
    "the bad end's crash, like a real one": ("A crash A B", {"3": "crash"}, "found 3"),
    "something left out": ("A*2 B*2", {"1": LEFT_OUT, "2": LEFT_OUT}, "found 2"),
    "a fault that needs the optimiser": ("A*2 B*2", {"2": "A", "3": "A"}, "found 2"),
    "a refactoring shows that fault later": ("A B*3", {"1": "A", "2": "A"}, "found 1"),
    "a crash that needs it, after a change": ("A B crash*2", {"2": "B", "3": "B"}, "found 2"),
    "a fault of lean builds alone": ("A*4", {"2": "B", "3": "B"}, "no-change"),
    "a fault that only lean builds keep": ("A B A A", {"2": "B", "3": "B"}, "no-change"),
}


@pytest.mark.parametrize(("words", "on_lean", "answer"), LEAN.values(), ids=LEAN)
def test_what_only_a_lean_build_does_is_no_verdict(words, on_lean, answer):
    assert told(line(words, on_lean=on_lean).run("0", "3")) == answer


def test_a_true_guide_leaves_four_real_builds_and_is_shown_before_them():
    world = line("A*130 B*70")
    result = world.run("0", "199")
    assert (result.proven, result.culprit.level) == (True, "full")
    assert world.real_builds == {"0", "129", "130", "199"}
    assert 0 < result.shown_at < world.seconds


def test_a_hidden_change_takes_real_builds_of_the_ends_of_its_range_alone():
    world = line("A*10 crash*10 B*5")
    assert told(world.run("0", "24")) == "range 10 .. 20"
    assert world.real_builds == {"0", "9", "10", "19", "20", "24"}


def test_lean_stops_at_the_likely_answer_and_full_asks_no_guide():
    world = line("A*2 B*4", on_lean={"2": "A"})
    result = world.run("0", "5", lean=True)
    assert (told(result), result.proven, world.real_builds) == ("found 3", False, set())
    assert "not proven" in result.message
    result = world.run("0", "5", full=True)
    assert (told(result), {step.level for step in result.path}) == ("found 2", {"full"})


def test_an_interrupt_keeps_the_likely_answer_until_the_proof_contradicts_it():
    def likely_answers(on_lean):
        whole, answers = line("A*21 B*20", on_lean=on_lean), []
        whole.run("0", "40")
        for step in range(len(whole.jobs)):
            world = line("A*21 B*20", on_lean=on_lean)
            world.interrupt_at = step
            with pytest.raises(Interrupted) as caught:
                world.run("0", "40")
            likely = caught.value.likely
            answers.append(likely and (told(likely), likely.proven))
        return [answer for answer, _ in itertools.groupby(answers)]

    assert likely_answers({}) == [None, ("found 21", False)]
    lies = {str(number): "A" for number in range(30)}
    assert likely_answers(lies) == [None, ("found 30", False), None]


def revisions_built(world):
    return {job.subject for job in world.jobs if isinstance(job.subject, str)}


def test_a_true_graft_leaves_two_builds_and_a_false_one_does_not_decide():
    likely = [str(n) for n in range(10, 200, 10)]
    world = line("A*130 B*70", likely=likely)
    assert told(world.run("0", "199")) == "found 130"
    assert revisions_built(world) == {"0", "129", "130", "199"}
    world = line("A*133 B*67", likely=likely, graft=lambda donor: "B" if int(donor) >= 50 else "A")
    assert told(world.run("0", "199")) == "found 133"
    assert "50" in revisions_built(world)


def test_a_grafts_guess_counts_as_the_likely_answer_only_if_it_is_borne_out():
    likely = [str(n) for n in range(10, 200, 10)]
    world = line("A*130 B*70", likely=likely)
    assert world.run("0", "199").shown_at < 3 * BUILD_SECONDS  # the endpoints take two
    world = line("A*130 B*70", likely=likely, graft=lambda donor: "B" if int(donor) >= 50 else "A")
    assert world.run("0", "199").shown_at > 6 * BUILD_SECONDS


def test_a_graft_that_does_something_else_than_the_bad_end_is_followed_in_silence(caplog):
    caplog.set_level("INFO")
    likely = [str(n) for n in range(10, 200, 10)]
    world = line("A*130 B*70", likely=likely, graft=lambda donor: "AC"[int(donor) >= 130])
    assert told(world.run("0", "199")) == "found 130"
    assert (len(revisions_built(world)), "Likely, by grafts" in caplog.text) == (4, False)


def test_grafts_that_do_not_build_are_tried_again_only_in_a_much_shorter_range():
    world = line("A*700 B*324", likely=map(str, range(1024)), graft=lambda _: "-")
    assert told(world.run("0", "1023", lean=True)) == "found 700"
    assert 2 <= sum(not isinstance(job.subject, str) for job in world.jobs) <= 4


def test_nothing_is_grafted_on_a_tree_that_has_none_of_those_files():
    world = line("A*130 B*70", likely=map(str, range(200)))
    world.tree = lambda job: Tree({"llama.cpp": File.of(job.subject.encode())})
    assert told(world.run("0", "199")) == "found 130"
    assert all(isinstance(job.subject, str) for job in world.jobs)


def test_a_reason_to_build_more_is_told_once(caplog):
    caplog.set_level("INFO")
    world = line("A*5 B*5", on_lean={str(number): LEFT_OUT for number in range(10)})
    assert told(world.run("0", "9")) == "found 5"
    assert caplog.text.count("The lean build will not do") == 1


def test_short_probes_leave_four_whole_ones_and_do_not_decide():
    def probed_whole(on_short):
        world = line("A*130 B*70")
        world.on_short = on_short
        assert told(world.ask(TokensWithAClue(full=True), ("0", "199"))) == "found 130"
        return {job.subject for job in world.jobs if job.until is None}

    assert probed_whole({}) == {"0", "129", "130", "199"}
    assert {"49", "50"} < probed_whole({str(n): "B" for n in range(50, 200)})
    assert len(probed_whole({"199": "A"})) > 8


def test_a_wrong_guess_costs_at_most_twice_plain_bisection():
    likely = [str(n) for n in random.Random(1).sample(range(1, 257), 16)]
    costs = {}
    for fault in [*map(int, likely), *range(1, 257, 11)]:
        world = line(f"A*{fault} B*{257 - fault}", likely=likely, graft=lambda _: "-")
        assert told(world.run("0", "256")) == f"found {fault}"
        costs[str(fault)] = len(revisions_built(world)) - 2
    assert max(costs.values()) <= 2 * math.log2(256)
    assert sum(costs[name] for name in likely) / len(likely) < 6


def test_a_stretch_that_does_not_build_is_stepped_around():
    result = line("A*400 -*200 A*300 B*101").run("0", "1000")
    assert (told(result), len(result.path) < 20) == ("found 900", True)


def test_a_commands_boundary_is_repeated_on_both_sides():
    world = line("0*5 1*5")
    assert told(world.run_command("0", "9", int)) == "found 5"
    runs = [job.subject for job in world.jobs]
    assert runs.count("4") == runs.count("5") == 7


def test_a_command_that_passes_by_luck_is_not_taken_for_good():
    luck = iter([0, 0])
    world = line("good*2 lucky*3 bad*5")
    result = world.run_command(
        "0", "9", lambda w: next(luck, 1) if w == "lucky" else int(w == "bad")
    )
    assert told(result) == "found 2"


def test_a_timeline_lists_crashes_and_changes_that_are_undone():
    def changes(result):
        return [change.revision.id for change in result.changes]

    world = line("A B A crash A*3 C A*2", likely=["1", "2", "3", "4"])
    assert changes(world.timeline("0", "9")) == ["1", "2", "3", "4"]
    assert changes(world.timeline("0", "9", exhaustive=True)) == ["1", "2", "3", "4", "7", "8"]


def test_an_interrupt_at_any_step_tells_a_range_that_holds_the_change():
    whole, sizes = line("A*21 B*20"), []
    whole.run("0", "40")
    for step in range(len(whole.jobs)):
        world = line("A*21 B*20")
        world.interrupt_at = step
        with pytest.raises(Interrupted) as caught:
            world.run("0", "40")
        [(old, new)] = caught.value.ranges
        assert int(old) < 21 <= int(new)
        sizes.append(int(new) - int(old))
    assert sizes == sorted(sizes, reverse=True)
    assert (sizes[0], sizes[-1]) == (40, 1)
