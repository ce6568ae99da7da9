"""Load and free a model in whichever way the library's era asks for."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from llama_bindings.concurrency import loading
from llama_bindings.errors import LoadError, UnsupportedError
from llama_bindings.library import Library, enum_names

Overrides = Mapping[str, bool | int | float | str]

_VALUE_FIELDS = {
    "bool": ("val_bool", "bool_value"),
    "int": ("val_i64", "int_value"),
    "float": ("val_f64", "float_value"),
    "str": ("val_str",),
}


def _fit(text: str, field: Any) -> bytes:
    data = text.encode()
    if b"\0" in data or len(data) >= len(field):
        raise UnsupportedError(f"overrides hold at most {len(field) - 1} bytes, no NUL: {text!r}")
    return data


def _override_array(library: Library, params: Any, overrides: Overrides) -> Any:
    if not hasattr(params, "kv_overrides"):
        raise UnsupportedError("this version of llama.cpp cannot override metadata")
    array = library.ffi.new("struct llama_model_kv_override[]", len(overrides) + 1)
    tag_type = dict(library.ffi.typeof(array).item.fields)["tag"].type
    tags = {name: value for value, name in enum_names(tag_type).items()}
    for item, (key, value) in zip(array, overrides.items(), strict=False):
        kind = type(value).__name__
        fields = [field for field in _VALUE_FIELDS.get(kind, ()) if hasattr(item, field)]
        if kind not in tags or not fields:
            raise UnsupportedError(f"this version of llama.cpp cannot override {key} with a {kind}")
        if not key or (isinstance(value, int) and not -(2**63) <= value < 2**63):
            raise UnsupportedError(f"cannot override {key!r} with {value}")
        item.key, item.tag = _fit(key, item.key), tags[kind]
        setattr(item, fields[0], _fit(value, item.val_str) if isinstance(value, str) else value)
    return array


def _load(library: Library, path: bytes, params: Any, handles: dict[str, Any]) -> None:
    if not library.has("load_model"):
        handles["context"] = library.bind("load_context", "path_model", "params")(path, params)
        return
    model = handles["model"] = library.bind("load_model", "path_model", "params")(path, params)
    needs_a_context = any(library.takes(job, "<context>") for job in ("tokenize", "text", "bos"))
    if model and params.vocab_only and needs_a_context:
        if not hasattr(params, "n_ctx"):  # the model has got a struct of its own
            params = library.bind("context_params")()
        handles["context"] = library.bind("new_context", "params", model=model)(params)
    if model and library.has("vocab"):
        handles["vocab"] = library.bind("vocab", model=model)()


@contextlib.contextmanager
def complaints_of(library: Library) -> Iterator[list[str]]:
    """Gather the warnings and errors that llama.cpp logs meanwhile."""
    with loading():
        interrupted = library.complaints  # those of a load that a signal handler broke into
        library.complaints = []
        try:
            yield library.complaints
        finally:
            library.complaints = interrupted


def refusal(complaints: list[str], otherwise: str) -> LoadError:
    causes = [line for line in complaints if "error" in line] or complaints
    return LoadError(causes[0].strip() if causes else otherwise)


def load_vocabulary(library: Library, path: Path, overrides: Overrides) -> dict[str, Any]:
    params = library.bind("params")()
    params.vocab_only = True
    return load(library, path, params, overrides)


def load(library: Library, path: Path, params: Any, overrides: Overrides) -> dict[str, Any]:
    """Return the handles that this era has, out of `model`, `context` and `vocab`."""
    if not path.is_file():
        raise LoadError(f"no such model file: {path}")
    if overrides:
        array = _override_array(library, params, overrides)  # must outlive the load
        params.kv_overrides = array
    handles: dict[str, Any] = {}
    with complaints_of(library) as complaints:
        _load(library, os.fsencode(path), params, handles)
    if not all(handles.values()):
        free(library, handles)
        raise refusal(complaints, f"llama.cpp could not load {path}")
    # llama.cpp only warns, and goes on with the file's value.
    if ignored := [line for line in complaints if "metadata override type" in line]:
        free(library, handles)
        raise UnsupportedError(f"an override has the wrong type ({ignored[0].strip()})")
    return handles


def free(library: Library, handles: dict[str, Any]) -> None:
    for name in ("context", "model"):
        if handles.get(name):
            library.bind(f"free_{name}", **handles)()
