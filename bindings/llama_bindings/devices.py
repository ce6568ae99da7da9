"""ggml's devices, and the parameters that place a model on them. They are written as in
llama.cpp's programs.
"""

import ctypes
import re
from collections.abc import Callable
from typing import Any

from llama_bindings.errors import ParameterError
from llama_bindings.library import Library
from llama_bindings.tensors import ggml_of

_POINTER, _SIZE = ctypes.c_void_p, ctypes.c_size_t
_MOST_DEVICES = 128
_DISCRETE_GPU = 1  # GGML_BACKEND_DEVICE_TYPE_GPU


def _devices(library: Library) -> dict[str, int]:
    function = ggml_of(library).function
    get = function("ggml_backend_dev_get", _POINTER, _SIZE)
    name = function("ggml_backend_dev_name", ctypes.c_char_p, _POINTER)
    found = map(get, range(function("ggml_backend_dev_count", _SIZE)()))
    return {name(device).decode(): device for device in found}


def _buffer_types(library: Library) -> dict[str, int]:
    function = ggml_of(library).function
    get = function("ggml_backend_dev_buffer_type", _POINTER, _POINTER)
    name = function("ggml_backend_buft_name", ctypes.c_char_p, _POINTER)
    return {name(kind).decode(): kind for kind in map(get, _devices(library).values())}


def free_memory(library: Library) -> dict[str, int]:
    """The free bytes of each device that llama.cpp would put weights on.

    It uses an integrated GPU only where there is no other (upstream's `src/llama.cpp`).
    """
    function, found = ggml_of(library).function, {}
    kind = function("ggml_backend_dev_buffer_type", _POINTER, _POINTER)
    is_host = function("ggml_backend_buft_is_host", ctypes.c_bool, _POINTER)
    memory = function("ggml_backend_dev_memory", None, _POINTER, _POINTER, _POINTER)
    kind_of_device, devices = (
        function("ggml_backend_dev_type", ctypes.c_int, _POINTER),
        _devices(library),
    )
    discrete = {name: it for name, it in devices.items() if kind_of_device(it) == _DISCRETE_GPU}
    for name, device in (discrete or devices).items():
        free, total = _SIZE(), _SIZE()
        memory(device, ctypes.byref(free), ctypes.byref(total))
        if total.value and not is_host(kind(device)):
            found[name] = free.value
    return found


def _named(library: Library, name: str, known: dict[str, int]) -> Any:
    if name not in known:
        raise ParameterError(f"there is no device {name!r}: this build has {', '.join(known)}")
    return library.ffi.cast("void *", known[name])


def _device_list(library: Library, text: str) -> list[Any]:
    gpus = {name: device for name, device in _devices(library).items() if name != "CPU"}
    names = [] if text == "none" else text.split(",")
    devices = [_named(library, name, gpus or {"none": 0}) for name in names]
    return [library.ffi.new("ggml_backend_dev_t[]", [*devices, library.ffi.NULL])]


def _shares(library: Library, text: str) -> list[Any]:
    shares = re.split("[,/]", text)
    if len(shares) > _MOST_DEVICES or not all(
        re.fullmatch(r"\d+\.?\d*|\.\d+", it) for it in shares
    ):
        raise ParameterError(f"tensor_split takes a share for each GPU, such as 3,1, not {text!r}")
    array = library.ffi.new("float[]", _MOST_DEVICES)
    array[0 : len(shares)] = list(map(float, shares))
    return [array]


def _overrides(library: Library, text: str) -> list[Any]:
    ffi, known, rows = library.ffi, _buffer_types(library), []
    for pattern, _, device in (item.rpartition("=") for item in text.split(",")):
        try:
            re.compile(pattern or "(")
        except re.error:
            message = f"tensor_buft_overrides takes REGEX=DEVICE, such as exps=CPU, not {text!r}"
            raise ParameterError(message) from None
        rows.append((ffi.new("char[]", pattern.encode()), _named(library, device, known)))
    end = (ffi.NULL, ffi.NULL)
    return [ffi.new("struct llama_model_tensor_buft_override[]", [*rows, end]), rows]


LISTS: dict[str, Callable[[Library, str], list[Any]]] = {
    "devices": _device_list,
    "tensor_split": _shares,
    "tensor_buft_overrides": _overrides,
}
"""Each makes the field's value, and after it whatever that points to."""
