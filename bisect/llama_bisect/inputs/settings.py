"""`KEY=VALUE` arguments."""

import re
from collections.abc import Callable, Iterable

from llama_build import InputError

Value = bool | int | float | str

# The order in which a value without a type is tried.
_TYPES: dict[str, tuple[str, Callable[[str], Value]]] = {
    "bool": (r"(?i)true|false", lambda text: text.lower() == "true"),
    "int": (r"[-+]?[0-9]{1,18}", int),
    "float": (r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?", float),
    "str": (r"(?s).*", str),
}


def parse_pairs(arguments: Iterable[str]) -> dict[str, str]:
    pairs = {}
    for argument in arguments:
        key, equals, value = argument.partition("=")
        if not key or not equals:
            raise InputError(f"{argument!r} is not of the form KEY=VALUE")
        pairs[key] = value
    return pairs


def parse_value(text: str) -> Value:
    """Read an override's value. As upstream, `str:`, `int:`, `float:` or `bool:` sets its type."""
    name, colon, rest = text.partition(":")
    types = list(_TYPES.values())
    if colon and name in _TYPES:
        types, text = [_TYPES[name]], rest
    for pattern, convert in types:
        if re.fullmatch(pattern, text):
            return convert(text)
    raise InputError(f"{text!r} is not a value of type {name}")
