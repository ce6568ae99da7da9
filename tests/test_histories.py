"""Planted faults in git histories of real trees."""

import subprocess

import pytest

from support.command import COMMAND, FOX, FOX_IDS, FOX_WRONG_IDS, cli
from support.repos import BOS_FAULT, SPACE_FAULT, fingerprint


def bisect(repo, good=None):
    ends = ("--repo", repo, "--good", good or repo.base, "--bad", "master")
    return cli("run", *ends, *FOX, "--lean", "--json")


def test_run_names_a_fault_behind_a_merge_and_leaves_the_clone_alone(history):
    before = fingerprint(history.path)
    done = cli(
        "run", "--good", "b100", "--bad", "master", *FOX, "--lean", "--json", cwd=history.path
    )
    [change] = done.json["changes"]
    assert (done.status, change["revision"]) == (0, history.fault)
    assert change["previous"] == history.git("rev-parse", f"{history.fault}^")
    assert None in [step["behaviour"] for step in done.json["path"]]
    assert fingerprint(history.path) == before


@pytest.mark.luck
@pytest.mark.usefixtures("release_builds")
def test_a_real_fault_is_found_on_lean_builds_and_proven_on_release_builds(repo):
    parent = repo.notes(3)
    fault = repo.release("0.2.12")
    bad = repo.notes(3)
    result = cli("run", "--repo", repo, "--good", repo.base, "--bad", bad, *FOX, "--json").json
    [change] = result["changes"]
    assert (change["revision"], change["build"], result["proven"]) == (fault, "full", True)
    assert (change["before"]["ids"], change["after"]["ids"]) == (FOX_IDS, FOX_WRONG_IDS)
    proof = {step["revision"] for step in result["path"] if step["build"] == "full"}
    assert proof == {repo.base, parent, fault, bad}


def test_git_bisect_run_names_the_same_commit(history, tmp_path):
    history.git("clone", "-q", ".", tmp_path / "clone")

    def git(*arguments):
        return subprocess.check_output(["git", *arguments], cwd=tmp_path / "clone", text=True)

    git("bisect", "start", "master", "b100")
    assert f"{history.fault} is the first bad commit" in git(
        "bisect", "run", *COMMAND, "check", "--lean", *FOX, "--expect", str(FOX_IDS)
    )
    assert git("status", "--porcelain") == ""
    # A bisect in progress does not disturb `run`.
    assert bisect(tmp_path / "clone", good="b100").named == [history.fault]


def test_a_fault_outside_the_tokenizer_and_a_second_change_are_both_reported(repo):
    repo.notes(3)
    first = repo.commit("Read numbers", BOS_FAULT)
    repo.notes(3)
    second = repo.commit("Spaces", SPACE_FAULT)
    repo.notes(1)
    done = bisect(repo)
    assert (done.named, done.json["culprit"]) == ([first, second], 0)
