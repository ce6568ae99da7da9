"""The child that lists a library's architectures, or makes a model of one."""

import contextlib
import copy
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from llama_bindings import HeaderError, LlamaError, LoadError, Model, ParameterError
from llama_bindings.library import Library, enum_names, open_library
from llama_bindings.loading import free, load
from llama_bisect.oracles.output.making.recipe import Recipe, Refusal
from llama_bisect.oracles.output.opening import NUMBERS, serve_a_model
from llama_bisect.oracles.output.tasks import MODEL
from llama_build.upstream import UNKNOWN_ARCHITECTURE, cause_of_refusal

_DRAFT = Path("draft.gguf")
_IDS = range(260, 276)


def _complaint(library: Library, recipe: Recipe) -> str:
    recipe.write(_DRAFT, with_values=False)
    params = library.bind("params")()
    params.n_gpu_layers = 0
    try:
        free(library, load(library, _DRAFT, params, {}))
    except LoadError as error:
        return cause_of_refusal(str(error))
    return ""


def _architectures(library: Library) -> list[str]:
    """They are strings in the library. A linker may keep one only as the end of a longer one."""
    strings = re.findall(rb"(?<=\0)[a-z][a-z\d_.-]{1,30}(?=\0)", library.path.read_bytes())
    names = set(gguf.MODEL_ARCH_NAMES.values())
    for string in map(bytes.decode, strings):
        names.update(string[start.end() :] for start in re.finditer(r"^|[-_](?=[a-z])", string))
    return [
        name
        for name in sorted(names)
        if not UNKNOWN_ARCHITECTURE.search(_complaint(library, Recipe(name)))
    ]


def _complete(library: Library, recipe: Recipe) -> None:
    heard = set()
    while complaint := _complaint(library, recipe):
        if complaint in heard or not recipe.heed(complaint):
            raise LoadError(complaint)
        heard.add(complaint)


def _offer_more(library: Library, recipe: Recipe) -> None:
    """A library refuses a file with a tensor that it has no use for."""
    for name in [layer + role for layer in recipe.layers for role in recipe.offered]:
        if name not in recipe.tensors:
            with contextlib.suppress(LoadError):
                trial = replace(recipe, tensors=recipe.tensors | {name: (1,)})
                _complete(library, trial)
                recipe.tensors = trial.tensors


def _drop_unread_keys(library: Library, recipe: Recipe) -> None:
    """A later library may read a key that this one ignores, and would then seem to have changed.

    A key is read if the library objects to its type.
    """
    for key in list(recipe.keys):
        if not _complaint(library, replace(recipe, keys=recipe.keys | {key: "no number"})):
            without = {name: value for name, value in recipe.keys.items() if name != key}
            if not _complaint(library, replace(recipe, keys=without)):
                recipe.keys = without


def _quantise(library: Library, kind: str) -> None:
    """llama.cpp itself knows which tensors must stay as they are."""
    params = library.bind("quantise_params")()
    types = enum_names(dict(library.ffi.typeof(params).fields)["ftype"].type)
    numbers = {name.removeprefix("mostly_"): it for it, name in types.items() if "mostly" in name}
    if not (name := next((it for it in (kind, f"{kind}_m") if it in numbers), None)):
        raise ParameterError(
            f"there is no type {kind.upper()}: choose from {', '.join(numbers).upper()}"
        )
    params.ftype, params.nthread = numbers[name], 1
    quantise = library.bind("quantise", "fname_inp", "fname_out", "params")
    if quantise(os.fsencode(_DRAFT), os.fsencode(NUMBERS / MODEL), library.ffi.addressof(params)):
        raise LlamaError(f"llama.cpp cannot quantise it to {kind.upper()}")


def _write_and_try(library: Library, recipe: Recipe, kind: str) -> None:
    if recipe.lacks_its_recurrent_layers:
        raise LlamaError("none of its layers came out recurrent")
    recipe.write(_DRAFT if kind else NUMBERS / MODEL, with_values=True)
    if kind:
        _quantise(library, kind)
    embeds = recipe.embeds
    params = {"n_ctx": 256, "n_threads": 1, "n_threads_batch": 1, "n_gpu_layers": 0}
    with Model(NUMBERS / MODEL, library.path, params=params | {"embeddings": embeds}) as model:
        if embeds:
            outputs = [model.embed(ids) for ids in (_IDS, _IDS[:1])]
        else:
            ids = [model.encode(_IDS), *_IDS] if model.is_encoder_decoder else _IDS
            outputs = [model.evaluate(ids)[-1], model.evaluate(_IDS[:1])[0]]
    if not all(np.isfinite(it.max()) for it in outputs) or np.array_equal(outputs[0], outputs[1]):
        raise LlamaError("its output is not finite, or is the same for any input")


def _answer(request: dict[str, Any]) -> list[str] | Recipe | Refusal:
    """If a recipe `is_made` and needs no change, no file is written."""
    library = open_library(Path(request["library"]), None)
    if not (given := request.get("recipe")):
        return _architectures(library)
    recipe: Recipe = copy.deepcopy(given)
    try:
        _complete(library, recipe)
        if not request["is_made"]:
            _offer_more(library, recipe)
            _drop_unread_keys(library, recipe)
        if not request["is_made"] or recipe != given:
            _write_and_try(library, recipe, request["type"])
    except (ParameterError, HeaderError):
        raise
    except LlamaError as error:
        (NUMBERS / MODEL).unlink(missing_ok=True)
        return Refusal(str(error), len(recipe.tensors))
    return recipe


if __name__ == "__main__":
    serve_a_model(_answer)
