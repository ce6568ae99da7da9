"""Planted faults in git histories of real trees."""

import re
import subprocess

import pytest

from llama_bisect import BuildError, InputError, Interrupted, Lab, compare, run, timeline, tokenize
from support.command import COMMAND, FOX, FOX_IDS, cli
from support.repos import BOS_FAULT, BREAK, SPACE_FAULT, Repo, before_tokenizing, fingerprint, undo

TEXT = FOX[-1]


def bisect(repo, *more, good=None, bad="master"):
    return cli(
        "run", "--repo", repo, "--good", good or repo.base, "--bad", bad, *FOX, "--json", *more
    )


def test_run_names_a_fault_behind_a_merge_and_leaves_the_clone_alone(history):
    before = fingerprint(history.path)
    done = cli("run", "--good", "b100", "--bad", "master", *FOX, "--json", cwd=history.path)
    assert (done.status, done.named) == (0, [history.fault])
    assert done.json["changes"][0]["previous"] == history.git("rev-parse", f"{history.fault}^")
    assert None in [step["behaviour"] for step in done.json["path"]]
    assert fingerprint(history.path) == before


@pytest.mark.parametrize("right", [("--good", "b100"), ("--expect", str(FOX_IDS))])
def test_git_bisect_run_names_the_same_commit(history, tmp_path, right):
    history.git("clone", "-q", ".", tmp_path / "clone")

    def git(*arguments):
        return subprocess.check_output(["git", *arguments], cwd=tmp_path / "clone", text=True)

    git("bisect", "start", "master", "b100")
    assert f"{history.fault} is the first bad commit" in git(
        "bisect", "run", *COMMAND, "check", *FOX, *right
    )
    assert git("status", "--porcelain") == ""
    # A bisect in progress does not disturb `run`.
    assert bisect(tmp_path / "clone", good="b100").named == [history.fault]


def test_check_judges_uncommitted_work_and_never_gives_a_verdict_for_wrong_use(repo):
    def check(*more):
        return cli("check", *FOX, *more, cwd=repo.path / "examples").status

    assert check("--good", "HEAD") == 0
    repo.edit(*SPACE_FAULT)
    assert check("--good", "HEAD") == 1
    repo.edit(*BREAK)
    assert check("--good", "HEAD") == 125
    for wrong in ((), ("--no-such-option",), ("--good", "nowhere"), ("--expect", "one")):
        assert check(*wrong) >= 128


def test_many_jobs_probe_several_revisions_at_once(repo):
    repo.notes(20)
    fault = repo.commit("Fault", BOS_FAULT)
    repo.notes(20)
    done = bisect(repo, "--jobs", 32)
    assert done.named == [fault]
    assert re.search(r"Testing \w+, \w+", done.err)


def test_skipped_revisions_make_the_answer_a_range(repo):
    repo.notes(2)
    hidden = [
        repo.commit("Break", BREAK),
        repo.commit("Fault", SPACE_FAULT),
        repo.commit("Mend", undo(BREAK)),
    ]
    repo.notes(2)
    done = bisect(repo)
    assert (done.status, done.json["status"], done.named) == (1, "range", [None])
    assert done.json["changes"][0]["candidates"] == hidden


def test_a_fault_outside_the_tokenizer_and_a_second_change_are_both_reported(repo):
    repo.notes(3)
    first = repo.commit("Read numbers", BOS_FAULT)
    repo.notes(3)
    second = repo.commit("Spaces", SPACE_FAULT)
    repo.notes(1)
    done = bisect(repo)
    assert (done.named, done.json["culprit"]) == ([first, second], 0)


@pytest.mark.parametrize(
    "trigger",
    [
        (
            "CMakeLists.txt",
            "add_library(llama",
            "add_compile_definitions(DROP=1)\nadd_library(llama",
        ),
        ("ggml.h", "#pragma once", "#pragma once\n#define DROP 1"),
        ("setting.txt", "0", "1"),
        ("tuning.h", None, "#define DROP 1\n"),
    ],
    ids=["flag", "header", "file read by CMake", "new file that hides another"],
)
def test_no_input_escapes_the_cache_key(repo, trigger):
    cmake = """
        file(READ setting.txt SETTING)
        file(WRITE ${CMAKE_BINARY_DIR}/made/tuning.h "#define SETTING ${SETTING}")
        include_directories(${CMAKE_BINARY_DIR}/made)
    """
    good = repo.commit(
        "Prepare",
        ("setting.txt", None, "0"),
        ("CMakeLists.txt", "add_library(llama", cmake + "add_library(llama"),
        ("llama.cpp", '#include "ggml.h"', '#include "ggml.h"\n#include "tuning.h"'),
        before_tokenizing("\n#if DROP || SETTING\nraw_text.clear();\n#endif"),
    )
    fault = repo.commit("Trigger", trigger)
    repo.notes(1)
    assert bisect(repo, good=good).named == [fault]


