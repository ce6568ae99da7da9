"""What a command prints is weighed part by part. The real engine judges made-up outputs."""

import copy
import json
import random

import pytest

from llama_bisect import Command, Observation, Outcome, Probe, render
from llama_bisect.aspects import EXIT_STATUS
from llama_bisect.engine.timeline import Timeline
from llama_bisect.inputs.cases import NO_INPUT
from llama_bisect.oracles.command.reading import with_its_output
from llama_bisect.oracles.command.relay import Exchange
from llama_bisect.oracles.command.replies import answer_in, split_replies
from llama_bisect.oracles.command.ties import Generation, Generations, Token
from llama_bisect.oracles.command.trial import Ran
from llama_bisect.oracles.prompts import prompt_aspects
from llama_bisect.oracles.template.conversations import CONVERSATIONS
from llama_build.process import Finished
from support.worlds import Script, line, told

pytestmark = pytest.mark.quick

SERVED, CLI, OWN = Command("curl", serve="x"), Command("llama-cli -p Once"), Command("./mine")
REVISIONS = 24


class Printing(Script):
    """`run` gives a revision's output from its number, and `generates` its generation."""

    def __init__(self, run, command, generates=None):
        super().__init__(run, command, full=True)
        self._generates = generates

    def observe(self, build, job, needs):
        number = int(build.key)
        done = Finished(0, self._run(number).encode(), b"", False, False)
        ending = Observation(Outcome.OK, {EXIT_STATUS: 0}, summary="exit status 0")
        ran = Ran(ending, done, exchanges=[Exchange("POST", "/", {}, bytearray(b'"messages"'))])
        generations = self._generates and Generations(lambda: [self._generates(number)])
        baseline = job.baselines.get(NO_INPUT)
        return Probe((with_its_output(self._command, ran, baseline, generations),), build.level)


def search(run, command=SERVED, generates=None, **more):
    world = line(" ".join(map(str, range(REVISIONS))))
    oracle = Printing(run, command, generates)
    return world.ask(oracle, ("0", str(REVISIONS - 1)), [NO_INPUT], **more)


def chat(rng, text="Yes", reason="stop", call_id=None, arguments='{"a": 1}', **more):
    call_id = f"{rng.getrandbits(128):x}" if call_id is None else call_id
    call = {"id": call_id, "type": "function", "function": {"name": "f", "arguments": arguments}}
    message = {"role": "assistant", "content": text, "tool_calls": [call]}
    return {
        "id": f"chatcmpl-{rng.getrandbits(128):x}",
        "created": rng.getrandbits(30),
        "choices": [{"index": 0, "message": message, "finish_reason": reason}],
        "usage": {"prompt_tokens": 5, "completion_tokens": 2},
        **more,
    }


