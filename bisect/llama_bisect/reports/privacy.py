"""Take secrets and local folders out of a report's blocks. Prompts and tokens stay exact."""

import os
import re
from collections.abc import Iterable
from dataclasses import fields, is_dataclass, replace
from typing import Any

from llama_bisect.reports.document import Block, Code, Table
from llama_build.urls import without_secrets

_HIDDEN = "REDACTED"
_SHORTEST_ECHO = 6  # a shorter secret would be found by chance in other text
_VARIABLE = r"(?:[A-Z\d]+_)*(?:TOKEN|API_?KEY|ACCESS_KEY|SECRET|PASSWORD)"
_NAME = r"api[-_]?key|(?:access|auth|hf)[-_]token|password|secret"
_SECRET = re.compile(
    rf"""((?:(?<![\w-])(?:--(?:{_NAME}|token|oauth2-bearer)|-hft)[ =]+|\b{_VARIABLE}=
        |(?i:\b(?:{_NAME})[\\"']*[:=]\ *|\bauthorization[\\"']*:[\ \\"']*(?:[a-z]+\ +)?+)
        |\b[Bb]earer\ +|\bcurl\b[^;&|\n]*?\ (?:-u|--user)\ +)[\\"']*)
        (?P<value>(?<=["'])[^"'$\n]+(?=["'])|[^\s"'\\;&|)$<>]+)
    |\b(?:hf_|gh[pousr]_|github_pat_|sk-)[\w-]{{20,}}""",
    re.VERBOSE,
)
_QUERY = re.compile(r"""(https?://(?!localhost\b|127\.)[^\s?"']+)\?[^\s"')]*[^\s"').,:]""")
_PARAMETER = re.compile(r"""([?&][\w-]*(?:token|key|signature)=)[^\s"'&)]+""", re.IGNORECASE)
_PATH_START = re.compile(
    r"""(?:(?<![\w./\\~)}%*\]<-])|(?<=\s-[A-Z])|(?<=file://)|(?<=^-))
    (?:(?P<root>/[\w.-]+)/|(?:~\w*|\$HOME|\$\{HOME\})/|[A-Za-z]:(?:\\|/(?!/))|\\\\[\w.-]+\\)""",
    re.VERBOSE | re.MULTILINE,
)
_PATH_REST = re.compile(r"""[^\s"'`:;,|&<>()]*""")
_SYSTEM_FOLDERS = ("/bin", "/dev", "/etc", "/lib", "/proc", "/sbin", "/sys", "/usr")
_FOLDERS_ELSEWHERE = ("/home", "/Users", "/Volumes", "/mnt", "/root", "/scratch", "/tmp")
_QUOTED = re.compile(r'[\d.% ]*".*"( \(\d+ bytes\))?')  # what `quoting.quoted` makes of bytes
_INNER_QUOTE = "'\"'\"'"
_PROMPT = re.compile(
    rf"""(?:\ --(?:text|prompt)|(?P<program>\ -p|\ -d))\ (?!['"]?@|"?\$\((?!printf))
    (?:{_INNER_QUOTE}.*?{_INNER_QUOTE}|"\$\(printf\ '[^']*'\)"|(?:"(?:[^"\\]|\\.)*")+
    |'[^']*'(?:(?:"'")?'[^']*')*|[^\s"']+)""",
    re.VERBOSE,
)
_TAKES_A_PROMPT = re.compile(r"\b(llama-(?!bisect)[\w-]+|llama \w+|main|curl)(\.exe)?\b[^;&|\n]*$")


def _without_folders(text: str) -> str:
    """A path becomes `./NAME`, so that a command works in a folder that holds its files."""
    at = 0
    while start := _PATH_START.search(text, at):
        root, separator, begin, at = start["root"], start[0][-1], start.start(), start.end()
        if root in _SYSTEM_FOLDERS or (
            root and root not in _FOLDERS_ELSEWHERE and not os.path.isdir(root)
        ):
            continue
        for later in re.finditer(r"[/\\]", text[at : at + 1000]):  # a folder's name may have spaces
            if os.path.isdir(os.path.expanduser(text[begin : start.end() + later.start()])):
                at = start.end() + later.end()
        rest = _PATH_REST.match(text, at)
        path = text[begin : rest.end() if rest else at]
        name = re.split(r"[/\\]" if separator == "\\" else "/", path.rstrip(separator))[-1]
        is_home = path.rstrip("/\\.") in ("~", "$HOME", os.path.expanduser("~"))
        public = "~" if is_home else f".{separator}{name}"
        text, at = text[:begin] + public + text[begin + len(path) :], begin + len(public)
    return text


def _public_part(text: str, secrets: set[str]) -> str:
    def hide(found: re.Match[str]) -> str:
        secrets.add(found["value"] or found[0])
        return (found[1] or "") + _HIDDEN

    text = _PARAMETER.sub(rf"\1{_HIDDEN}", _QUERY.sub(r"\1", without_secrets(text)))
    text = _SECRET.sub(hide, text)
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _SHORTEST_ECHO:
            text = re.sub(rf"(?<![\w-]){re.escape(secret)}(?![\w-])", _HIDDEN, text)
    return _without_folders(text)


def _public_text(text: str, secrets: set[str]) -> str:
    parts, at = [], 0
    for prompt in _PROMPT.finditer(text):
        if not prompt["program"] or _TAKES_A_PROMPT.search(text, 0, prompt.start()):
            parts += [_public_part(text[at : prompt.start()], secrets), prompt[0]]
            at = prompt.end()
    return "".join([*parts, _public_part(text[at:], secrets)])


def _public(value: Any, secrets: set[str]) -> Any:
    if isinstance(value, str):
        return value if _QUOTED.fullmatch(value) else _public_text(value, secrets)
    if isinstance(value, Code):
        text = value.text if value.exact else _public_text(value.text, secrets)
        return replace(value, text=value.preamble + text, preamble="")
    if isinstance(value, list | tuple):
        return type(value)(_public(item, secrets) for item in value)
    if not is_dataclass(value) or isinstance(value, type):
        return value
    parts = {field.name: getattr(value, field.name) for field in fields(value)}
    public = replace(value, **{name: _public(part, secrets) for name, part in parts.items()})
    if isinstance(public, Table) and public.literal is not None:
        for row, original in zip(public.rows, parts["rows"], strict=True):
            row[public.literal] = original[public.literal]
    return public


def made_public(blocks: Iterable[Block]) -> list[Block]:
    secrets = {value for name, value in os.environ.items() if re.fullmatch(_VARIABLE, name)}
    given = list(blocks)
    _public(given, secrets)  # a log may repeat a secret that only a later command names as one
    return list(_public(given, secrets))
