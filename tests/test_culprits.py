"""Whole bisects of the stand-in: real git, real builds and real probes."""

import re

import pytest

from llama_bisect import Lab, run, timeline, tokenize
from support.command import cli
from support.standins import (
    BREAK,
    CRASH,
    FAULT,
    IDS,
    OUTSIDE_FAULT,
    SHIFTED,
    TEXT,
    VOCAB,
    cmake,
    loading,
    tokenizing,
)


def test_many_jobs_probe_several_revisions_at_once(standin):
    standin.notes(10)
    fault = standin.commit("Fault", FAULT)
    standin.commit("Fault", ("include/shift.h", None, "\n"))
    standin.notes(10)
    done = standin.bisect("--jobs", 32, "--lean")
    assert done.named == [fault]
    assert re.search(r"Testing \w+, \w+", done.err)


def test_the_likely_answer_is_shown_before_its_proof_and_lean_stops_there(standin):
    standin.notes(1)
    fault = standin.commit("Fault", FAULT)
    done = standin.bisect()
    likely = done.err.index(f"Likely, by lean builds: The first bad revision is {fault[:10]}")
    assert likely < done.err.index("Repeating")
    assert (done.json["proven"], done.json["changes"][0]["build"]) == (True, "full")
    assert 0 < done.json["stats"]["seconds_to_likely"] < done.json["stats"]["seconds"]

    done = standin.bisect("--lean")
    assert (done.status, done.named, done.json["proven"]) == (0, [fault], False)
    assert "This is not proven" in done.json["message"]
    assert {step["build"] for step in done.json["path"]} == {"lean"}
    assert standin.bisect("--lean", "--full").refused(2, "not both")


def test_revisions_that_do_not_build_make_the_answer_a_range(standin):
    broken = standin.commit("Break", BREAK)
    hidden = [broken, standin.commit("Fault", FAULT), standin.undo(broken)]
    done = standin.bisect()
    assert (done.status, done.json["status"], done.named) == (1, "range", [None])
    assert done.json["changes"][0]["candidates"] == hidden
    assert "does not build" in done.json["notes"][0]


def test_a_full_build_fails_only_once_in_a_run(standin):
    standin.commit("Break", BREAK)
    done = standin.bisect_command("llama-tokenize a", "--full")
    assert done.json["status"] == "untestable"
    assert done.err.count(f"Compiling {standin.git('rev-parse', '--short=10', 'HEAD')} (full") == 1


def test_a_crashing_stretch_hides_the_change_and_is_not_blamed(standin):
    standin.notes(1)
    crash = standin.commit("Crash", CRASH)
    hidden = [crash, standin.commit("Fault", OUTSIDE_FAULT), standin.undo(crash)]
    done = standin.bisect()
    assert (done.json["status"], done.named) == ("range", [None])
    assert done.json["changes"][0]["candidates"] == hidden
    assert "SIGABRT" in " ".join(done.json["notes"])


@pytest.mark.parametrize("more", [(), ("--expect", IDS)])
def test_diverged_endpoints_give_the_fix_and_not_a_drift(standin, more):
    wrong = standin.commit("Fault", FAULT)
    standin.git("checkout", "-qb", "mended")
    fix = standin.undo(wrong)
    standin.git("checkout", "-q", "master")
    standin.commit("Drift", OUTSIDE_FAULT)
    done = standin.bisect(*more, good="mended")
    assert (done.named[done.json["culprit"]], done.json["is_fix"]) == (fix, True)


def test_a_load_error_is_bisected_only_if_an_endpoint_has_it(standin):
    refusing = standin.commit("Refuse", loading("return nullptr;"))
    assert standin.bisect().json["changes"][0]["after"]["outcome"] == "load-error"
    standin.undo(refusing)
    fault = standin.commit("Fault", FAULT)
    with Lab(repo=standin.path, model=standin.model) as lab:
        result = timeline(lab, standin.base, "master", TEXT)
    assert [change.revision.id for change in result.changes] == [fault]
    assert [step.revision for step in result.path if step.behaviour is None] == [refusing]


def test_pieces_decide_when_the_ids_agree_and_the_differing_case_is_followed(standin):
    fault = standin.commit("Pieces", (VOCAB, "token - base;", "token - base - 32;"))
    standin.notes(2)
    with Lab(repo=standin.path, model=standin.model) as lab:
        change = run(lab, standin.base, "master", ["", TEXT]).culprit
    assert (change.revision.id, change.case.text) == (fault, TEXT.encode())
    assert change.after.pieces == (b"A", b"B")


@pytest.mark.parametrize(
    ("definition", "use"),
    [
        ("int elsewhere() { return 0; }", "int elsewhere(); base += elsewhere();"),
        ("int elsewhere = 0;", "extern int elsewhere; base += elsewhere;"),
    ],
    ids=["function", "data"],
)
@pytest.mark.parametrize(("margin", "level"), [("", "lean"), ("  ", "wide")], ids=["found", "not"])
def test_what_was_left_out_is_fetched(standin, definition, use, margin, level):
    add_unit = ("CMakeLists.txt", "add_library(llama ", "add_library(llama extra.cpp ")
    standin.commit("Add a unit", ("extra.cpp", None, margin + definition), add_unit, loading(use))
    with Lab(repo=standin.path, model=standin.model, lean=True) as lab:
        result = tokenize(lab, "master", TEXT)
    assert (result.columns[0].probe.level, list(result.results[0].ids)) == (level, IDS)


