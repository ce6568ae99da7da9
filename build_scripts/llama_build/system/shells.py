"""Write commands for a shell."""

import os
import shlex
from collections.abc import Iterable

# `!` would start a history expansion in an interactive shell.
_FOR_PRINTF = {
    "\n": "\\n",
    "\r": "\\r",
    "\t": "\\t",
    "\\": "\\\\",
    "%": "%%",
    "'": "\\047",
    "!": "\\041",
}
_DEFINE_NEWLINE = "nl=$(printf '\\n.'); nl=${nl%.};"


def _for_printf(character: str) -> str:
    if character in _FOR_PRINTF:
        return _FOR_PRINTF[character]
    if character.isprintable():
        return character
    return "".join(f"\\{byte:03o}" for byte in os.fsencode(character))


def shell_word(word: str) -> str:
    """Quote an argument so that sh, bash and zsh all read the same bytes.

    It is one printable line, but for newlines at its end: `$(…)` drops those, so they stand as
    they are. `shell_command` keeps them on the line too.
    """
    text = word.rstrip("\n")
    if text != word:
        return f"{shell_word(text)}'{word[len(text) :]}'"
    if word.isprintable():
        if word.startswith("=") and shlex.quote(word) == word:  # zsh would look for a program
            return f"'{word}'"
        return shlex.quote(word)
    template = "".join(map(_for_printf, word))
    if template.startswith("-"):  # printf would take it for an option
        template = "\\055" + template[1:]
    return f"\"$(printf '{template}')\""


def shell_command(words: Iterable[str]) -> str:
    """A command for sh, bash and zsh, always on one printable line."""
    parts = []
    needs_newline = False
    for word in words:
        text = word.rstrip("\n")
        part = shell_word(text)
        if newlines := len(word) - len(text):
            part += '"' + "$nl" * newlines + '"'
            needs_newline = True
        parts.append(part)
    if needs_newline:
        parts.insert(0, _DEFINE_NEWLINE)
    return " ".join(parts)
