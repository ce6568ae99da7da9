"""Hunting for unreported bugs in real releases."""

import pytest

from llama_bisect import read_cases
from llama_bisect.auditing.corpus import make_corpus
from support.command import cli

BERT = (
    "--repo",
    "pypi",
    "--model",
    "vocab:bert-bge",
    "--reference",
    "google-bert/bert-base-uncased",
)
SPM = ("--repo", "pypi", "--model", "vocab:llama-spm")


def test_the_corpus_is_seeded():
    assert list(make_corpus({}, 1)) == list(make_corpus({}, 1)) != list(make_corpus({}, 2))


def test_the_long_word_is_found_unprompted():
    done = cli("audit", "0.3.38", *BERT, "--json")
    [long_word] = [f for f in done.json["findings"] if f["cause"] == "a long run"]
    assert (done.status, len(long_word["text"]), long_word["reference_ids"]) == (1, 101, [100])
    assert len(done.json["findings"]) < 10 < 100 < done.json["mismatches"]


def test_a_revision_agrees_with_itself():
    done = cli("audit", "0.2.11", "--against", "0.2.11", *SPM, "--json")
    assert (done.status, done.json["findings"]) == (0, [])


def test_findings_can_be_saved_as_upstreams_pair(tmp_path):
    cli("audit", "0.2.12", "--against", "0.2.11", *SPM, "--save", tmp_path / "found.inp")
    cases = read_cases(tmp_path / "found.inp")
    seen = cli("tokenize", "0.2.11", *SPM, "--cases", tmp_path / "found.inp", "--json").json[
        "results"
    ]
    assert [list(case.ids) for case in cases] == [result["ids"] for result in seen]


@pytest.mark.slow
def test_an_audit_between_releases_feeds_run(tmp_path):
    bpe, saved = (
        ("--repo", "pypi", "--model", "vocab:llama-bpe", "--json"),
        tmp_path / "found.jsonl",
    )
    findings = cli("audit", "0.2.73", "--against", "0.2.74", "--save", saved, *bpe).json["findings"]
    assert len(findings[0]["reference_ids"]) == 1 < len(findings[0]["ids"])
    assert cli("run", "--good", "0.2.74", "--bad", "0.2.69", "--cases", saved, *bpe).named == [
        "0.2.74"
    ]


@pytest.mark.slow
def test_the_timeline_shows_a_regression_and_its_fix():
    named = cli("timeline", "0.2.11", "0.2.20", *SPM, "--json").named
    assert {"0.2.12", "0.2.19"} <= set(named)
