"""`KEY=VALUE` arguments, and a check for overrides that llama.cpp would silently ignore."""

import re
from collections.abc import Callable, Iterable, Mapping
from difflib import get_close_matches

from llama_bisect.inputs.model import ModelFile
from llama_build import Build, InputError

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


def keys_in_library(build: Build) -> set[str]:
    """The library's strings that look like keys of metadata, with `%s` for an architecture."""
    data = build.library.read_bytes() if build.library.exists() else b""
    return {key.decode() for key in re.findall(rb"((?:%s|\b\w{1,40})(?:\.\w+)+)\0", data)}


def refuse_ignored(
    overrides: Mapping[str, object], model: ModelFile, in_libraries: Callable[[], Iterable[str]]
) -> None:
    """The libraries, which take a build, are asked only if the model and GGUF lack a key."""
    from gguf import Keys

    architecture = str(overrides.get("general.architecture", model.architecture))

    def spelled(keys: Iterable[str]) -> set[str]:
        return {key.replace("{arch}", "%s").replace("%s", architecture) for key in keys}

    groups = [group for group in vars(Keys).values() if isinstance(group, type)]
    usual = [key for group in groups for key in vars(group).values() if isinstance(key, str)]
    metadata = model.metadata()
    if not (known := spelled([*usual, *metadata])).issuperset(overrides):
        known |= spelled(in_libraries())
    for key, value in overrides.items():
        if key not in known:
            hint = "".join(f": did you mean {near}?" for near in get_close_matches(key, known, 1))
            raise InputError(f"neither the model nor llama.cpp knows the --override {key}{hint}")
        tokens = range(len(metadata.get("tokenizer.ggml.tokens", ())))
        if key.endswith("_token_id") and tokens and value not in tokens:
            raise InputError(f"--override {key} takes an id below {len(tokens)}")
