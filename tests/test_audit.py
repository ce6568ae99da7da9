"""Hunting for unreported bugs in real releases."""

import json
import re
import subprocess
import unicodedata

import hypothesis
import pytest
from hypothesis import strategies

from llama_bisect import Case, Lab, Observation, Outcome, build, read_cases, write_cases
from llama_bisect.aspects import IDS
from llama_bisect.auditing.causes import disagreement
from llama_bisect.oracles.tokens.corpus import make_corpus
from llama_bisect.quoting import visible
from llama_bisect.reference.client import OWN_ANSWER
from support.command import cli
from support.models import llama2_folder
from support.standins import FAULT, VOCAB, loading, tokenizing


@pytest.mark.quick
def test_the_corpus_is_seeded():
    assert list(make_corpus({}, 1)) == list(make_corpus({}, 1)) != list(make_corpus({}, 2))


def test_the_long_word_is_found_unprompted_and_upstreams_program_shows_each_finding(vocabularies):
    given = ("--repo", "conda-forge", "--model", vocabularies() / "ggml-vocab-bert-bge.gguf")
    reference = "distilbert/distilbert-base-uncased"
    done = cli("audit", "b9222", *given, "--reference", reference, "--json")
    findings = done.json["findings"]
    [long_word] = [finding for finding in findings if finding["cause"] == "a long run"]
    assert (done.status, len(long_word["text"]), long_word["reference_ids"]) == (1, 101, [100])
    assert 3 < len(findings) < 20 < 100 < done.json["mismatches"]
    counted = sum(finding["count"] for finding in findings)
    assert counted + done.json["unexplained"] == done.json["mismatches"]
    assert (done.json["commit"], done.json["model"]) == ("b9222", str(given[-1]))

    with Lab(repo="conda-forge") as lab:
        variables = build(lab, "b9222").environment()
    for finding in findings:
        command = finding["upstream_command"]
        shown = subprocess.run(command, shell=True, env=variables, capture_output=True)
        assert bool(shown.returncode) == (finding["kind"] == "crash")
        assert shown.returncode or json.loads(shown.stdout) == finding["ids"]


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


@pytest.mark.usefixtures("release_builds")
def test_an_audit_between_releases_feeds_run(tmp_path):
    given, saved = ("--repo", "pypi", "--model", "vocab:llama-spm", "--json"), tmp_path / "f.jsonl"
    assert cli("audit", "0.2.12", "--against", "0.2.11", "--save", saved, *given).json["findings"]
    done = cli("run", "--good", "0.2.11", "--bad", "0.2.12", "--cases", saved, *given)
    assert done.named == ["0.2.12"]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("a\u0323\u0302", r"a\u0323\u0302"),
        ("\u1ead", "\u1ead"),
        ("\u110b\u1173\u11af", r"\u110b\u1173\u11af"),
        ("\u212b \u2764\ufe0f \u200b", "\\u212b \u2764\\ufe0f \\u200b"),
        ("\u0301x", r"\u0301x"),
        ("नमस्ते", "नमस्ते"),
    ],
)
def test_what_would_change_if_typed_again_is_escaped(text, shown):
    assert visible(text.encode()) == shown


@pytest.mark.quick
@hypothesis.given(
    strategies.text(strategies.sampled_from("aeq\u0301\u0302\u0323\u0344\u1ea1\u1100\u1161\uac00 "))
)
def test_what_is_shown_survives_normalisation(text):
    assert unicodedata.is_normalized("NFC", visible(text.encode()))


@pytest.mark.quick
@pytest.mark.parametrize(
    ("ours", "transformers", "own_file", "kind"),
    [
        ((1, 2), (1, 2), (3,), "ids"),
        ((3,), (1, 2), (3,), "disputed"),
        ((4,), (1, 2), (3,), "ids"),
        ((1, 2), (1, 2), (2, 1), None),
    ],
)
def test_the_models_own_file_has_the_last_word(ours, transformers, own_file, kind):
    own = Observation(Outcome.OK, {IDS: own_file})
    expected = Observation(Outcome.OK, {IDS: transformers, OWN_ANSWER: own})
    assert disagreement(Case(b"a"), Observation(Outcome.OK, {IDS: ours}), expected) == kind


def test_the_users_cases_come_first_under_their_names(standin, tmp_path):
    standin.commit("Fault", tokenizing("if (memchr(text, '~', text_len)) shift += 1;"))
    mine = tmp_path / "mine.jsonl"
    mine.write_text('{"text": "a"}\n{"text": "so ~ far"}\n{"text": "~~", "name": "tildes"}\n')
    given = ("--repo", standin, "--model", standin.model, "--cases", mine, "--json")
    first, second, *_ = cli("audit", "master", "--against", standin.base, *given).json["findings"]
    assert (first["cause"], first["text"]) == (f"{mine}, case 2", "so ~ far")
    assert (second["cause"], second["code_points"]) == ("tildes", "U+007E U+007E")


def test_compare_shows_only_what_differs_and_can_fail(standin, tmp_path):
    standin.commit("Fault", tokenizing("if (text[0] == '7' && text[1] == '7') shift += 1;"))
    write_cases(tmp_path / "many.jsonl", [Case(b"%d." % n) for n in (*range(299), 777)])
    given = ("--repo", standin, "--model", standin.model, "--cases", tmp_path / "many.jsonl")
    done = cli("compare", standin.base, "master", *given)
    assert (done.status, re.findall(r"Case (\d+)", done.out)) == (0, ["78", "300"])
    failing = cli("compare", standin.base, "master", *given, "--fail-if-different", "--json")
    assert (failing.status, failing.json["differing"]) == (1, [77, 299])
    assert cli("compare", "master", "master", *given, "--fail-if-different").status == 0


def test_only_what_was_compiled_can_be_the_cause(standin):
    other_backend = [(f"ggml-sycl-{n}.cpp", None, "// New.\n") for n in range(40)]
    standin.commit("A release", FAULT, loading("base += 0;"), *other_backend)
    found = standin.bisect("--explain", "--budget", 0).json["changes"][0]["explanation"]
    assert {hunk["path"] for hunk in found["hunks"]} == {VOCAB, "src/llama.cpp"}
    assert found["total_hunks"] == 42


TRAIN = """
import random, sentencepiece, sys
rng = random.Random(0)
words = "unbelievable international tokenization regression probability the of and".split()
lines = (" ".join(rng.choices(words, k=8)) for _ in range(500))
with open(sys.argv[1], "wb") as file:
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=lines, model_writer=file, vocab_size=300, hard_vocab_limit=False,
        model_type="unigram", byte_fallback=True, num_threads=1,
    )
"""


def test_sentencepiece_is_asked_where_llama_cpp_and_transformers_err_alike(spm, tmp_path):
    folder = llama2_folder(tmp_path / "unigram", spm)
    with Lab() as lab:
        subprocess.run(
            [lab.resources.environment.python, "-c", TRAIN, folder / "tokenizer.model"], check=True
        )
    given = ("0.3.38", "--repo", "pypi", "--convert", folder, "--lean", "--json")
    text = ("--text", "unbelievable international tokenization", "--no-add-special")
    reference, ours = (
        column["results"][0]
        for column in cli("compare", *given, *text, "--reference", folder).json["columns"]
    )
    assert len(reference["own_file_ids"]) < len(ours["ids"])
    assert "SentencePiece on the model's own tokenizer.model gives" in reference["detail"]
    alone = cli("compare", *given, *text, "--reference", folder / "tokenizer.model").json
    assert alone["columns"][0]["results"][0]["ids"] == reference["own_file_ids"]
