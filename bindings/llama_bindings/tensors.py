"""The tensors that a model computes, as a hook sees them."""

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from llama_bindings import linking
from llama_bindings.errors import ClosedError, UnsupportedError
from llama_bindings.header import load_declarations
from llama_bindings.library import Library

_DTYPES = {"f32": "f4", "f16": "f2", "f64": "f8", "i8": "i1", "i16": "i2", "i32": "i4", "i64": "i8"}
_COMPUTE = "GGML_TENSOR_FLAG_COMPUTE"
_POINTER, _SIZE = ctypes.c_void_p, ctypes.c_size_t


class _Ggml:
    """Its functions are called through ctypes, since on Windows they are in other DLLs."""

    def __init__(self, library: Library) -> None:
        def function(name: str, result: Any, *arguments: Any) -> Any:
            if not (found := linking.ggml_function(library.path, name)):
                raise UnsupportedError(f"a hook needs {name}, which this library does not export")
            found.restype, found.argtypes = result, arguments
            return found

        self.ffi = load_declarations(library.header, ["struct ggml_tensor", _COMPUTE]).ffi
        try:
            self._compute_flag = self.ffi.integer_const(_COMPUTE)
        except AttributeError:
            self._compute_flag = 0
        self.operation = function("ggml_op_desc", ctypes.c_char_p, _POINTER)
        self.type_name = function("ggml_type_name", ctypes.c_char_p, ctypes.c_int)
        self.size = function("ggml_nbytes", _SIZE, _POINTER)
        self.get = function("ggml_backend_tensor_get", None, _POINTER, _POINTER, _SIZE, _SIZE)
        self.set = function("ggml_backend_tensor_set", None, _POINTER, _POINTER, _SIZE, _SIZE)

    def is_computed(self, address: int) -> bool:
        """Since 2026 a graph holds branches that are not taken, whose memory has other contents."""
        if not self._compute_flag:
            return True
        return bool(self.ffi.cast("struct ggml_tensor *", address).flags & self._compute_flag)


_ggml_of = cache(_Ggml)


class Tensor:
    """One node of the graph. Its values can be reached only while the hook that got it runs."""

    def __init__(self, ggml: _Ggml, address: int) -> None:
        self._ggml, self._address = ggml, address
        node = ggml.ffi.cast("struct ggml_tensor *", address)
        self.name: str = ggml.ffi.string(node.name).decode(errors="backslashreplace")
        self.operation: str = ggml.operation(address).decode()
        self.type: str = ggml.type_name(node.type).decode()
        self.source_types: tuple[str, ...] = tuple(
            ggml.type_name(source.type).decode() for source in node.src if source
        )
        self.shape: tuple[int, ...] = tuple(node.ne)[::-1]
        """In numpy's order, which is the reverse of ggml's."""
        self._strides = tuple(node.nb)[::-1]

    @property
    def is_readable(self) -> bool:
        """False for bf16 and the quantised types, which numpy lacks."""
        return self.type in _DTYPES

    def read(self) -> NDArray[Any]:
        """A copy of the values, from whichever device holds them."""
        return self._view(self._bytes())

    def write(self, values: ArrayLike) -> None:
        """Replace the values, for all that is computed from them."""
        data = self._bytes()
        self._view(data)[...] = values
        if data.size:
            self._ggml.set(self._address, data.ctypes.data, 0, data.size)

    def _bytes(self) -> NDArray[np.uint8]:
        if not self._address:
            raise ClosedError(f"{self.name} is gone: read a tensor within the hook")
        if not self.is_readable:
            raise UnsupportedError(f"{self.name} is of type {self.type}, which numpy lacks")
        data = np.empty(self._ggml.size(self._address) if all(self.shape) else 0, np.uint8)
        if data.size:
            self._ggml.get(self._address, data.ctypes.data, 0, data.size)
        return data

    def _view(self, data: NDArray[np.uint8]) -> NDArray[Any]:
        strides = self._strides if data.size else None
        return np.ndarray(self.shape, _DTYPES[self.type], data.data, strides=strides)


class Hook:
    """llama.cpp's `cb_eval`. An exception cannot pass through C, so it is kept for `check`."""

    def __init__(
        self,
        library: Library,
        context_params: Any,
        see: Callable[[Tensor], object],
        is_wanted: Callable[[Tensor], bool] | None,
    ) -> None:
        if not hasattr(context_params, "cb_eval"):
            raise UnsupportedError("before January 2024, llama.cpp had no hook for tensors")
        self._ffi, self._ggml = library.ffi, _ggml_of(library)
        self._see, self._is_wanted = see, is_wanted
        self._error: BaseException | None = None
        kind = self._ffi.typeof(context_params.cb_eval)
        self._callback = context_params.cb_eval = self._ffi.callback(kind, self._call)

    def check(self) -> None:
        error, self._error = self._error, None
        if error:
            raise error

    def _call(self, node: Any, is_asking: bool, _user_data: Any) -> bool:
        address = int(self._ffi.cast("uintptr_t", node))
        if self._error or not self._ggml.is_computed(address):
            return False
        if is_asking and not self._is_wanted:
            return True
        try:
            tensor = Tensor(self._ggml, address)
            if is_asking and self._is_wanted:
                tensor._address = 0  # it has not been computed yet
                return bool(self._is_wanted(tensor))
            try:
                self._see(tensor)
            finally:
                tensor._address = 0
        except BaseException as error:
            self._error = error
        return not self._error
