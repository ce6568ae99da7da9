"""Find and empty the functions of a source file, by upstream's layout and with no parser.

A definition starts at the margin, its body is indented, and its last brace is at the margin again.
A mistake costs time only: the result does not compile, or something is left out and traps.
"""

import re
from collections.abc import Callable

from llama_build.native.lean.link import touching

_FUNCTION = re.compile(
    r"^(?P<head>(?![\s#/}])[^\n;{}()=]*?(?P<name>\w+)\s*\([^;{}]*?\)[\w\s]*\{)[ \t]*\n"
    r"(?P<body>(?:(?:[ \t#/][^\n]*)?\n)*)\}",
    re.MULTILINE,
)
# These have an effect beyond the function, so they stay.
_DIRECTIVE = re.compile(r"^[ \t]*#[ \t]*(?:if|el|endif|define|undef)(?:.*\\\n)*.*\n", re.MULTILINE)
_INCLUDE = re.compile(r"^[ \t]*#[ \t]*include", re.MULTILINE)
_DECORATION = re.compile(r"\[abi:\w+\]|<[^<>]*>")


def prune(text: str, is_unwanted: Callable[[str], bool]) -> str:
    """The text with a trap for the body of each unwanted function."""

    def replace(function: re.Match[str]) -> str:
        name, head, body = function["name"], function["head"], function["body"]
        if not is_unwanted(name) or _INCLUDE.search(body) or re.search(r"\bauto\b", head):
            return function[0]
        return f"{head} {touching(name)}\n{''.join(_DIRECTIVE.findall(body))}}}"

    return _FUNCTION.sub(replace, text)


def name_in_source(symbol: str) -> str:
    """What to look for to find a demangled symbol's definition. A class is found by its methods."""
    while _DECORATION.search(symbol):
        symbol = _DECORATION.sub("", symbol)
    *_, name = symbol.partition("(")[0].split() or [""]
    parts = name.split("::")
    if symbol.startswith(("vtable for", "typeinfo for", "VTT for")):
        return f"{parts[-1]}::"
    return "::".join(parts[-2:])


def defines(text: str, name: str) -> bool:
    """Whether a line at the margin begins the definition of a function or a variable."""
    *scope, last = name.split("::")
    if scope and f"namespace {scope[0]}" in text:
        name = last
    if name not in text:
        return False
    rest = r"[\w~]+\s*\(" if name.endswith("::") else r"\s*[(=\[]"
    start = rf"(?m)^(?![\s#/]|static|extern)[^\n(=]*?(?<![\w.]){re.escape(name)}{rest}"
    return bool(re.search(start, text))
