"""Turn what a run printed into aspects."""

import contextlib
import json
import os
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from llama_bisect.aspects import BLIND, EXIT_STATUS, OUTPUT, Key, Weight
from llama_bisect.inputs.chat import without_dates
from llama_bisect.inputs.command import Command
from llama_bisect.inputs.metric import read_bench
from llama_bisect.inputs.pasted_line import with_own_programs
from llama_bisect.inputs.shell_line import call_of, calls_in, steps_of
from llama_bisect.observations import Observation, Outcome
from llama_bisect.oracles.command import replies, text
from llama_bisect.oracles.command.parts import LINES, Matches, Part, Rewording, Said
from llama_bisect.oracles.command.ties import Generations
from llama_bisect.oracles.command.trial import Ran
from llama_bisect.oracles.prompts import prompt_aspects
from llama_build import upstream

Values = dict[Key[Any], Any]

_MOST_REPLIES = 20  # the rest are read as one stream
_REWORDING = Rewording(
    "prompt's wording, and so the reply",
    Weight.VALUE,
    may_vary=True,
    each_step_counts=True,
    is_verbatim=True,
)
_TEXT = Part("generated text", each_step_counts=True, is_verbatim=True)
_OWN_LINES: Key[list[str]] = Key("lines that no model generated")
_SPEEDS = "the command prints speeds, which --metric bench compares"
_SILENT = (
    "the command prints nothing but llama.cpp's log: name the lines that matter with --match, or"
    " for its status add --exit-code"
)
_NO_MATCH = "--match finds nothing in the output, in standard error or in a server's log"


def _matches(pattern: str, *printed: bytes) -> bytes:
    """Those in the first text that has any."""
    for each in printed:
        if found := list(re.finditer(os.fsencode(pattern), each, re.MULTILINE)):
            return b"".join(b" ".join(it.groups(b"") or [it[0]]) + b"\n" for it in found)
    return b""


def _prompt_values(ran: Ran, found: list[replies.Reply]) -> Values:
    """The first rendered prompt is weighed against its request, and taken out of its reply."""
    bodies = [it.body for it in ran.exchanges if it.page.endswith("/apply-template")]
    rendered = [event for event, *_ in found if event.keys() == {"prompt"}]
    with contextlib.suppress(IndexError, ValueError, TypeError, AttributeError):
        prompt = without_dates(rendered[0]["prompt"], bodies[0].decode())
        values = prompt_aspects(prompt, json.loads(bodies[0]))
        del rendered[0]["prompt"]
        return values
    return {}


def _reply_values(
    found: list[replies.Reply], generations: Generations | None
) -> Iterator[tuple[Part, Said]]:
    rest = [event for reply in found[_MOST_REPLIES:] for event in reply]
    for number, reply in enumerate([*found[:_MOST_REPLIES], *filter(None, [rest])], 1):
        for part, said in replies.reply_parts(reply, generations).items():
            yield replace(part, name=part.name + f" of reply {number}" * (number > 1)), said


def _model_values(ran: Ran) -> Values:
    """A size also follows the metadata, to which revisions add keys."""
    types = {name: model.types for name, model in ran.models.items()}
    sizes = {name: model.size for name, model in ran.models.items()}
    return {
        Part("tensor types of the models written", Weight.VALUE): Said(types),
        Part("sizes of the models written", Weight.FORM): Said(sizes),
    }


def _output_values(
    command: Command, ran: Ran, output: bytes, baseline: Observation | None, its: Generations | None
) -> Values:
    printed = text.as_on_a_screen(output.decode(errors="surrogateescape"))
    calls = calls_in(with_own_programs(command.line))
    generating = [call for call in calls if call.name in upstream.GENERATING]
    values: Values = {OUTPUT: replies.without_passing_fields(output) if command.serve else output}
    found: list[replies.Reply] = []
    generated = ""
    if generating:
        prompt = generating[0].value("-p", "--prompt")
        printed, generated = text.split_at_the_prompt(printed, prompt)
        values[_TEXT] = Said(generated, (), its)
    elif speeds := read_bench(printed):
        values |= {BLIND: _SPEEDS, Part("tests"): Said([number.name for number in speeds])}
        printed = ""
    else:
        found, printed = replies.split_replies(printed)
    values |= _prompt_values(ran, found) | dict(_reply_values(found, its))
    values[Part("number of replies")] = Said(len(found))
    lines = values[_OWN_LINES] = text.lines_of(printed)
    values[LINES] = lines + generated.splitlines()
    before = baseline.values.get(_OWN_LINES, lines) if baseline else lines
    has_rounding = bool(command.serve) or any(it.name in upstream.PRINTING_NUMBERS for it in calls)
    values.update(text.line_parts(lines, before, has_rounding, None if found else its).items())
    if not (found or any(values[LINES]) or ran.models):
        values.setdefault(BLIND, _SILENT)
    return values


def _only_says_that_it_failed(command: Command, ran: Ran) -> bool:
    """Then two equal failures differ only in their wording, which is nobody's symptom."""
    if not ran.ending.get(EXIT_STATUS):
        return bool(ran.ending.get(BLIND))
    return any(map(call_of, steps_of(with_own_programs(command.line))[-1:]))


def with_its_output(
    command: Command, ran: Ran, baseline: Observation | None, generations: Generations | None
) -> Observation:
    """`baseline` is the run against whose lines all others' are aligned."""
    done, seen = ran.done, ran.ending
    assert done
    if done.flooded:
        return Observation(Outcome.ERROR, detail="more than 16 MiB of output")
    output = done.output if done.output.strip() else b"".join(it.reply for it in ran.exchanges)
    values: Values
    if command.match:
        found = _matches(command.match, done.output, done.errors, ran.server_log)
        values = {OUTPUT: found, Matches("matches", is_verbatim=True): Said(found, (), generations)}
        values |= {} if found else {BLIND: _NO_MATCH}
    elif _only_says_that_it_failed(command, ran):
        shown = replies.without_passing_fields(output) if command.serve else output
        values = {OUTPUT: shown, Part(EXIT_STATUS.name + " alone"): Said(None)}
    else:
        values = _output_values(command, ran, output, baseline, generations)
        values |= _model_values(ran)
    generated = [it.value for it in values.values() if isinstance(it, Said) and it.generations]
    if generations and any(b'"messages"' in exchange.body for exchange in ran.exchanges):
        values[_REWORDING] = Said(generated, (), generations)
    return replace(seen, values={**values, **seen.values})
