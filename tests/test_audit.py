"""Hunting for unreported bugs in real releases."""

import pytest

from llama_bisect import read_cases
from llama_bisect.auditing.corpus import make_corpus
from support.command import cli
from support.standins import FAULT, tokenizing

BERT = (
    "--repo",
    "pypi",
    "--model",
    "vocab:bert-bge",
    "--reference",
    "google-bert/bert-base-uncased",
)


@pytest.mark.quick
def test_the_corpus_is_seeded():
    assert list(make_corpus({}, 1)) == list(make_corpus({}, 1)) != list(make_corpus({}, 2))


def test_the_long_word_is_found_unprompted():
    done = cli("audit", "0.3.38", *BERT, "--json")
    [long_word] = [f for f in done.json["findings"] if f["cause"] == "a long run"]
    assert (done.status, len(long_word["text"]), long_word["reference_ids"]) == (1, 101, [100])
    assert len(done.json["findings"]) < 10 < 100 < done.json["mismatches"]


def test_two_builds_that_tokenize_alike_agree_on_the_whole_corpus(standin):
    standin.commit("Tidy", tokenizing("shift += 0;"))
    done = cli(
        "audit", "master", "--against", standin.base, "--repo", standin, *standin.input, "--json"
    )
    assert (done.status, done.json["findings"], done.json["stats"]["probes"]) == (0, [], 2)
    assert done.json["cases"] > 1000


def test_findings_can_be_saved_as_upstreams_pair(standin, tmp_path):
    standin.commit("Fault", FAULT)
    given, saved = ("--repo", standin, "--model", standin.model), tmp_path / "found.inp"
    cli("audit", "master", "--against", standin.base, *given, "--save", saved)
    cases = read_cases(saved)
    assert cases
    assert [list(case.ids) for case in cases] == [list(case.text) for case in cases]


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
