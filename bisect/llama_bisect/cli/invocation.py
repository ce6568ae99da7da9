"""Turn parsed options into a lab and its cases, and print what comes back."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import click

from llama_bisect.cli.outputs import deliver, refuse_overwriting
from llama_bisect.cli.progress import showing_progress
from llama_bisect.inputs.cases import Case, process_escapes, read_cases, read_prompt
from llama_bisect.inputs.chat import read_request
from llama_bisect.inputs.ids import read_ids
from llama_bisect.inputs.settings import parse_pairs, parse_value
from llama_bisect.lab import Lab
from llama_bisect.results import Interrupted, Result
from llama_build import Build, InputError


@dataclass
class Invocation:
    lab: Lab
    cases: list[Case]
    result: Result | Build | None = None
    """Set this, and it is printed when the `with` block ends."""


def _read_cases(options: dict[str, Any]) -> list[Case]:
    cases = [Case(os.fsencode(text)) for text in options.pop("texts", ())]
    files = options.pop("files", ())
    if files.count("-") > 1:
        raise InputError("standard input can be read only once")
    cases += map(read_prompt, files)
    if options.pop("escape", False):
        cases = list(map(process_escapes, cases))
    for path in options.pop("case_files", ()):
        cases += read_cases(path)
    return cases


@contextlib.contextmanager
def invoke(options: dict[str, Any]) -> Iterator[Invocation]:
    """What is left in `options` once inputs and outputs are taken out goes to `Lab`."""
    refuse_overwriting(click.get_current_context().params)
    as_json, quiet = options.pop("as_json"), options.pop("quiet")
    reports = options.pop("reports", ())
    cases = _read_cases(options)
    chats = [(path, read_request(path)) for path in options.pop("chats", ())]
    expected = list(map(read_ids, options.pop("expectations", ())))
    if expected and len(expected) != len(cases) + len(chats):
        raise InputError(
            f"there are {len(cases) + len(chats)} inputs but {len(expected)} --expect: give one"
            " for each"
        )
    options["defines"] = parse_pairs(options["defines"])
    for name in ("overrides", "params"):
        pairs = parse_pairs(options.get(name, ()))
        options[name] = {key: parse_value(text) for key, text in pairs.items()}
    with showing_progress(quiet), Lab(**options) as lab:
        cases += [replace(lab.chat(messages), origin=("--chat", path)) for path, messages in chats]
        if expected:
            cases = [replace(case, ids=ids) for case, ids in zip(cases, expected, strict=True)]
        invocation = Invocation(lab, cases)
        try:
            yield invocation
        except Interrupted as stop:
            if stop.likely:
                deliver(stop.likely, as_json, ())
            raise
    assert invocation.result
    deliver(invocation.result, as_json, reports)