def as_a_stream(reply, size):
    [choice] = reply["choices"]
    text, [call] = choice["message"]["content"], choice["message"]["tool_calls"]
    deltas = [{"content": text[at : at + size]} for at in range(0, len(text), size)]
    choices = [{"index": 0, "delta": it} for it in [*deltas, {"tool_calls": [call]}]]
    choices.append({"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]})
    return [{**reply, "choices": [each]} for each in choices]


def shuffled(value, rng):
    if isinstance(value, dict):
        return {key: shuffled(value[key], rng) for key in rng.sample(sorted(value), len(value))}
    return [shuffled(item, rng) for item in value] if isinstance(value, list) else value


FAULTS = [
    *({"text": "No"}, {"text": ""}, {"reason": "length"}, {"call_id": ""}),
    *({"arguments": '{"a": 2}'}, {"arguments": {"a": 1}}, {"usage": {"prompt_tokens": 9}}),
    {"timings": {"draft_n": 4}},
]


@pytest.mark.parametrize("seed", range(40))
def test_no_banner_timing_field_or_order_of_keys_moves_the_culprit_in_a_reply(seed):
    rng = random.Random(seed)
    fault, is_streamed = rng.choice(FAULTS), rng.random() < 0.5
    culprit, banner, timing, field, order, chunks = rng.choices(range(1, REVISIONS), k=6)

    def run(at):
        reply = chat(rng, **(copy.deepcopy(fault) if at >= culprit else {}))
        if at >= timing:
            reply["elapsed"] = reply.setdefault("timings", {})["prompt_ms"] = rng.random()
        reply |= {"service_tier": "default"} if at >= field else {}
        reply = shuffled(reply, random.Random(at)) if at >= order else reply
        text = json.dumps(reply)
        if is_streamed:
            events = map(json.dumps, as_a_stream(reply, 1 + (at >= chunks)))
            text = "".join(f"data: {event}\n\n" for event in [*events, "[DONE]"])
        return "Welcome to the server\n" * (at >= banner) + text

    assert told(search(run)) == f"found {culprit}"


@pytest.mark.parametrize("command", [OWN, CLI])
@pytest.mark.parametrize("seed", range(20))
def test_no_banner_or_timing_moves_the_culprit_in_a_text(seed, command):
    rng = random.Random(seed)
    culprit, banner, timing, log = rng.choices(range(1, REVISIONS), k=4)
    wrong = rng.choice([["first words", "other words"], ["1 2 3", "last words"], ["first words"]])

    def run(at):
        lines = wrong if at >= culprit else ["first words", "last words"]
        lines = ["*** Welcome ***"] * (at >= banner) + ["Once"] * (command is CLI) + lines
        lines += [f"took {rng.random() * 100:8.2f} ms"] * (at >= timing)
        lines += [f"llama_context: n_ctx = {at}"] * (at >= log)
        return "\n".join([f"run {rng.getrandbits(64):x} of b{at}-abcdef{at % 10}", *lines])

    assert told(search(run, command)) == f"found {culprit}"


def test_a_change_of_form_alone_is_called_that():
    rng = random.Random(0)
    result = search(lambda at: json.dumps(chat(rng, **{"extra": 1} if at >= 7 else {})))
    assert told(result) == "found 7" and "only in form" in result.message
    assert "+fields: extra" in render(result)


def test_an_event_with_no_choices_is_more_than_form():
    rng = random.Random(0)

    def run(at):
        events = as_a_stream(chat(rng), 1) + [{"choices": []}] * (at >= 7)
        return "".join(f"data: {json.dumps(event)}\n\n" for event in events)

    assert [(it.revision.id, it.weight) for it in search(run).changes] == [("7", 3)]


def test_two_changes_of_a_text_are_both_named():
    rng = random.Random(0)
    result = search(lambda at: json.dumps(chat(rng, "abc"[(at >= 5) + (at >= 17)])))
    assert (result.status, [it.revision.id for it in result.changes]) == ("several", ["5", "17"])


def test_a_line_that_is_lost_in_the_end_is_not_blamed_for_its_earlier_change():
    def run(at):
        return "first\nsecond\nthird" + " one" * (at >= 5) if at < 17 else "all in one"

    assert told(search(run, OWN)) == "found 17"


def test_the_padding_of_a_timing_is_no_change():
    assert told(search(lambda at: f"done\ntime = {3.0**at:12.2f} ms", OWN)) == "no-change"


def test_a_perplexity_is_compared_within_rounding_and_without_its_uncertainty():
    rows = ["5.1234 ± -nan  100.00 ± 0.00 %", "5.1241 ± 0.02  99.21 ± 0.79 %", "5.3 ± 0.02  99.2 %"]
    result = search(lambda at: rows[(at >= 4) + (at >= 9)], Command("llama-perplexity"))
    assert (told(result), len(result.changes)) == ("found 9", 1)


def test_a_timeline_sets_aside_what_varies():
    rng = random.Random(0)

    def run(at):
        return f"pid {rng.getrandbits(32)}\n{'old' if at < 5 else 'new'}\n"

    result = search(run, OWN, kind=Timeline)
    assert [it.revision.id for it in result.changes] == ["5"] and "line 1" in result.notes[0]


def test_a_vector_is_compared_within_rounding():
    def run(at, culprit):
        vector = [0.1 * n + 0.001 * (at >= 4) for n in range(16)]
        vector[3] = None if at >= culprit else vector[3]
        return json.dumps([{"index": 0, "embedding": [vector]}])

    assert told(search(lambda at: run(at, 9))) == "found 9"
    assert told(search(lambda at: run(at, REVISIONS))) == "rounding"


TIED, TIED_OTHERWISE, SURE = {1: 0.51, 2: 0.49}, {1: 0.49, 2: 0.51}, {1: 0.02, 2: 0.98}


@pytest.mark.parametrize(
    ("old", "new", "status"),
    [
        (Generation([Token(1, TIED)]), Generation([Token(2, TIED_OTHERWISE)]), "rounding"),
        (Generation([Token(1, TIED)]), Generation([Token(2, SURE)]), "found 9"),
        (Generation([Token(1, TIED)]), Generation([Token(2, TIED)]), "found 9"),
        (Generation([Token(1, TIED)], False), Generation([Token(2, TIED)], False), "rounding"),
        (Generation([Token(1, TIED)]), Generation([Token(1, TIED_OTHERWISE)]), "found 9"),
        (
            Generation([Token(1, TIED)], True, 5),
            Generation([Token(2, TIED_OTHERWISE)], True, 6),
            "found 9",
        ),
        (
            Generation([Token(1, TIED)], length=1, was_cut=True),
            Generation([Token(2, TIED_OTHERWISE)], length=9),
            "found 9",
        ),
        (Generation(), Generation(), "found 9"),
    ],
)
def test_only_the_probabilities_make_a_parting_rounding(old, new, status):
    rng = random.Random(0)

    def run(at):
        return json.dumps(chat(rng, "Yes" if at < 9 else "No"))

    assert told(search(run, generates=lambda at: old if at < 9 else new)) == status


@pytest.mark.parametrize(("is_lost", "status"), [(True, "found 12"), (False, "rounding")])
def test_beside_rounding_a_lost_field_is_a_culprit_and_a_new_one_is_not(is_lost, status):
    rng, tokens = random.Random(0), [Token(1, TIED), Token(2, TIED_OTHERWISE)]

    def run(at):
        more = {"extra": 1} if (at < 12) == is_lost else {}
        return json.dumps(chat(rng, "Yes" if at < 9 else "No", **more))

    assert told(search(run, generates=lambda at: Generation([tokens[at >= 9]]))) == status


def test_a_fault_late_in_a_text_is_found_behind_a_tie_and_a_reworded_prompt():
    rng, request = random.Random(0), {"messages": [{"role": "user", "content": "Hi"}]}

    def generates(at):
        tokens = [Token(1, TIED) if at < 4 else Token(2, TIED_OTHERWISE)]
        tokens.append(Token(2, SURE) if at < 15 else Token(1, {1: 1}))
        prompt = "Be kind. " * (at >= 10) + "User: Hi"
        return Generation(tokens, True, len(prompt), prompt=prompt_aspects(prompt, request))

    def run(at):
        return json.dumps(chat(rng, f"{at < 4} {at < 10} {at < 15}"))

    result = search(run, generates=generates)
    assert told(result) == "found 15" and "at 4, the text parts at a near tie" in str(result.notes)
    assert [change.weight for change in result.changes] == [3, 2]


@pytest.mark.parametrize(
    "printed",
    [
        '{"choices": [{"message": {"content": "ab", "reasoning_content": "hm"}}]}',
        '{"content": [{"type": "thinking", "thinking": "hm"}, {"type": "text", "text": "ab"}]}',
        '{"output": [{"type": "reasoning", "content": [{"type": "reasoning_text", "text": "hm"}]},'
        ' {"type": "message", "content": [{"type": "output_text", "text": "ab"}]}]}',
        'event: x\ndata: {"type": "content_block_delta", "delta": {"thinking": "hm"}}\n\n'
        'event: x\ndata: {"type": "content_block_delta", "delta": {"text": "ab"}}\n\n',
        'data: {"type": "response.reasoning_text.delta", "delta": "hm"}\n\n'
        'data: {"type": "response.output_text.delta", "delta": "ab"}\n\n'
        'data: {"type": "response.output_text.done", "text": "ab"}\n\n',
    ],
)
def test_each_dialect_gives_its_text_and_reasoning(printed):
    [reply], rest = split_replies(printed)
    assert (answer_in(reply)[:2], rest) == (("ab", "hm"), "")


@pytest.mark.parametrize(
    ("old", "new", "weight"),
    [
        ("Rain, 9 °C", "", 2),
        ("Tromsø", "Troms\\u00f8", 2),
        ('"days"', '\\"days\\"', 2),
        ("<call>", "<tool>", 3),
        ("\n", "\n\n", 4),
    ],
)
def test_lost_or_garbled_content_outweighs_wording_and_spacing(old, new, weight):
    request = CONVERSATIONS["a tool call and its result"]
    prompt = 'Will it rain in Tromsø?\n<call>forecast {"town": "Tromsø", "days": 2}\nRain, 9 °C'
    before, after = (prompt_aspects(it, request) for it in (prompt, prompt.replace(old, new)))
    assert min(key.weight for key in before if before[key] != after[key]) == weight
