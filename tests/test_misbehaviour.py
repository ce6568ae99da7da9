"""Revisions that crash, hang, flood, eat memory or answer differently twice."""

import pytest

from llama_bisect import Lab, run, timeline, tokenize
from support.standins import tokenizing

MISCHIEF = r"""
    auto is = [&](const char * word) { return !strncmp(text, word, text_len); };
    if (is("crash")) abort();
    if (is("exit")) exit(0);
    if (is("hang")) for (;;) sleep(1);
    if (is("slow")) sleep(1);
    if (is("flood")) for (;;) fprintf(stderr, "%4000s\n", "noise");
    if (is("gorge")) for (;;) { char * volatile more = new char[1 << 28]; *more = 1; }
    if (is("vary")) shift = 1 + getpid() % 3000;
#ifndef __OPTIMIZE__
    if (is("lean only")) abort();
#endif
"""


@pytest.fixture
def fault(standin):
    standin.notes(1)
    return standin.commit("Misbehave", tokenizing(MISCHIEF))


@pytest.fixture
def lab(standin, fault):
    with Lab(repo=standin.path, model=standin.model, timeout=0.5) as lab:
        yield lab


@pytest.mark.parametrize("can_fork", [True, False])
def test_one_bad_case_loses_no_other(lab, monkeypatch, can_fork):
    monkeypatch.setattr("llama_bisect.oracles.tokens.running.CAN_FORK", can_fork)
    results = tokenize(lab, "master", ["crash", "a", "exit", "hang", "flood", "gorge", "a"]).results
    assert [(seen.outcome, seen.signal) for seen in results] == [
        *[("crash", "SIGABRT"), ("ok", ""), ("crash", "exit 0")],
        *[("timeout", ""), ("timeout", ""), ("crash", "SIGABRT"), ("ok", "")],
    ]
    assert "bad_alloc" in results[5].detail


@pytest.mark.parametrize(("text", "outcome"), [("crash", "crash"), ("hang", "timeout")])
def test_crashes_and_hangs_are_bisected_and_confirmed_on_full_builds(
    lab, standin, fault, text, outcome
):
    change = run(lab, standin.base, "master", text).culprit
    assert (change.revision.id, change.after.outcome, change.level) == (fault, outcome, "full")


def test_a_lean_builds_own_crash_blames_nobody(lab, standin):
    result = run(lab, standin.base, "master", "lean only")
    assert (result.status, result.changes) == ("no-change", [])


@pytest.mark.luck
def test_ids_that_vary_are_counted_by_run_and_refused_by_timeline(lab, standin, fault):
    change = run(lab, standin.base, "master", ["a", "vary"]).culprit
    assert (change.revision.id, change.case.text, change.level) == (fault, b"vary", "full")
    assert (change.effects[0].before, change.effects[0].after) == (0, 1)
    assert timeline(lab, standin.base, "master", "vary").status == "unstable"


def test_neither_a_time_out_nor_an_answer_under_a_longer_one_is_reused(standin, fault):
    def ask(seconds):
        with Lab(repo=standin.path, model=standin.model, timeout=seconds) as lab:
            result = tokenize(lab, "master", "slow")
        return result.results[0].outcome, result.stats["probes"]

    assert list(map(ask, [30, 30, 0.2, 0.2])) == [
        *[("ok", 1), ("ok", 0)],
        *[("timeout", 1), ("timeout", 1)],
    ]
