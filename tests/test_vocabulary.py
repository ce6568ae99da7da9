"""`--watch vocab`, and the vocabulary within other commands."""

import shutil

import pytest

from llama_bisect import Observation, Outcome
from llama_bisect.inputs.cases import VOCABULARY
from llama_bisect.oracles.tokens.facts import as_aspects, differences
from support.command import cli
from support.models import write_json
from support.standins import NEVER_STOPS, STOPS
from support.worlds import Tokens, line, told


def stating(*facts):
    return Observation(Outcome.OK, as_aspects(dict(facts)))


def vocabulary(word, case):
    """A word's letters are the facts that a revision states, and their case is their value."""
    return stating(*((letter.lower(), letter.isupper()) for letter in word))


@pytest.mark.quick
@pytest.mark.parametrize(
    ("words", "answer"),
    [
        ("a*3 ab*3", "no-change"),
        ("a*3 ab*3 aB*3 AB*3", "found 9"),
        ("ab*3 a*3 aB*3", "range 3 .. 6"),
    ],
)
def test_only_facts_that_both_eras_state_count(words, answer):
    world = line(words)
    ends = "0", list(world.graph)[-1]
    assert told(world.ask(Tokens(vocabulary), ends, [VOCABULARY])) == answer


@pytest.mark.quick
def test_differences_are_summarised_by_kind():
    spellings = "spellings", (b"a", b"b", b"<c>")
    old = ("stop tokens", (0,)), ("the newline's id", 128), ("attributes", ("normal",) * 3)
    new = (
        ("stop tokens", (2,)),
        ("the newline's id", None),
        ("attributes", ("normal", "byte", "byte")),
    )
    assert differences(stating(*old, spellings), stating(*new, spellings, ("new", 1))) == [
        'the stop tokens gained 2 "<c>"',
        'the stop tokens lost 0 "a"',
        "the newline's id went from 128 to none",
        'the attributes of 2 tokens changed, such as 1 "b" from normal to byte',
    ]


def test_a_lost_stop_token_shows_in_every_command(standin):
    good = standin.commit("Stop", *STOPS)
    fault = standin.commit("Never stop", NEVER_STOPS)
    given, lost = ("--repo", standin, "--model", standin.model, "--json"), "the stop tokens lost 2"
    found = cli("run", "--good", good, "--bad", "master", *given, "--watch", "vocab", "--explain")
    assert (found.named, found.json["changes"][0]["fact_changes"]) == ([fault], [lost])
    assert "--watch vocab" in found.json["command"]

    by_tokens = standin.bisect(good=good).json
    assert (by_tokens["status"], lost in str(by_tokens["notes"])) == ("no-change", True)
    assert cli("timeline", good, "master", *given).named == [fault]
    assert cli("check", "--good", good, *given, "--watch", "vocab").status == 1
    assert cli("check", "--good", standin.base, *given, "--watch", "vocab").status == 0
    [finding] = cli("audit", "master", "--against", good, *given).json["findings"]
    assert (finding["kind"], finding["fact_changes"]) == ("vocabulary", [lost])
    assert cli("compare", good, *given, "--watch", "vocab", "--text", "a").refused(2, "no input")


def test_the_stop_token_that_b8224_gained():
    given = ("--repo", "conda-forge", "--model", "vocab:qwen2", "--watch", "vocab")
    done = cli("compare", "b7880", "b8224", *given)
    assert 'the stop tokens gained 128247 "</s>"' in done.out


def test_a_stop_token_that_the_generation_config_lists_is_missed(standin, plamo3, tmp_path):
    folder = shutil.copytree(plamo3, tmp_path / "model")
    write_json(folder, generation_config={"eos_token_id": [2, 4]})
    standin.commit("Stop", *STOPS)
    given = ("--repo", standin, "--model", standin.model, "--watch", "vocab", "--json")
    done = cli("audit", "master", *given, "--reference", folder, "--trust-remote-code")
    [finding] = done.json["findings"]
    assert (finding["kind"], finding["fact_changes"]) == ("stop", ["the stop tokens lost 4"])
