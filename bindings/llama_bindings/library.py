"""One opened libllama: which of its functions does each job, and how to call it."""

import ctypes
import logging
from collections.abc import Callable
from operator import itemgetter
from pathlib import Path
from typing import Any

from llama_bindings import linking
from llama_bindings.concurrency import loading
from llama_bindings.errors import HeaderError, LibraryError, UnsupportedError
from llama_bindings.header import find_header, load_declarations

logger = logging.getLogger("llama_bindings")
logger.addHandler(logging.NullHandler())

SPECIAL_TOKENS = ("bos", "eos", "eot", "sep", "nl", "pad", "mask")


def _on_the_cache(action: str) -> list[str]:
    return [f"llama_{cache}_{action}" for cache in ("memory", "kv_self", "kv_cache")]


# Each job's names over the years, newest first.
FUNCTIONS = {
    "init": ["llama_backend_init", "llama_init_backend"],
    "log": ["llama_log_set"],
    "params": ["llama_model_default_params", "llama_context_default_params"],
    "load_model": ["llama_model_load_from_file", "llama_load_model_from_file"],
    "context_params": ["llama_context_default_params"],
    "new_context": ["llama_init_from_model", "llama_new_context_with_model"],
    "load_context": ["llama_init_from_file"],
    "free_model": ["llama_model_free", "llama_free_model"],
    "free_context": ["llama_free"],
    "vocab": ["llama_model_get_vocab"],
    "tokenize": ["llama_tokenize"],
    "detokenize": ["llama_detokenize"],
    "piece": ["llama_token_to_piece", "llama_token_to_str"],
    "size": ["llama_vocab_n_tokens", "llama_n_vocab"],
    "type": ["llama_vocab_type"],
    "text": ["llama_vocab_get_text", "llama_token_get_text"],
    "score": ["llama_vocab_get_score", "llama_token_get_score"],
    "attributes": ["llama_vocab_get_attr", "llama_token_get_attr", "llama_token_get_type"],
    "wants_bos": ["llama_vocab_get_add_bos", "llama_add_bos_token"],
    "wants_eos": ["llama_vocab_get_add_eos", "llama_add_eos_token"],
    "is_stop": ["llama_vocab_is_eog", "llama_token_is_eog"],
    **{name: [f"llama_vocab_{name}", f"llama_token_{name}"] for name in SPECIAL_TOKENS},
    "decode": ["llama_decode"],
    "encode": ["llama_encode"],
    # It replaces those two, which are deprecated but serve for as long as they are there.
    "process": ["llama_process"],
    "new_batch": ["llama_batch_ext_init"],
    "free_batch": ["llama_batch_ext_free"],
    "add_token": ["llama_batch_ext_add_token"],
    "set_position": ["llama_batch_ext_set_pos"],
    "set_output": ["llama_batch_ext_set_output_logits"],
    "has_encoder": ["llama_model_has_encoder"],
    "has_decoder": ["llama_model_has_decoder"],
    "decoder_start": ["llama_model_decoder_start_token"],
    "context_size": ["llama_n_ctx"],
    "batch_size": ["llama_n_batch"],
    "graph_size": ["llama_n_ubatch"],
    "metadata": ["llama_model_meta_val_str"],
    "is_diffusion": ["llama_model_is_diffusion"],
    "clear_cells": ["llama_kv_cache_tokens_rm"],
    "memory": ["llama_get_memory"],
    "remove": _on_the_cache("seq_rm"),
    "copy": _on_the_cache("seq_cp"),
    "move": [*_on_the_cache("seq_add"), "llama_kv_cache_seq_shift"],
    "can_shift": _on_the_cache("can_shift"),
    # Their forerunners lose cells after an edit, and abort in a context that is still new.
    "state_size": ["llama_state_get_size"],
    "get_state": ["llama_state_get_data"],
    "set_state": ["llama_state_set_data"],
    "sequence_state_size": ["llama_state_seq_get_size"],
    "get_sequence_state": ["llama_state_seq_get_data"],
    "set_sequence_state": ["llama_state_seq_set_data"],
    "load_lora": ["llama_adapter_lora_init", "llama_lora_adapter_init"],
    "use_lora": ["llama_set_adapters_lora", "llama_set_adapter_lora", "llama_lora_adapter_set"],
    "quantise": ["llama_model_quantize"],
    "quantise_params": ["llama_model_quantize_default_params"],
    "logits": ["llama_get_logits_ith"],
    "width": ["llama_model_n_embd_out", "llama_model_n_embd", "llama_n_embd"],
    "classes": ["llama_model_n_cls_out"],
    "pooling": ["llama_pooling_type"],
    "pooled_embedding": ["llama_get_embeddings_seq"],
    "token_embedding": ["llama_get_embeddings_ith"],
    "only_embedding": ["llama_get_embeddings"],
}
_NAMES = [name for names in FUNCTIONS.values() for name in names]
_TYPES = ["struct llama_model_kv_override", "struct llama_model_tensor_buft_override"]
"""The functions only have pointers to these."""
_REQUIRED = ("params", "tokenize", "piece", "size")
_LEVELS = {"error": logging.ERROR, "warn": logging.WARNING, "info": logging.INFO}


