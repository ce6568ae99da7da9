"""Run a line in the user's shell, and write commands for it."""

import base64
import contextlib
import os
import re
import shlex
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache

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
_PLAIN = re.compile(r"[\w/:\\.-]+", re.ASCII)
_DEFINE_NEWLINE = "nl=$(printf '\\n.'); nl=${nl%.};"


def _for_printf(character: str) -> str:
    if character in _FOR_PRINTF:
        return _FOR_PRINTF[character]
    if character.isprintable():
        return character
    return "".join(f"\\{byte:03o}" for byte in os.fsencode(character))


def sh_word(word: str) -> str:
    """Quote an argument so that sh, bash and zsh all read the same bytes.

    It is one printable line, but for newlines at its end: `$(…)` drops those, so they stand as
    they are. `sh_command` keeps them on the line too.
    """
    text = word.rstrip("\n")
    if text != word:
        return f"{sh_word(text)}'{word[len(text) :]}'"
    if word.isprintable():
        if word.startswith("=") and shlex.quote(word) == word:  # zsh would look for a program
            return f"'{word}'"
        return shlex.quote(word)
    template = "".join(map(_for_printf, word))
    if template.startswith("-"):  # printf would take it for an option
        template = "\\055" + template[1:]
    return f"\"$(printf '{template}')\""


def sh_command(words: Iterable[str]) -> str:
    """A command for sh, bash and zsh, always on one printable line."""
    parts = []
    needs_newline = False
    for word in words:
        text = word.rstrip("\n")
        part = sh_word(text)
        if newlines := len(word) - len(text):
            part += '"' + "$nl" * newlines + '"'
            needs_newline = True
        parts.append(part)
    if needs_newline:
        parts.insert(0, _DEFINE_NEWLINE)
    return " ".join(parts)


def _for_windows_program(word: str) -> str:
    """In quotes, as a program's runtime splits its command line. Doubling keeps cmd in step."""
    doubled = re.sub(r'(\\+)(?="|\Z)', r"\1\1", word)
    return '"' + doubled.replace('"', '""') + '"'


def cmd_command(words: Iterable[str]) -> str:
    def quote(word: str) -> str:
        if _PLAIN.fullmatch(word):
            return word
        # Variables are expanded within quotes too, so a percent sign steps out of them.
        return "^%".join(map(_for_windows_program, word.split("%")))

    return " ".join(map(quote, words))


def on_one_line_for_cmd(lines: str) -> str:
    """`cmd /c` drops all that follows a line break, even within quotes."""

    def without_a_break(found: re.Match[str]) -> str:
        return "& " if found["between"] else found[0].replace("\n", " ")

    lines = re.sub(r"(?im)^[ \t]*(rem\b|::|#).*\n", "", lines).strip()
    return re.sub(r'"[^"]*"|[&|(]\s*\n|(?P<between>[ \t]*\n\s*)', without_a_break, lines)


def powershell_command(words: Iterable[str]) -> str:
    def quote(word: str) -> str:
        if _PLAIN.fullmatch(word):
            return word
        return "'" + re.sub("['\u2018-\u201b]", r"\g<0>\g<0>", word) + "'"

    return " ".join(map(quote, words))


@dataclass(frozen=True)
class Shell:
    language: str
    """The shell's name for a Markdown code block."""
    running: Callable[[str], Sequence[str] | str]
    """The command that runs a line."""
    command: Callable[[Iterable[str]], str]
    can_pass: Callable[[str], bool]
    """Whether `command` gets a word to a program unchanged."""
    not_found: Sequence[int]
    """The statuses that say that a program could not be started."""
    variable: str
    """The format that makes a variable's value of its name."""
    setting: Callable[[str, str], str] | None = None
    """What sets a variable in front of a command, where `NAME=VALUE` does not."""


def _sh(program: str) -> Shell:
    def running(line: str) -> list[str]:
        return [program, "-c", line]

    return Shell("sh", running, sh_command, lambda word: "\0" not in word, (126, 127), "${{{}}}")


def _cmd(program: str) -> Shell:
    def running(line: str) -> str:  # no list of arguments can express how it reads this
        return f'"{program}" /d /s /c "{on_one_line_for_cmd(line)}"'

    def can_pass(word: str) -> bool:  # a percent sign is read otherwise in a batch file
        return word.isprintable() and "%" not in word

    def setting(name: str, value: str) -> str:
        return f'set "{name}={value}" &&'

    return Shell("bat", running, cmd_command, can_pass, (9009,), "%{}%", setting)


def _powershell(program: str) -> Shell:
    def running(line: str) -> list[str]:
        script = f"{line}\nif (-not $?) {{ if ($LASTEXITCODE) {{ exit $LASTEXITCODE }}; exit 1 }}"
        encoded = base64.b64encode(script.encode("utf-16-le")).decode()
        return [program, "-NoProfile", "-NonInteractive", "-EncodedCommand", encoded]

    def can_pass(word: str) -> bool:  # before 7.3 it mangles these on their way to a program
        return word.isprintable() and not re.search(r'"|\\\Z|\A\Z', word)

    def setting(name: str, value: str) -> str:
        quoted = value.replace("'", "''")
        return f"$env:{name} = '{quoted}';"

    return Shell("powershell", running, powershell_command, can_pass, (), "${{env:{}}}", setting)


@cache
def users_shell() -> Shell:
    """`sh`, or on Windows the shell that we were started from."""
    if sys.platform != "win32":
        return _sh("/bin/sh")
    import shellingham

    with contextlib.suppress(OSError):  # no shell is among our ancestors
        name, program = shellingham.detect_shell()
        if name in ("powershell", "pwsh"):
            return _powershell(program)
        if name in ("sh", "bash", "zsh"):
            return _sh(program)
    return _cmd(os.environ.get("COMSPEC", "cmd.exe"))
