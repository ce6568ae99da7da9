"""How to get a result again on another machine: its small files, and then its command."""

import os
import shlex
from collections.abc import Iterator
from pathlib import PurePath

from llama_bisect.reports.document import Block, Code, Facts, Paragraph
from llama_bisect.results import Bisection
from llama_build.system.shells import sh_word, users_shell


def _public_name(name: str) -> PurePath:
    """As `privacy` leaves it in the command."""
    path = PurePath(os.path.expanduser(name))
    return PurePath(path.name) if path.is_absolute() else path


def _writing(path: PurePath, data: bytes) -> str:
    """Markdown would not keep a tab or a carriage return, so a text with one is escaped."""
    text = os.fsdecode(data)
    word = shlex.quote(text) if text.replace("\n", "").isprintable() else sh_word(text)
    folder = f"mkdir -p {sh_word(f'./{path.parent}')}\n" if path.parent.name else ""
    return f"{folder}printf %s {word} > {sh_word(f'./{path}')}\n"


def reproduction(result: Bisection) -> Iterator[Block]:
    language, files = users_shell().language, {_public_name(k): v for k, v in result.files.items()}
    inline = {
        path: data for path, data in files.items() if data is not None and ".." not in path.parts
    }
    if others := [str(path) for path in files if path not in inline]:
        yield Facts([("it needs, in the same folder", ", ".join(others))])
    preamble = ""
    if language == "sh":
        preamble = "".join(_writing(*file) for file in inline.items())
    for path, data in () if language == "sh" else inline.items():
        yield from (Paragraph(f"Save as {path}:"), Code(os.fsdecode(data), exact=True))
    yield Code(result.public_command, language, preamble=preamble)
    if result.upstream_command:
        yield Paragraph("To see it with llama.cpp alone, run this before and after:")
        yield Code(result.upstream_command, language)
