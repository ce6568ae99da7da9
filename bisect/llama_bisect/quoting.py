"""Show any bytes as one line of readable text, for people and for shells."""

import os
import shlex
from collections.abc import Iterable

_SHORT = {"\n": "\\n", "\r": "\\r", "\t": "\\t"}
# `!` would start a history expansion in an interactive shell.
_FOR_PRINTF = {**_SHORT, "\\": "\\\\", "%": "%%", "'": "\\047", "!": "\\041"}
_DEFINE_NEWLINE = "nl=$(printf '\\n.'); nl=${nl%.};"


def _escape(character: str) -> str:
    code = ord(character)
    if 0xDC80 <= code <= 0xDCFF or code < 0x80:  # a byte that is not UTF-8, or ASCII
        return _SHORT.get(character) or f"\\x{code & 0xFF:02x}"
    return f"\\u{code:04x}" if code < 0x10000 else f"\\U{code:08x}"


def printable(text: str) -> str:
    """Escape all that a terminal or a page could act on, or would not show."""
    return (
        text if text.isprintable() else "".join(c if c.isprintable() else _escape(c) for c in text)
    )


def visible(data: bytes) -> str:
    """Like `printable`, and without ambiguity: a real backslash is doubled."""
    return printable(data.decode(errors="surrogateescape").replace("\\", "\\\\"))


def quoted(data: bytes, limit: int = 120) -> str:
    if len(data) <= limit:
        return f'"{visible(data)}"'
    start = data[: limit + 4].decode(errors="surrogateescape")[: limit // 2]
    return f'"{visible(start.encode(errors="surrogateescape"))}…" ({len(data)} bytes)'


def counted(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number} {noun}s"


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
