"""Converters and reference tokenizers in the loop."""

import json
import re
import shutil
from pathlib import Path

import pytest

from llama_bisect import Case, Lab, audit, compare, read_cases, render, run, to_json, tokenize
from llama_bisect.inputs.gguf_metadata import read_metadata
from support import labs
from support.command import cli
from support.examples import MESSAGES, PROMPT
from support.models import write_json
from support.standins import CONVERTER, FAULT, TEXT, converter, loading

slow = pytest.mark.slow
# The ids in upstream's report of the regression.
BEFORE = (
    "128000 128006 9125 128007 271 2675 527 264 11190 18328 13 128009"
    " 128006 882 128007 271 13347 1070 0 128009 128006 78191 128007 271"
)
START, END, EOT = "91 2527 8932 851 91 29", "27 91 408 8932 851 91 1363", "91 68 354 851 91 1822"
AFTER = (
    f"128000 27 {START} 9125 {END} 2675 527 264 11190 18328 16134 {EOT}"
    f" {START} 882 {END} 13347 1070 88032 {EOT} {START} 78191 {END}"
)


def test_the_converter_regression(converter_history, llama3):
    with Lab(repo=converter_history.path, convert=llama3, lean=True) as lab:
        result = run(lab, "good", "master", PROMPT)
    text, change = render(result), result.culprit
    assert f"24 tokens: {BEFORE}\n" in text
    assert f"65 tokens: {AFTER}\n" in text
    assert '256 added tokens gained the prefix "<|begin_of_text|>"' in text
    assert r"| 0 | 128000 | `<\|begin_of_text\|><\|begin_of_text\|>` |" in render(result, "md")
    assert (change.revision.id, change.side) == (converter_history.fault, "converter")


@pytest.fixture
def converted_by(standin, standin_python, tmp_path):
    """Bisects the stand-in from its first converter on, with `--convert`."""
    good = standin.commit("Convert", converter("base += 0"))
    model = write_json(tmp_path / "model", config={"architectures": ["Any"]})
    given = ("--convert", model, "--converter-python", standin_python, "--text", TEXT, "--json")
    return lambda *more: cli("run", *standin.ends(good), *given, *more)


SIDES = {
    "library": [FAULT],
    "converter": [(CONVERTER, "+= 0", "+= 1")],
    "both": [(CONVERTER, "+= 0", "+= 100"), loading("base = base == 100;")],
}


@pytest.mark.parametrize("side", SIDES)
def test_the_side_that_changed_is_told(standin, converted_by, side):
    fault = standin.commit("Fault", *SIDES[side])
    [change] = converted_by().json["changes"]
    assert (change["revision"], change["side"], change["build"]) == (fault, side, "full")
    assert change["reconvert"] == (side != "library")


def test_explain_finds_the_converters_one_line(standin, converted_by):
    harmless = (CONVERTER, "import os,", "import re, os,"), (CONVERTER, None, "# The end.\n")
    standin.commit("Fault", *SIDES["converter"], *harmless)
    found = converted_by("--explain", "--lean").json["changes"][0]["explanation"]
    assert [hunk["diff"] for hunk in found["hunks"]] == ["-base += 0\n+base += 1\n"]
    assert found["total_hunks"] == 3
    assert converted_by("--lean").json["stats"]["conversions"] == 0


def test_a_chat_and_its_special_tokens_are_treated_as_the_reference_does(converter_history, llama3):
    def ids(case):
        result = compare(lab, ["good"], case)
        assert (result.notes, "tokenizers" in result.versions["python packages"]) == ([], True)
        return [" ".join(map(str, column.probe.results[0].ids)) for column in result.columns]

    with Lab(repo=converter_history.path, convert=llama3, reference=llama3, lean=True) as lab:
        assert ids(lab.chat(MESSAGES)) == [BEFORE] * 2
        plain = Case(PROMPT.encode(), add_special=False, parse_special=False)
        assert ids(plain) == [AFTER.removeprefix("128000 ")] * 2


def test_another_vocabulary_is_warned_about_and_is_no_regression(llama3):
    ends = ("--repo", "pypi", "--good", "0.2.11", "--bad", "0.2.12")
    result = cli(
        "run", *ends, "--model", "vocab:llama-spm", "--reference", llama3, "--text", "Hi", "--json"
    ).json
    assert result["status"] == "never-right"
    assert "different vocabularies" in " ".join(result["notes"])


def test_a_failed_conversion_is_an_observation_with_its_log(tmp_path):
    folder = write_json(tmp_path / "model", config={"architectures": ["NoSuchForCausalLM"]})
    with Lab(repo="pypi", convert=folder) as lab:
        probe = tokenize(lab, "0.3.6", "Hi").columns[0].probe
    assert probe.results[0].outcome == "conversion-error"
    assert "NoSuchForCausalLM" in probe.results[0].detail
    assert "Loading model" in probe.log


