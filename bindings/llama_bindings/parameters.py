"""Set the fields of llama.cpp's parameter structs by their names in the header."""

import math
from collections.abc import Collection, Mapping, Sequence
from difflib import get_close_matches
from typing import Any

from llama_bindings.errors import ParameterError
from llama_bindings.library import enum_names

Value = bool | int | float | str
Parameters = Mapping[str, Value]

# Either name serves in every era, so that one setting spans the renaming.
_RENAMED = {"embeddings": "embedding", "flash_attn_type": "flash_attn"}
_OTHER_NAME = _RENAMED | {old: new for new, old in _RENAMED.items()}
_WITHOUT_WEIGHTS = ("vocab_only", "no_alloc")
_SWITCH = {"on": True, "enabled": True, "off": False, "disabled": False}
# What `load_mode` replaced, as `use_mmap` and `use_mlock`; from upstream's `llama.h`.
_LOAD_MODES = {
    "none": (False, False),
    "mmap": (True, False),
    "mlock": (False, True),
    "mmap_mlock": (True, True),
}
_MAXIMUM_FLOAT = 3e38


def _fields(ffi: Any, structs: Sequence[Any]) -> dict[str, tuple[Any, Any]]:
    """The struct and the type of each field that takes a plain value."""
    return {
        name: (struct, field.type)
        for struct in structs
        for name, field in ffi.typeof(struct).fields
        if field.type.kind in ("primitive", "enum") and name not in _WITHOUT_WEIGHTS
    }


def _member(enum: Any, value: Value) -> int:
    names = enum_names(enum)
    for number, name in names.items():
        if isinstance(value, str):
            is_meant = value.lower() in (name, enum.elements[number].lower())
            is_meant |= name in _SWITCH and _SWITCH[name] is _SWITCH.get(value.lower())
        elif isinstance(value, bool):
            is_meant = _SWITCH.get(name) is value
        else:
            is_meant = value == number
        if is_meant and name != "count":
            return number
    choices = [name for name in names.values() if name != "count"]
    meant = get_close_matches(str(value).lower(), choices, 1, 0.8)
    raise ValueError(f"a name such as {meant[0]}" if meant else f"one of {', '.join(choices)}")


def _converted(kind: Any, value: Value) -> Value:
    """Raises a `ValueError` that says what the field takes."""
    if kind.kind == "enum":
        return _member(kind, value)
    if kind.cname == "_Bool":
        value = _SWITCH.get(value, value) if isinstance(value, str) else value
        if value not in (True, False):
            raise ValueError("true or false")
        return bool(value)
    if kind.cname == "float":
        if isinstance(value, bool | str) or math.isnan(value) or abs(value) > _MAXIMUM_FLOAT:
            raise ValueError("a number")
    elif type(value) is not int:
        raise ValueError("a whole number")
    return value


def _with_this_eras_loading(parameters: Parameters, fields: Collection[str]) -> Parameters:
    given = dict(parameters)
    if mode := str(given.get("load_mode", "")).lower().replace("+", "_"):
        if "load_mode" in fields and isinstance(given["load_mode"], str):
            given["load_mode"] = mode
        elif "load_mode" not in fields and mode in (*_LOAD_MODES, "auto"):
            del given["load_mode"]
            given |= zip(("use_mmap", "use_mlock"), _LOAD_MODES.get(mode, ()), strict=False)
    elif "use_mmap" not in fields and given.keys() & {"use_mmap", "use_mlock"}:
        switches = given.pop("use_mmap", True), given.pop("use_mlock", False)
        meant = tuple(_SWITCH.get(str(value), value) for value in switches)
        if meant not in _LOAD_MODES.values():
            raise ParameterError("use_mmap and use_mlock take true or false")
        given["load_mode"] = next(name for name, its in _LOAD_MODES.items() if its == meant)
    return given


def set_parameters(ffi: Any, structs: Sequence[Any], parameters: Parameters) -> None:
    fields = _fields(ffi, structs)
    for name, value in _with_this_eras_loading(parameters, fields).items():
        field = name if name in fields else _OTHER_NAME.get(name, name)
        if name in _WITHOUT_WEIGHTS:
            raise ParameterError(f"with {name} there would be no weights to run")
        if field not in fields:
            meant = get_close_matches(name, fields, 1)
            hint = f"is it {meant[0]}?" if meant else f"it has {', '.join(fields)}"
            raise ParameterError(f"this version of llama.cpp has no parameter {name}: {hint}")
        struct, kind = fields[field]
        try:
            setattr(struct, field, _converted(kind, value))
        except ValueError as error:
            raise ParameterError(f"{name} takes {error}, not {value!r}") from None
        except OverflowError:
            raise ParameterError(f"{name} is a {kind.cname}, which cannot hold {value}") from None
