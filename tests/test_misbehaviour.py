"""Revisions that crash, hang, flood, eat memory or answer differently twice."""

import pytest

from llama_bisect import Lab, run, tokenize
from support.repos import Repo, before_tokenizing

MISCHIEF = r"""
    if (raw_text == "crash") abort();
    if (raw_text == "exit") exit(0);
    if (raw_text == "hang") for (;;) sleep(1);
    if (raw_text == "flood") for (;;) fprintf(stderr, "%4000s\n", "noise");
    if (raw_text == "eat") for (;;) { char * volatile more = new char[1 << 28]; *more = 1; }
    if (raw_text == "vary") output.push_back(std::random_device()() % 30000);
#ifndef __OPTIMIZE__
    if (raw_text == "lean only") abort();
#endif
"""


@pytest.fixture(scope="module")
def mischief(tmp_path_factory):
    repo = Repo(tmp_path_factory.mktemp("mischief"), "0.2.11")
    repo.notes(2)
    repo.fault = repo.commit("Misbehave", before_tokenizing(MISCHIEF))
    repo.notes(2)
    return repo


@pytest.fixture
def lab(mischief):
    with Lab(repo=mischief.path, model="vocab:llama-spm", timeout=2) as lab:
        yield lab


def test_one_bad_case_loses_no_other(lab):
    results = tokenize(lab, "master", ["crash", "a", "exit", "hang", "flood", "eat", "a"]).results
    assert [(seen.outcome, seen.signal) for seen in results] == [
        *[("crash", "SIGABRT"), ("ok", ""), ("crash", "exit 0")],
        *[("timeout", ""), ("timeout", ""), ("crash", "SIGABRT"), ("ok", "")],
    ]
    assert "bad_alloc" in results[5].detail


@pytest.mark.parametrize(("text", "outcome"), [("crash", "crash"), ("hang", "timeout")])
def test_crashes_and_hangs_are_bisected_and_confirmed_on_full_builds(lab, mischief, text, outcome):
    change = run(lab, mischief.base, "master", text).culprit
    assert (change.revision.id, change.after.outcome, change.level) == (
        mischief.fault,
        outcome,
        "full",
    )


def test_a_crash_that_only_the_lean_build_has_is_no_verdict(lab, mischief):
    result = run(lab, mischief.base, "master", "lean only")
    assert (result.status, result.changes) == ("no-change", [])


def test_a_revision_that_answers_differently_twice_is_not_blamed(lab, mischief):
    result = run(lab, mischief.base, "master", "vary")
    assert (result.status, result.changes) == ("unstable", [])


def test_time_outs_are_not_reused_across_runs(mischief):
    for _ in range(2):
        with Lab(repo=mischief.path, model="vocab:llama-spm", timeout=0.2) as lab:
            assert tokenize(lab, "master", "hang").stats["probes"] == 1