def test_a_models_own_code_runs_only_when_trusted(plamo3, tmp_path):
    folder, mark = shutil.copytree(plamo3, tmp_path / "model"), tmp_path / "ran"
    with (folder / "own_tokenizer.py").open("a") as file:
        file.write(f"\nopen({str(mark)!r}, 'w').close()\n")
    # This architecture's converter turns trust_remote_code on by itself.
    config = json.loads((folder / "config.json").read_text())
    qwen = {"architectures": ["QWenLMHeadModel"], "rotary_emb_base": 1, "layer_norm_epsilon": 1}
    write_json(folder, config=config | qwen)
    common = ("tokenize", "0.3.38", "--repo", "pypi", "--text", "hello", "--lean")
    for options in (("--convert", folder), ("--model", "vocab:llama-spm", "--reference", folder)):
        assert cli(*common, *options).refused(2, "--trust-remote-code")
        assert not mark.exists()
    cli(*common, "--convert", folder, "--trust-remote-code")
    assert mark.exists()


def test_the_plamo3_fix_needs_both_sides(plamo3, tmp_path):
    """The library of 0.3.38 mends only a file that names the new tokenizer."""
    common = ("--repo", "pypi", "--text", "helloooo", "--no-add-special", "--lean", "--json")
    with Lab(repo="pypi", convert=plamo3) as lab:
        old_file = labs.converted_by(lab, "0.3.36")

    def pieces(*model):
        return cli("tokenize", "0.3.38", *model, *common).json["results"][0]["pieces"]

    assert pieces("--model", old_file) == ["hello", "ooo"]
    renamed = pieces("--model", old_file, "--override", "tokenizer.ggml.model=plamo3")
    assert renamed == pieces("--convert", plamo3) == ["hell", "oooo"]


def test_a_model_that_the_converter_refuses_can_be_given_a_pre_tokenizer(tmp_path):
    given = ("tokenize", "0.3.38", "--repo", "pypi", "--text", "Hi", "--lean")
    given += ("--convert", "google-bert/bert-base-cased")
    refused = cli(*given)
    assert (refused.status, "--pre-tokenizer NAME" in refused.out) == (1, True)
    assert "chkhsh" in Path(re.search("The whole log: (.*)", refused.out)[1]).read_text()
    assert cli(*given, "--pre-tokenizer", "default", "--keep", tmp_path).status == 0
    assert read_metadata(tmp_path / "0.3.38.gguf")["tokenizer.ggml.pre"] == b"default"


@pytest.mark.parametrize(
    "model",
    [
        "openai-community/gpt2",
        pytest.param("google-bert/bert-base-uncased", marks=slow),
        pytest.param("google-t5/t5-small", marks=slow),
        pytest.param("FacebookAI/xlm-roberta-base", marks=slow),
        pytest.param("HuggingFaceTB/SmolLM2-135M-Instruct", marks=slow),
    ],
)
def test_real_models_agree_with_their_reference(model, tmp_path):
    (tmp_path / "chat.json").write_text(json.dumps(MESSAGES))
    given = (
        ("--chat", tmp_path / "chat.json")
        if "Instruct" in model
        else ("--text", "The kettle boiled, twice.")
    )
    given += ("--convert", model, "--reference", model)
    result = cli("compare", "0.3.38", "--repo", "pypi", *given, "--lean", "--json").json
    right, ours = (column["results"][0]["ids"] for column in result["columns"])
    assert ours == right
    assert len(ours) > 5
    assert result["columns"][1]["build"] == "lean"
    assert "different vocabularies" not in " ".join(result["notes"])


def test_where_a_reference_departs_from_its_own_file_the_file_is_right(
    llama3, tmp_path, monkeypatch
):
    monkeypatch.setattr("llama_bisect.auditing.hunt._WAVES", (2,))
    folder, saved = shutil.copytree(llama3, tmp_path / "model"), tmp_path / "found.jsonl"
    # This class splits numbers otherwise than tokenizer.json does.
    write_json(folder, tokenizer_config={"tokenizer_class": "GPT2Tokenizer"})
    with Lab(repo="conda-forge", model="vocab:llama-bpe", reference=folder) as lab:
        disputed = to_json(audit(lab, "b9222", save=saved))["disputed"]
    assert disputed
    assert all(it["ids"] == it["reference"]["own_file_ids"] for it in disputed)
    assert "tokenizer.json gives" in disputed[0]["reference"]["detail"]
    stored = {case.text.decode(errors="backslashreplace"): case.ids for case in read_cases(saved)}
    assert {stored[finding["text"]] for finding in disputed} == {None}
