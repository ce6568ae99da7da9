"""A case as the arguments of a command line."""

import sys

from llama_bisect.inputs.cases import Case
from llama_build.system.shells import users_shell

INLINE = 2000  # bytes of text, or ids, that still make a readable argument


def as_argument(text: bytes) -> str | None:
    """None if it is too long, or the user's shell would not pass it on unchanged."""
    word = text.decode(sys.getfilesystemencoding(), "surrogateescape")
    return word if len(text) <= INLINE and users_shell().can_pass(word) else None


def case_options(case: Case) -> list[str]:
    """The words that give a case on the command line."""
    words = []
    if not case.add_special:
        words.append("--no-add-special")
    if not case.parse_special:
        words.append("--no-parse-special")
    if (text := as_argument(case.text)) is not None:
        given = ["--text", text]
    else:
        given = list(case.origin or ["--file", "PROMPT_FILE"])
    words += given
    if case.ids is not None and given[0] != "--cases" and len(case.ids) <= INLINE:
        words += ["--expect", str(list(case.ids)).replace(" ", "")]
    return words