def test_a_load_that_wants_a_backend_moves_up_a_level(standin):
    declaration = 'extern "C" const void * ggml_backend_extra_reg()'
    standin.commit(
        "Require a backend",
        ("extra.cpp", None, declaration + '{ return ""; }'),
        ("CMakeLists.txt", "add_library(llama ", "add_library(llama extra.cpp "),
        ("src/llama.cpp", "int base;", f"int base;\n{declaration};"),
        loading('if (!ggml_backend_extra_reg()) return fputs("no backends\\n", stderr), nullptr;'),
    )
    done = standin.tokenize("--lean")
    assert (done.json["build"], done.ids) == ("wide", IDS)


def test_a_patch_applies_at_every_revision_or_the_revision_is_skipped(standin, tmp_path):
    patch = tmp_path / "fault.diff"
    standin.edit(*FAULT)
    patch.write_text(standin.git("diff") + "\n")
    standin.git("checkout", ".")
    standin.notes(1)
    assert standin.bisect("--patch", patch).json["endpoints"][0]["results"][0]["ids"] == SHIFTED
    standin.commit("Fault", FAULT)
    done = standin.bisect("--patch", patch)
    assert done.json["status"] == "untestable"
    assert "fault.diff does not apply" in done.json["message"]


def made_and_undone(repo, edit):
    made = repo.commit("Fault", edit)
    return [made, repo.undo(made)]


def changes_listed(repo, *more):
    return cli("timeline", repo.base, "master", "--repo", repo, *repo.input, "--json", *more)


def test_timeline_sees_a_change_that_is_undone(standin):
    seen = made_and_undone(standin, FAULT)
    unseen = made_and_undone(standin, ("include/shift.h", "0", "1"))
    quick = changes_listed(standin)
    assert quick.named == seen
    assert "--exhaustive" in " ".join(quick.json["notes"])
    assert changes_listed(standin, "--exhaustive", "--lean").named == seen + unseen


def test_timeline_tests_the_files_that_once_held_the_tokenizer_or_its_table(standin):
    model = "src/llama-model.cpp"
    seen = made_and_undone(standin, OUTSIDE_FAULT)
    standin.commit(
        "Move the table",
        (model, None, "extern int base;\nvoid llm_load_vocab() { base += 0; }\n"),
        ("CMakeLists.txt", "add_library(llama ", f"add_library(llama {model} "),
        loading("void llm_load_vocab(); llm_load_vocab();"),
    )
    seen += made_and_undone(standin, (model, "+= 0", "+= 1"))
    assert changes_listed(standin, "--lean").named == seen


def test_explain_isolates_one_hunk_of_twenty(standin):
    harmless = [(f"tidy-{number}.md", None, "Tidied.\n") for number in range(19)]
    standin.commit("Tidy", FAULT, *harmless)
    found = standin.bisect("--explain").json["changes"][0]["explanation"]
    assert (found["total_hunks"], found["complete"], len(found["text"])) == (20, True, 1)
    assert [hunk["diff"].split() for hunk in found["hunks"]] == [["+", "shift", "+=", "1;"]]


def test_a_graft_that_points_at_the_wrong_commit_does_not_decide(standin):
    """The tokenizer's edit does harm on the old tree only; the real fault is elsewhere."""
    header = "include/shift.h"
    good = standin.commit("Prepare", (header, None, "#define READY 0\n"))
    standin.commit("Get ready", (header, "READY 0", "READY 1"))
    decoy = standin.commit("Decoy", tokenizing("shift += !READY;"))
    for number in range(3):
        standin.commit("Tidy", (VOCAB, None, f"int tidy{number};\n"))
    standin.notes(4)
    fault = standin.commit("Fault", (header, "READY 1", "READY 0"))
    done = standin.bisect("--lean", good=good)
    assert f"Likely, by grafts: the change comes with {decoy[:10]} (Decoy)" in done.err
    assert decoy in [step["revision"] for step in done.json["path"]]
    assert done.named == [fault]


def test_grafts_of_full_builds_go_on_in_the_old_ends_folder_and_are_never_taken_for_real(
    standin, tmp_path
):
    configured = tmp_path / "configured"
    good = standin.commit("Count", cmake(f'file(APPEND "{configured.as_posix()}" x)'))
    for number in range(12):
        standin.commit("Tidy", (VOCAB, None, f"int tidy{number};\n"))
        if number == 4:
            fault = standin.commit("Fault", FAULT)
    done = standin.bisect("--full", good=good)
    assert f"Likely, by grafts: the change comes with {fault[:10]}" in done.err
    assert (done.named, len(done.json["path"])) == ([fault], 4)
    assert configured.read_text() == "xxxx"  # though two of the grafts have those very files
    assert standin.bisect("--full", good=good).json["stats"]["builds"] == 0


def test_check_judges_uncommitted_work_and_never_gives_a_verdict_for_wrong_use(standin):
    def check(*more):
        return cli("check", *standin.input, *more, cwd=standin.path / "tools").status

    assert check("--good", "HEAD") == 0
    standin.edit(*FAULT)
    assert check("--good", "HEAD") == 1
    standin.edit(*BREAK)
    assert check("--good", "HEAD") == 125
    for wrong in ((), ("--no-such-option",), ("--good", "nowhere"), ("--expect", "one")):
        assert check(*wrong) >= 128