def test_diverged_endpoints_search_the_side_that_changed(repo):
    repo.git("checkout", "-qb", "release")
    repo.notes(2)
    repo.git("checkout", "-q", "master")
    fault = repo.commit("Fault", SPACE_FAULT)
    repo.notes(2)
    as_regression, as_fix = bisect(repo, good="release"), bisect(repo, good="master", bad="release")
    assert (as_regression.named, as_regression.json["is_fix"]) == ([fault], False)
    assert (as_fix.named, as_fix.json["is_fix"]) == ([fault], True)


def test_a_load_error_is_bisected_only_if_an_endpoint_has_it(repo):
    refuse = (
        "llama.cpp",
        "    const float * scores = nullptr;",
        '    throw std::runtime_error("no");\n    const float * scores = nullptr;',
    )
    broken = repo.commit("Refuse", refuse)
    assert bisect(repo).json["changes"][0]["after"]["outcome"] == "load-error"
    repo.commit("Accept", undo(refuse))
    fault = repo.commit("Fault", SPACE_FAULT)
    with Lab(repo=repo.path, model="vocab:llama-spm") as lab:
        result = timeline(lab, repo.base, "master", TEXT)
    assert [change.revision.id for change in result.changes] == [fault]
    assert [step.revision for step in result.path if step.behaviour is None] == [broken]


def test_pieces_decide_when_the_ids_agree_and_the_differing_case_is_followed(repo):
    fault = repo.commit(
        "Pieces",
        (
            "llama.cpp",
            'replace_all(word, "\\xe2\\x96\\x81", " ");',
            'replace_all(word, "\\xe2\\x96\\x81", "_");',
        ),
    )
    repo.notes(2)
    with Lab(repo=repo.path, model="vocab:llama-spm") as lab:
        change = run(lab, repo.base, "master", ["", TEXT]).culprit
    assert (change.revision.id, change.case.text, change.after.pieces[1]) == (
        fault,
        TEXT.encode(),
        b"_The",
    )


@pytest.mark.parametrize(
    ("declaration", "use"),
    [("int elsewhere();", "elsewhere()"), ("extern int elsewhere;", "elsewhere")],
    ids=["function", "data"],
)
def test_reaching_something_left_out_moves_up_a_level(repo, declaration, use):
    repo.commit(
        "Add a unit",
        (
            "extra.cpp",
            None,
            "int elsewhere() { return 0; }\n" if "(" in use else "int elsewhere = 0;\n",
        ),
        ("CMakeLists.txt", "add_library(llama\n", "add_library(llama extra.cpp\n"),
        before_tokenizing(f"{declaration} if ({use}) abort();"),
    )
    with Lab(repo=repo.path, model="vocab:llama-spm") as lab:
        result = tokenize(lab, "master", TEXT)
    assert (result.columns[0].probe.level, list(result.results[0].ids)) == ("wide", FOX_IDS)


def test_a_patch_applies_at_every_revision_or_the_revision_is_skipped(repo, tmp_path):
    repo.edit(*SPACE_FAULT)
    (tmp_path / "fault.diff").write_text(repo.git("diff") + "\n")
    repo.git("checkout", ".")
    repo.notes(1)
    assert (
        bisect(repo, "--patch", tmp_path / "fault.diff").json["endpoints"][0]["results"][0]["ids"][
            1
        ]
        == 1576
    )
    repo.commit("Fault", SPACE_FAULT)
    done = bisect(repo, "--patch", tmp_path / "fault.diff")
    assert done.json["status"] == "untestable"
    assert "fault.diff does not apply" in done.json["message"]


def test_timeline_sees_a_change_that_is_undone(repo):
    seen = [repo.commit("Fault", SPACE_FAULT), repo.commit("Revert", undo(SPACE_FAULT))]
    outside = [repo.commit("Fault", BOS_FAULT), repo.commit("Revert", undo(BOS_FAULT))]
    repo.notes(1)
    command = ("timeline", repo.base, "master", "--repo", repo, *FOX, "--json")
    quick = cli(*command)
    assert quick.named == seen
    assert "--exhaustive" in " ".join(quick.json["notes"])
    assert cli(*command, "--exhaustive").named == seen + outside


