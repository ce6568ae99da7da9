"""Turn parsed options into a lab and its cases, and write and print what comes back."""

import contextlib
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import click

from llama_bisect.cli import streams
from llama_bisect.cli.progress import Terminal, ask, showing_progress
from llama_bisect.commands.subjects import split_subject
from llama_bisect.inputs.cases import Case, is_pair, process_escapes, read_cases, read_prompt
from llama_bisect.inputs.chat import read_request
from llama_bisect.inputs.command import Command
from llama_bisect.inputs.flags import parse_params
from llama_bisect.inputs.ids import read_ids
from llama_bisect.inputs.settings import parse_pairs, parse_value
from llama_bisect.lab import Lab
from llama_bisect.reports.data import to_json
from llama_bisect.reports.pages import page, render
from llama_bisect.reports.terminal import show
from llama_bisect.results import Interrupted, Result
from llama_build import Build, InputError

R = TypeVar("R", bound=Result | Build)

_FILES = (
    "file",
    "chat",
    "patches",
    "expect",
    "model",
    "chat_template",
    "reference",
    "request",
    "subject",
)


def _values(options: Mapping[str, Any], names: Sequence[str]) -> Iterator[str]:
    for name in names:
        given = options.get(name) or ()
        yield from [given] if isinstance(given, str) else given


def _case_files(path: Path) -> list[Path]:
    if not is_pair(path):
        return [path]
    return [path.with_suffix(suffix) for suffix in (".inp", ".out", ".INP", ".OUT")]


def _inputs(options: Mapping[str, Any]) -> Iterator[str | Path]:
    yield from _values(options, _FILES)
    for path in _values(options, ["cases"]):
        yield from _case_files(Path(path))
    for name in _values(options, ["revision", "revisions", "against"]):
        if patch := split_subject(name)[1]:
            yield patch
    for folder in _values(options, ["convert", "reference"]):
        yield Path(folder, "README.md")  # the model card
    for line in _values(options, ["line", "serve", "subject", "own_line"]):
        for words in re.findall(r"""'([^']*)'|"([^"]*)"|([^\s'"<>|;&()=@]+)""", line):
            yield os.path.expanduser("".join(words))


def _refuse_overwriting(options: Mapping[str, Any]) -> None:
    """Raise `InputError` if a file that a command is to write is also one that it reads."""
    outputs = [("--report", path) for path in options.get("report", ())]
    if recording := options.get("record"):
        outputs.append(("--record", recording))
    if save := options.get("save"):
        outputs += [("--save", path) for path in _case_files(save)]
    for option, output in outputs:
        for path in _inputs(options):
            with contextlib.suppress(OSError, ValueError):  # one of them is no file
                if output.samefile(path):
                    raise InputError(f"{option} would overwrite {path}, which is an input")


def _deliver(result: Result | Build, as_json: bool, reports: Sequence[Path]) -> None:
    """Neither the reports nor the printed result is lost when the other cannot be written."""
    try:
        for path in reports:
            assert isinstance(result, Result)
            path.write_text(render(result, path.suffix.lower()[1:]), encoding="utf-8")
    finally:
        with streams.printing():
            if as_json:
                print(json.dumps(to_json(result)))
            elif isinstance(result, Build):
                print(result.library)
            else:
                show(page(result, whole=False), Terminal())


def _read_cases(options: dict[str, Any]) -> list[Case]:
    cases = [Case(os.fsencode(text)) for text in options.pop("text", ())]
    files = options.pop("file", ())
    if files.count("-") > 1:
        raise InputError("standard input can be read only once")
    cases += map(read_prompt, files)
    if options.pop("escape", False):
        cases = list(map(process_escapes, cases))
    for path in options.pop("cases", ()):
        cases += read_cases(path)
    return cases


def _read_command(options: dict[str, Any]) -> None:
    """Replace the options that make up a command by that command."""
    names = ("match", "exit_code", "crashes", "as_written", "targets", "request", "record")
    line, details = (
        options.pop("line"),
        {it: given for it in names if (given := options.pop(it, None))},
    )
    details |= {"ask": ask} if options.pop("ask", False) else {}
    if line or (options["serve"] and "template" not in options["watch"]):
        options["command"] = Command(line or "", serve=options.pop("serve"), **details)
    elif details.keys() & {"request", "ask", "record"}:
        raise click.UsageError("--request, --ask and --record go with --serve, and no --watch")
    elif details:
        raise click.UsageError(
            "--match, --exit-code, --crashes, --as-written and --target go with --exec"
        )


def invoke(options: dict[str, Any], work: Callable[[Lab, list[Case]], R]) -> R:
    """Do the work and print its result. Options that are neither input nor output go to `Lab`."""
    _refuse_overwriting(click.get_current_context().params)
    as_json, quiet = options.pop("as_json"), options.pop("quiet")
    reports = options.pop("report", ())
    if "line" in options:
        _read_command(options)
    cases = _read_cases(options)
    chats = [(path, read_request(path)) for path in options.pop("chat", ())]
    expected = list(map(read_ids, options.pop("expect", ())))
    count, given = len(cases) + len(chats), len(expected)
    if given and given != count:
        raise InputError(f"there are {count} inputs but {given} --expect: give one for each")
    options["defines"] = parse_pairs(options["defines"])
    overrides = parse_pairs(options.get("overrides", ()))
    options["overrides"] = {key: parse_value(text) for key, text in overrides.items()}
    options["params"] = parse_params(options.get("params", ()))
    with showing_progress(quiet), Lab(**options) as lab:
        cases += [replace(lab.chat(messages), origin=("--chat", path)) for path, messages in chats]
        if expected:
            cases = [replace(case, ids=ids) for case, ids in zip(cases, expected, strict=True)]
        try:
            result = work(lab, cases)
        except Interrupted as stop:
            if stop.likely:
                _deliver(stop.likely, as_json, ())
            raise
    _deliver(result, as_json, reports)
    return result
