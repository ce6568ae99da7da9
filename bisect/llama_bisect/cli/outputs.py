"""Write and print a result, and keep output files off the user's inputs."""

import contextlib
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from rich.console import Console

from llama_bisect.cli import streams
from llama_bisect.commands.subjects import split_subject
from llama_bisect.inputs.cases import is_pair
from llama_bisect.reports.data import to_json
from llama_bisect.reports.formats import render
from llama_bisect.reports.pages import page
from llama_bisect.reports.terminal import show
from llama_bisect.results import Result
from llama_build import Build, InputError

_FILES = ("files", "chats", "patches", "expectations", "model", "chat_template", "reference")
_REVISIONS = ("revision", "revisions", "against")
_MODEL_FOLDERS = ("convert", "reference")


class Terminal(Console):
    def on_broken_pipe(self) -> None:
        streams.discard(self.file.fileno())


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
    for path in _values(options, ["case_files"]):
        yield from _case_files(Path(path))
    for name in _values(options, _REVISIONS):
        if patch := split_subject(name)[1]:
            yield patch
    for folder in _values(options, _MODEL_FOLDERS):
        yield Path(folder, "README.md")  # the model card
    for line in _values(options, ["line", "serve"]):
        for words in re.findall(r"""'([^']*)'|"([^"]*)"|([^\s'"<>|;&()=@]+)""", line):
            yield os.path.expanduser("".join(words))


def refuse_overwriting(options: Mapping[str, Any]) -> None:
    """Raise `InputError` if a file that a command is to write is also one that it reads."""
    outputs = [("--report", path) for path in options.get("reports", ())]
    if save := options.get("save"):
        outputs += [("--save", path) for path in _case_files(save)]
    for option, output in outputs:
        for path in _inputs(options):
            with contextlib.suppress(OSError, ValueError):  # one of them is no file
                if output.samefile(path):
                    raise InputError(f"{option} would overwrite {path}, which is an input")


def deliver(result: Result | Build, as_json: bool, reports: Sequence[Path]) -> None:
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
