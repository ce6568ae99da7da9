"""Hunting for unreported bugs in real releases."""

import json
import re
import subprocess
import unicodedata
from pathlib import Path

import hypothesis
import pytest
from hypothesis import strategies

from llama_bisect import Case, Lab, Observation, Outcome, build, read_cases, write_cases
from llama_bisect.aspects import IDS
from llama_bisect.auditing.causes import disagreement
from llama_bisect.inputs.gguf_metadata import read_metadata
from llama_bisect.oracles.tokens.corpus import make_corpus
from llama_bisect.quoting import visible
from llama_bisect.reference.client import OWN_ANSWER
from support.command import cli
from support.models import llama2_folder
from support.repos import patch_of
from support.standins import FAULT, VOCAB, loading, tokenizing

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


@pytest.mark.slow
def test_the_long_word_is_found_unprompted():
    done = cli("audit", "0.3.38", *BERT, "--json")
    [long_word] = [f for f in done.json["findings"] if f["cause"] == "a long run"]
    assert (done.status, len(long_word["text"]), long_word["reference_ids"]) == (1, 101, [100])
    assert len(done.json["findings"]) < 10 < 100 < done.json["mismatches"]
    counts = [finding["count"] for finding in done.json["findings"]]
    assert sum(counts) + done.json["unexplained"] == done.json["mismatches"]
    assert all(finding["cause"].count(" with ") < 2 for finding in done.json["findings"])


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


@pytest.mark.slow
def test_a_finding_can_be_reproduced_with_upstreams_program(vocabularies, tmp_path):
    model = vocabularies() / "ggml-vocab-bert-bge.gguf"
    done = cli("audit", "b9222", "--repo", "conda-forge", "--model", model, *BERT[4:], "--json")
    with Lab(repo="conda-forge") as lab:
        variables = build(lab, "b9222").environment()
    assert (done.json["commit"], done.json["model"]) == ("b9222", str(model))
    assert len(done.json["findings"]) > 3
    for finding in done.json["findings"]:
        command = finding["upstream_command"]
        shown = subprocess.run(command, shell=True, env=variables, capture_output=True)
        assert bool(shown.returncode) == (finding["kind"] == "crash")
        assert shown.returncode or json.loads(shown.stdout) == finding["ids"]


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


@pytest.mark.slow
def test_sentencepiece_is_asked_where_llama_cpp_and_transformers_err_alike(spm, tmp_path):
    folder = llama2_folder(tmp_path / "unigram", spm)
    with Lab() as lab:
        subprocess.run(
            [lab.resources.environment.python, "-c", TRAIN, folder / "tokenizer.model"], check=True
        )
    given = ("0.3.38", "--repo", "pypi", "--convert", folder, "--json")
    text = ("--text", "unbelievable international tokenization", "--no-add-special")
    reference, ours = (
        column["results"][0]
        for column in cli("compare", *given, *text, "--reference", folder).json["columns"]
    )
    assert len(reference["own_file_ids"]) < len(ours["ids"])
    assert "SentencePiece on the model's own tokenizer.model gives" in reference["detail"]
    alone = cli("compare", *given, *text, "--reference", folder / "tokenizer.model").json
    assert alone["columns"][0]["results"][0]["ids"] == reference["own_file_ids"]
    assert (
        cli("audit", *given, *text, "--reference", folder).json["findings"][0]["cause"]
        == "your text"
    )


@pytest.mark.slow
def test_the_references_own_bugs_are_set_apart_and_never_saved_as_right(tmp_path):
    model, saved = (
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
        tmp_path / "f.jsonl",
    )
    given = ("--repo", "pypi", "--convert", model, "--architecture", "XLMRobertaModel", "--json")
    result = cli("audit", "0.3.38", *given, "--reference", model, "--save", saved).json
    print(*((f["cause"], f["text"], f["count"]) for f in result["findings"] + result["disputed"]))
    assert result["disputed"]
    assert all(f["ids"] == f["reference"]["own_file_ids"] for f in result["disputed"])
    assert all(f["ids"] != f["reference"].get("own_file_ids") for f in result["findings"])
    stored = {case.text.decode(): case.ids for case in read_cases(saved)}
    assert {stored[finding["text"]] for finding in result["disputed"]} == {None}


@pytest.mark.slow
def test_a_model_that_the_converter_refuses(tmp_path):
    model = "google-bert/bert-base-cased"
    given = ("--repo", "pypi", "--convert", model, "--reference", model, "--json")
    refused = cli("audit", "0.3.38", *given)
    assert refused.refused(1, "--pre-tokenizer NAME")
    assert re.search(r"not recognized.*chkhsh: [0-9a-f]{64}", refused.err)
    assert "chkhsh" in Path(re.search("The whole log: (.*)", refused.err)[1]).read_text()

    forced = cli("audit", "0.3.38", *given, "--pre-tokenizer", "default", "--keep", tmp_path).json
    assert read_metadata(tmp_path / "0.3.38.gguf")["tokenizer.ggml.pre"] == b"default"
    edit = (
        "conversion/base.py",
        "        if res is None:\n",
        "        if (res := 'default') is None:\n",
    )
    patch = patch_of("0.3.38", edit, tmp_path)
    counts = [
        cli("audit", *how, *given).json["cases"]
        for how in ([f"0.3.38+{patch}"], ["0.3.38", "--patch", patch])
    ]
    assert counts == [forced["cases"]] * 2