def test_explain_isolates_one_hunk_of_twenty(repo):
    lines = (repo.path / "llama.cpp").read_text().splitlines()
    functions = [
        line
        for line in lines
        if line.startswith("static ") and line.endswith("{") and lines.count(line) == 1
    ]
    harmless = [
        ("llama.cpp", f"\n{line}\n", f"\n// Tidied.\n{line}\n") for line in functions[:38:2]
    ]
    repo.commit("Tidy", SPACE_FAULT, *harmless)
    found = bisect(repo, "--explain").json["changes"][0]["explanation"]
    assert (found["total_hunks"], found["complete"], len(found["text"])) == (20, True, 1)
    [hunk] = found["hunks"]
    assert [line[0] + line[1:].strip() for line in hunk["diff"].splitlines()] == [
        "-" + SPACE_FAULT[1],
        "+" + SPACE_FAULT[2],
    ]


@pytest.mark.slow
def test_a_graft_that_points_at_the_wrong_commit_does_not_decide(tmp_path):
    """The tokenizer's edit does harm on the old tree only; the real fault is elsewhere."""
    repo, vocab, arch = (
        Repo(tmp_path / "llama.cpp", "0.3.7"),
        "src/llama-vocab.cpp",
        "src/llama-arch.cpp",
    )
    switch = "if (add_space_prefix && is_prev_special"
    good = repo.commit(
        "Prepare",
        (arch, None, "bool spaces = false;\n"),
        (vocab, "#include", "extern bool spaces;\n#include"),
    )
    repo.commit("Spaces on", (arch, "spaces = false", "spaces = true"))
    repo.commit("Decoy", (vocab, switch, f"{switch} && spaces"))
    for n in range(3):
        repo.commit("Tidy", (vocab, None, f"int tidy{n};\n"))
    fault = repo.commit("Spaces off", (arch, "spaces = true", "spaces = false"))
    done = bisect(repo, good=good)
    assert "by grafts" in done.err
    assert done.named == [fault]


def test_a_load_that_wants_a_backend_moves_up_a_level(repo):
    line = "    const float * scores = nullptr;"
    repo.commit(
        "Require a backend",
        ("extra.cpp", None, 'extern "C" const void * ggml_backend_extra_reg() { return ""; }\n'),
        ("CMakeLists.txt", "add_library(llama\n", "add_library(llama extra.cpp\n"),
        ("llama.cpp", "#include", 'extern "C" const void * ggml_backend_extra_reg();\n#include'),
        (
            "llama.cpp",
            line,
            f'if (!ggml_backend_extra_reg()) throw std::runtime_error("no backends");\n{line}',
        ),
    )
    result = cli("tokenize", "master", "--repo", repo, *FOX, "--json").json
    assert (result["build"], result["results"][0]["ids"]) == ("wide", FOX_IDS)


def test_check_outside_llama_cpp_is_wrong_use(tmp_path):
    assert cli("check", *FOX, "--expect", "1", cwd=Repo(tmp_path).path).refused(
        129, "not a llama.cpp"
    )


def test_the_api_forgives_a_bare_string_and_names_other_mistakes(history):
    with Lab(repo=history.path, model="vocab:llama-spm") as lab:
        assert list(compare(lab, "b100", TEXT).columns[0].probe.results[0].ids) == FOX_IDS
        with pytest.raises(InputError, match="not a dict"):
            tokenize(lab, "b100", [{"text": "a"}])
    with pytest.raises(BuildError, match="closed"):
        tokenize(lab, "b100", TEXT)


@pytest.mark.parametrize("late", [False, True])
def test_an_interrupt_tells_the_range_so_far(repo, monkeypatch, late):
    repo.notes(20)
    fault = repo.commit("Fault", SPACE_FAULT)
    last = repo.notes(20)
    with Lab(repo=repo.path, model="vocab:llama-spm") as lab:
        real, calls = lab.probe, []

        def probe(*arguments, **options):
            calls.append(arguments[0])
            if options.get("attempt") if late else len(calls) > 3:
                raise KeyboardInterrupt
            return real(*arguments, **options)

        monkeypatch.setattr(lab, "probe", probe)
        with pytest.raises(Interrupted) as caught:
            run(lab, repo.base, last, TEXT)
    [(old, new)] = caught.value.ranges
    assert (fault if late else calls[2]) in (old, new)
    assert fault in repo.git("rev-list", f"{old}..{new}")