class Library:
    """Use `open_library`: a library stays loaded, so its log callback must stay alive."""

    def __init__(self, path: Path, header: Path, exported: ctypes.CDLL) -> None:
        declarations = load_declarations(header, [*_NAMES, *_TYPES])
        self.path, self.header = path, header
        self.ffi = declarations.ffi
        self._parameters = declarations.parameters
        self._result_names: dict[str, dict[int, str]] = {}
        self._lib = self.ffi.dlopen(self.ffi.cast("void *", exported._handle))
        self._names = {
            job: declared[0]
            for job, names in FUNCTIONS.items()
            if (declared := [name for name in names if name in self._parameters])
        }
        if missing := [job for job in _REQUIRED if job not in self._names]:
            raise HeaderError(f"{header} does not declare {FUNCTIONS[missing[0]][0]}")
        # cffi cannot check layouts, but another era's header shows in the set of functions.
        for job in (
            "params",
            "load_model",
            "vocab",
            "tokenize",
            "detokenize",
            "piece",
            "attributes",
        ):
            found = next((name for name in FUNCTIONS[job] if hasattr(exported, name)), None)
            if found != self._names.get(job):
                name = next(n for n in FUNCTIONS[job] if n in (found, self._names.get(job)))
                raise HeaderError(f"{header} does not belong to {path}: only one has {name}")

        self.complaints: list[str] | None = None
        """While a model loads, the warnings and errors that llama.cpp logs."""
        self._line, self._severity = b"", logging.DEBUG
        if self.has("log"):
            callback_type = self.ffi.typeof(self._lib.llama_log_set).args[0]
            self._level_names = enum_names(callback_type.args[0])
            self._callback = self.ffi.callback(callback_type, self._log)
            self.bind("log", "log_callback", "user_data")(self._callback, self.ffi.NULL)
        linking.load_plug_ins(path)
        if self.has("init"):
            self.bind("init", "numa")(False)

    def has(self, job: str) -> bool:
        return job in self._names

    def takes(self, job: str, parameter: str) -> bool:
        return self.has(job) and parameter in self._parameters[self._names[job]]

    def bind(self, job: str, *offered: str, **fixed: Any) -> Callable[..., Any]:
        """Return a function of the `offered` arguments that passes on those this era takes.

        An offer lists a parameter's names as `new|old`. `fixed` holds the handles.
        """
        if not self.has(job):
            raise UnsupportedError(f"this version of llama.cpp has no {FUNCTIONS[job][0]}")
        name = self._names[job]
        slots = [*offered, *(f"<{handle}>" for handle in fixed)]
        position = {alias: i for i, names in enumerate(slots) for alias in names.split("|")}
        if unknown := [p for p in self._parameters[name] if p not in position]:
            raise HeaderError(
                f"{name} takes an argument that the bindings do not know: {unknown[0]}"
            )
        try:
            function = getattr(self._lib, name)
        except (AttributeError, self.ffi.error) as error:
            raise HeaderError(f"llama.h declares {name}, but the library lacks it") from error
        order = [position[parameter] for parameter in self._parameters[name]]
        handles = tuple(fixed.values())
        if len(order) < 2:  # itemgetter returns a tuple only from two items on
            return lambda *values: function(*[(values + handles)[i] for i in order])
        pick = itemgetter(*order)
        return lambda *values: function(*pick(values + handles))

    def result_names(self, job: str) -> dict[int, str]:
        """The members of the enum that a job returns, without their prefix, in lower case."""
        if job not in self._result_names:
            result = self.ffi.typeof(getattr(self._lib, self._names[job])).result
            self._result_names[job] = enum_names(result)
        return self._result_names[job]

    def _log(self, level: int, text: Any, _user_data: Any) -> None:
        name = self._level_names.get(level, "")
        if name != "cont":  # which continues the previous message
            self._severity = _LEVELS.get(name, logging.DEBUG)
        *lines, self._line = (self._line + self.ffi.string(text)).split(b"\n")
        for line in lines:
            message = line.decode(errors="backslashreplace")
            logger.log(self._severity, "%s", message)
            if self._severity >= logging.WARNING and self.complaints is not None:
                self.complaints.append(message)


def enum_names(enum: Any) -> dict[int, str]:
    """`{1: "spm"}` for `LLAMA_VOCAB_TYPE_SPM = 1`."""
    members = [name.split("_") for name in enum.elements.values()]
    shared = next(
        (i for i, words in enumerate(zip(*members, strict=False)) if len(set(words)) > 1), -1
    )
    return {v: "_".join(name.split("_")[shared:]).lower() for v, name in enum.elements.items()}


_opened: dict[tuple[Path, Path, ctypes.CDLL], Library] = {}


def open_library(path: Path, header: Path | None) -> Library:
    path = linking.find_library(path.absolute())
    header = (header or find_header(path.resolve())).absolute()
    with loading():
        try:
            key = path, header, linking.load(path)
        except OSError as error:
            raise LibraryError(f"cannot open the library: {error}") from error
        if key not in _opened:
            _opened[key] = Library(*key)
        return _opened[key]
