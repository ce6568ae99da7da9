"""Planted faults in git histories of real trees."""

import subprocess

import pytest

from support.command import COMMAND, FOX, FOX_IDS, cli
from support.repos import BOS_FAULT, SPACE_FAULT, Repo, before_tokenizing, fingerprint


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


@pytest.mark.ci
def test_git_bisect_run_names_the_same_commit(history, tmp_path):
    history.git("clone", "-q", ".", tmp_path / "clone")

    def git(*arguments):
        return subprocess.check_output(["git", *arguments], cwd=tmp_path / "clone", text=True)

    git("bisect", "start", "master", "b100")
    assert f"{history.fault} is the first bad commit" in git(
        "bisect", "run", *COMMAND, "check", *FOX, "--expect", str(FOX_IDS)
    )
    assert git("status", "--porcelain") == ""
    # A bisect in progress does not disturb `run`.
    assert bisect(tmp_path / "clone", good="b100").named == [history.fault]


@pytest.mark.slow
def test_a_fault_outside_the_tokenizer_and_a_second_change_are_both_reported(repo):
    repo.notes(3)
    first = repo.commit("Read numbers", BOS_FAULT)
    repo.notes(3)
    second = repo.commit("Spaces", SPACE_FAULT)
    repo.notes(1)
    done = bisect(repo)
    assert (done.named, done.json["culprit"]) == ([first, second], 0)


@pytest.mark.slow
def test_a_crash_is_confirmed_on_full_builds(repo):
    repo.notes(2)
    fault = repo.commit("Crash", before_tokenizing("abort();"))
    repo.notes(2)
    [change] = bisect(repo).json["changes"]
    assert (change["revision"], change["build"]) == (fault, "full")
    assert change["after"]["signal"] == "SIGABRT"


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
