"""Find the words and commands in a line for sh, cmd or PowerShell, so that single words can change.

This is no parser of any shell. What it does not understand stays as it was written.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from llama_build import upstream

_HERE_DOCUMENT = r"""<<-?\ *(?P<quote>["']?)(?P<mark>\w+)(?P=quote).*?\n\t*(?P=mark)\r?$"""
_QUOTED = r"""'[^']*'|"(?:\\.|[^"\\])*\""""
_ENDS_A_FOLDER = r"\\(?=\ +(?:--?[A-Za-z]|[&|>]))"  # Windows completes a folder's name with one
_FLAGS = re.DOTALL | re.MULTILINE | re.VERBOSE
_CONTINUATION = re.compile(
    rf"""(?P<kept>{_HERE_DOCUMENT}|(?<!\S)\#[^\n]*|{_QUOTED}|\\[\\"'])
    |(?<!\S)(?:[\\^`][\ \t]*(?:\r?\n|\Z)[\ \t]*|\\\ +(?=-))|\\[\ \t]*\r?\n|\r(?=\n|\Z)""",
    _FLAGS,
)
_TOKEN = re.compile(
    rf"""(?P<ignored>\\\n|{_HERE_DOCUMENT}|\#[^\n]*)
    |(?P<redirection>\d?>&[\d-]|[\d&]?>>?|<)
    |(?P<operator>&&|\|\||[;|&()\n])
    |(?:{_QUOTED}|{_ENDS_A_FOLDER}|\\(?!\n).|\$\([^()]*\)|\$\{{[^}}]*\}}|`[^`\n]*`|(?!\\\n)[^\s;|&()<>])+""",
    _FLAGS,
)
_VALUE_OF_SET = re.compile(r"\w+=[^&|<>\n]*[^&|<>\s]")  # cmd's has spaces, `;` and brackets
_NETWORK_PATH = re.compile(r'"\\\\[\w.-]+\\[^\\"][^"]*"')
_FLAG = re.compile(r"--?[A-Za-z][\w-]*(=.*)?", re.DOTALL)
ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
VARIABLE = re.compile(
    r"(?P<bat>%\w+%)|(?P<powershell>(?i:\$env:\w+|\$\{env:\w+\}))|(?P<sh>\$\w+|\$\{\w+\})"
)
"""The group that matches is named after the language of the shell that writes it so."""
_KEYWORDS = ("do", "then", "else", "if", "while", "until", "!", "{", "time", "exec", "env", "nohup")
_LAUNCHERS = (
    *("timeout", "taskset", "numactl", "nice", "stdbuf", "setsid", "time", "xargs", "call"),
    *("gdb", "lldb", "valgrind", "strace", "perf", "nsys", "compute-sanitizer"),
)


@dataclass(frozen=True)
class Word:
    raw: str
    start: int

    @property
    def end(self) -> int:
        return self.start + len(self.raw)

    @property
    def text(self) -> str:
        """Without its quotes. A backslash stays where it may belong to a Windows path."""

        def unquote(found: re.Match[str]) -> str:
            if _NETWORK_PATH.fullmatch(found[0]):
                return found[0][1:-1]
            if found[0].startswith('"'):
                return re.sub(r'\\(["$`\\])', r"\1", found[0][1:-1])
            return found[0][1:-1] if found[0].startswith("'") else found[0][1:]

        return re.sub(rf"""{_QUOTED}|\\[ '"]""", unquote, self.raw, flags=re.DOTALL)


Edit = tuple[int, int, str]
"""The start and end of a part of a line, and what is to stand there."""


@dataclass(frozen=True)
class Option:
    flag: Word
    value: Word | None

    @property
    def span(self) -> tuple[int, int]:
        return self.flag.start, (self.value or self.flag).end

    @property
    def raw(self) -> str:
        return f"{self.flag.raw} {self.value.raw}" if self.value else self.flag.raw


@dataclass
class Step:
    """One simple command of a line."""

    words: list[Word] = field(default_factory=list)
    redirections: list[tuple[Word, Word | None]] = field(default_factory=list)
    """Each operator, with its file unless it joins two streams."""
    is_piped: bool = False
    is_called: bool = False
    """Whether `&` stands before it, which in PowerShell runs what a string names."""

    @property
    def from_the_program(self) -> list[Word]:
        """Its words, but for the variables and keywords in front."""
        for at, word in enumerate(self.words):
            if not ASSIGNMENT.match(word.raw) and word.raw not in _KEYWORDS:
                return self.words[at:]
        return []

    @property
    def name(self) -> str:
        return upstream.file_stem(self.from_the_program[0].text) if self.from_the_program else ""


@dataclass(frozen=True)
class Call:
    """A step that runs one of llama.cpp's programs, perhaps under `taskset`, `gdb` or the like."""

    step: Step
    program: tuple[Word, ...]
    """Its name or path, and after `llama` the subcommand."""
    name: str
    """Today's name of the program that does this, such as `llama-server` for `llama serve`."""

    @property
    def arguments(self) -> list[Word]:
        return [word for word in self.step.words if word.start >= self.program[-1].end]

    @property
    def options(self) -> list[Option]:
        """Any word after a flag is taken for its value, unless it is a flag too."""
        words = self.arguments
        return [
            Option(word, None if not following or _FLAG.fullmatch(following.raw) else following)
            for word, following in zip(words, [*words[1:], None], strict=False)
            if _FLAG.fullmatch(word.raw)
        ]

    def find(self, *flags: str) -> Option | None:
        """The last of these flags, which is the one that holds."""
        return next((it for it in reversed(self.options) if it.flag.raw in flags), None)

    def value(self, *flags: str) -> str:
        option = self.find(*flags)
        return option.value.text if option and option.value else ""

    def removing(self, option: Option) -> Edit:
        """The space in front of it goes too."""
        before = max(word.end for word in self.step.words if word.end <= option.flag.start)
        return before, option.span[1], ""

    def adding(self, words: str) -> Edit:
        return self.program[-1].end, self.program[-1].end, f" {words}"


def name_of(variable: str) -> str:
    """`X` for `$X`, `%X%`, `${env:X}` and the like."""
    return variable.rpartition(":")[2].strip("${}%")


def joined(line: str) -> str:
    """Undo the continuations of any of the shells, and what pasting does to them."""
    return _CONTINUATION.sub(lambda found: found["kept"] or "", line).removeprefix("$ ")


def steps_of(line: str) -> list[Step]:
    steps, pending, at = [Step()], None, 0
    while token := _TOKEN.search(line, at):
        word, step, at = Word(token[0], token.start()), steps[-1], token.end()
        follows_set = len(step.words) == 1 and step.words[0].raw.lower() == "set"
        if follows_set and (value := _VALUE_OF_SET.match(line, word.start)):
            step.words.append(Word(value[0], word.start))
            at = value.end()
        elif token["operator"]:
            step.is_piped = token[0] == "|"
            steps.append(Step(is_called=token[0] == "&"))
        elif token["redirection"] and ">&" in token[0]:
            step.redirections.append((word, None))
        elif token["redirection"]:
            pending = word
        elif pending:
            step.redirections.append((pending, word))
            pending = None
        elif not token["ignored"]:
            step.words.append(word)
    return [step for step in steps if step.words or step.redirections]


def call_of(step: Step) -> Call | None:
    words = step.from_the_program
    for at, word in enumerate(words):
        stem, rest = upstream.file_stem(word.text), words[at + 1 :]
        if stem == "llama" and rest and (name := upstream.SUBCOMMANDS.get(rest[0].raw)):
            return Call(step, (word, rest[0]), name)
        is_run = at == 0 or (rest and _FLAG.fullmatch(rest[0].raw) and step.name in _LAUNCHERS)
        if stem in upstream.PROGRAMS and is_run:
            return Call(step, (word,), stem)
    return None


def calls_in(line: str) -> list[Call]:
    return list(filter(None, map(call_of, steps_of(line))))


def edited(line: str, edits: Iterable[Edit]) -> str:
    for start, end, text in sorted(edits, reverse=True):
        line = line[:start] + text + line[end:]
    return line
