"""Converters and reference tokenizers in the loop."""

import json
import shutil

import pytest

from llama_bisect import Lab, compare, tokenize
from support import labs
from support.command import cli
from support.examples import MESSAGES, PROMPT
from support.models import write_json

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


@pytest.fixture
def regression(converter_history, llama3):
    return (
        "run",
        "--repo",
        converter_history,
        "--good",
        "good",
        "--bad",
        "master",
        "--convert",
        llama3,
        "--text",
        PROMPT,
    )


@pytest.mark.ci
def test_the_converter_regression(regression, converter_history, tmp_path):
    done = cli(*regression, "--report", tmp_path / "report.md")
    assert f"24 tokens: {BEFORE}\n" in done.out
    assert f"65 tokens: {AFTER}\n" in done.out
    assert '"<|begin_of_text|><|begin_of_text|>"' in done.out
    assert '256 added tokens gained the prefix "<|begin_of_text|>"' in done.out
    assert (
        r"| 0 | 128000 | `<\|begin_of_text\|><\|begin_of_text\|>` |"
        in (tmp_path / "report.md").read_text()
    )
    again = cli(*regression, "--json").json
    [change] = again["changes"]
    assert (change["revision"], change["side"], change["reconvert"]) == (
        converter_history.fault,
        "converter",
        True,
    )
    assert again["stats"]["conversions"] == 0


@slow
def test_explain_finds_the_one_line(regression):
    found = cli(*regression, "--explain", "--json").json["changes"][0]["explanation"]
    [hunk] = found["hunks"]
    assert found["total_hunks"] == 20
    assert hunk["diff"].count("\n") == 2
    assert "add_special_tokens=False" in hunk["diff"]


@pytest.mark.ci
def test_a_chat_has_exactly_one_bos_and_agrees_with_the_reference(converter_history, llama3):
    with Lab(repo=converter_history.path, convert=llama3, reference=llama3) as lab:
        result = compare(lab, ["good"], lab.chat(MESSAGES))
    assert [" ".join(map(str, column.probe.results[0].ids)) for column in result.columns] == [
        BEFORE
    ] * 2
    assert result.notes == []
    assert "tokenizers" in result.versions["python packages"]


@pytest.mark.ci
def test_special_tokens_are_treated_alike_on_both_sides(converter_history, llama3):
    with Lab(
        repo=converter_history.path,
        convert=llama3,
        reference=llama3,
        add_special=False,
        parse_special=False,
    ) as lab:
        right, ours = compare(lab, ["good"], PROMPT).columns
    assert (
        right.probe.results[0].ids
        == ours.probe.results[0].ids
        == tuple(map(int, AFTER.split()[1:]))
    )


@pytest.mark.ci
def test_another_vocabulary_is_warned_about_and_is_no_regression(llama3):
    ends = ("--repo", "pypi", "--good", "0.2.11", "--bad", "0.2.12")
    result = cli(
        "run", *ends, "--model", "vocab:llama-spm", "--reference", llama3, "--text", "Hi", "--json"
    ).json
    assert result["status"] == "never-right"
    assert "different vocabularies" in " ".join(result["notes"])


@pytest.mark.ci
def test_a_failed_conversion_is_an_observation_with_its_log(tmp_path):
    folder = write_json(tmp_path / "model", config={"architectures": ["NoSuchForCausalLM"]})
    with Lab(repo="pypi", convert=folder) as lab:
        probe = tokenize(lab, "0.3.6", "Hi").columns[0].probe
    assert probe.results[0].outcome == "conversion-error"
    assert "NoSuchForCausalLM" in probe.results[0].detail
    assert "Loading model" in probe.log


@pytest.mark.ci
def test_a_models_own_code_runs_only_when_trusted(plamo3, tmp_path):
    folder, mark = shutil.copytree(plamo3, tmp_path / "model"), tmp_path / "ran"
    with (folder / "own_tokenizer.py").open("a") as file:
        file.write(f"\nopen({str(mark)!r}, 'w').close()\n")
    # This architecture's converter turns trust_remote_code on by itself.
    config = json.loads((folder / "config.json").read_text())
    qwen = {"architectures": ["QWenLMHeadModel"], "rotary_emb_base": 1, "layer_norm_epsilon": 1}
    write_json(folder, config=config | qwen)
    common = ("tokenize", "0.3.6", "--repo", "pypi", "--text", "hello")
    for options in (("--convert", folder), ("--model", "vocab:llama-spm", "--reference", folder)):
        assert cli(*common, *options).refused(2, "--trust-remote-code")
        assert not mark.exists()
    cli(*common, "--convert", folder, "--trust-remote-code")
    assert mark.exists()


@slow
def test_the_plamo3_fix_needs_both_sides(plamo3):
    common = ("--repo", "pypi", "--text", "helloooo", "--no-add-special", "--json")
    [change] = cli("run", "--good", "0.3.38", "--bad", "0.3.36", "--convert", plamo3, *common).json[
        "changes"
    ]
    assert (change["revision"], change["side"]) == ("0.3.38", "both")
    assert 'tokenizer.ggml.model went from "plamo2" to "plamo3"' in change["vocabulary_changes"]

    judged = ("--convert", plamo3, "--reference", plamo3, "--trust-remote-code")
    columns = cli("compare", "0.3.36", "0.3.38", *judged, *common).json["columns"]
    assert [c["results"][0]["pieces"] for c in columns] == [
        ["hell", "oooo"],
        ["hello", "ooo"],
        ["hell", "oooo"],
    ]

    with Lab(repo="pypi", convert=plamo3) as lab:
        old_file = labs.converted_by(lab, "0.3.36")
    for override, pieces in (
        ((), ["hello", "ooo"]),
        (("--override", "tokenizer.ggml.model=plamo3"), ["hell", "oooo"]),
    ):
        assert (
            cli("tokenize", "0.3.38", "--model", old_file, *override, *common).json["results"][0][
                "pieces"
            ]
            == pieces
        )


@pytest.mark.parametrize(
    "model",
    [
        pytest.param("openai-community/gpt2", marks=pytest.mark.ci),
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
    result = cli(
        "compare",
        "0.3.38",
        "--repo",
        "pypi",
        "--convert",
        model,
        "--reference",
        model,
        *given,
        "--json",
    ).json
    right, ours = (column["results"][0]["ids"] for column in result["columns"])
    assert ours == right
    assert len(ours) > 5
    assert result["columns"][1]["build"] == "lean"
    assert "different vocabularies" not in " ".join(result["notes"])


@pytest.mark.ci
def test_a_reference_that_departs_from_its_own_file_says_so(llama3, tmp_path):
    folder = shutil.copytree(llama3, tmp_path / "model")
    write_json(
        folder, tokenizer_config={"tokenizer_class": "GPT2Tokenizer"}
    )  # splits numbers otherwise
    with Lab(reference=folder) as lab:
        digits, word = labs.expected(lab, ["1234567 I'M", "Hi"])
    assert ("tokenizer.json gives" in digits.detail, word.detail) == (True, "")
