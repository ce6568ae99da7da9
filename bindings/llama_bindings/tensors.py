"""The tensors that a model computes, as a hook sees them."""

import copy
import ctypes
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from llama_bindings import linking
from llama_bindings.errors import ClosedError, UnsupportedError
from llama_bindings.header import load_declarations
from llama_bindings.library import Library

DTYPES = {"f32": "f4", "f16": "f2", "f64": "f8", "i8": "i1", "i16": "i2", "i32": "i4", "i64": "i8"}
_COMPUTE = "GGML_TENSOR_FLAG_COMPUTE"
_REPACKED = re.compile(rb"REPACK|AARCH64|AMX|KLEIDI|Split")  # reading such a buffer crashes
_POINTER, _SIZE = ctypes.c_void_p, ctypes.c_size_t


class Ggml:
    """Its functions are called through ctypes, since on Windows they are in other DLLs."""

    def __init__(self, library: Library) -> None:
        self._path = library.path
        self.ffi = load_declarations(library.header, ["struct ggml_tensor", _COMPUTE]).ffi
        try:
            self.compute_flag = self.ffi.integer_const(_COMPUTE)
        except AttributeError:
            self.compute_flag = 0
        function, transfer = self.function, (_POINTER, _POINTER, _SIZE, _SIZE)
        self.operation = function("ggml_op_desc", ctypes.c_char_p, _POINTER)
        self.type_name = function("ggml_type_name", ctypes.c_char_p, ctypes.c_int)
        self.size = function("ggml_nbytes", _SIZE, _POINTER)
        self.buffer_name = function("ggml_backend_buffer_name", ctypes.c_char_p, _POINTER)
        self.get = function("ggml_backend_tensor_get", None, *transfer)
        self.set = function("ggml_backend_tensor_set", None, *transfer)

    def function(self, name: str, result: Any, *arguments: Any) -> Any:
        if not (found := linking.ggml_function(self._path, name)):
            raise UnsupportedError(f"this library does not export {name}")
        found.restype, found.argtypes = result, arguments
        return found

    def struct(self, address: int) -> Any:
        return self.ffi.cast("struct ggml_tensor *", address)

    def address(self, pointer: Any) -> int:
        return int(self.ffi.cast("uintptr_t", pointer))

    def is_computed(self, address: int) -> bool:
        """Since 2026 a graph holds branches that are not taken, whose memory has other contents."""
        return not self.compute_flag or bool(self.struct(address).flags & self.compute_flag)


ggml_of = cache(Ggml)


@dataclass
class _Visit:
    """One call of a hook. The tensors that it reaches last only as long."""

    is_over: bool = False
    not_computed: int = 0


class Tensor:
    """One node of the graph. Its values can be reached only while the hook that got it runs."""

    def __init__(self, ggml: Ggml, address: int, visit: _Visit) -> None:
        self._ggml, self._visit, self._offset = ggml, visit, 0
        self.address = address
        """It tells the tensors of one graph apart."""
        node = ggml.struct(address)
        self.name: str = ggml.ffi.string(node.name).decode(errors="backslashreplace")
        self.operation: str = ggml.operation(address).decode()
        self.type: str = ggml.type_name(node.type).decode()
        self.source_types: tuple[str, ...] = tuple(
            ggml.type_name(source.type).decode() for source in node.src if source
        )
        self.shape: tuple[int, ...] = tuple(node.ne)[::-1]
        """In numpy's order, which is the reverse of ggml's."""
        self.strides: tuple[int, ...] = tuple(node.nb)[::-1]

    @property
    def is_readable(self) -> bool:
        """False for bf16 and the quantised types, which numpy lacks."""
        return self.type in DTYPES

    @property
    def sources(self) -> tuple["Tensor | None", ...]:
        """The operation's inputs, with None for an optional one that is left out.

        An operation may overwrite its inputs, so read them in `hook_filter`, which comes before it.
        """
        pointers = list(self._struct().src)
        while pointers and not pointers[-1]:
            pointers.pop()
        return tuple(self._other(pointer) if pointer else None for pointer in pointers)

    @property
    def base(self) -> "Tensor":
        """The tensor whose memory this one is a view of, or else this one."""
        viewed = self._struct().view_src
        return self._other(viewed) if viewed else self

    @property
    def parameters(self) -> bytes:
        """ggml's `op_params`."""
        return bytes(self._ggml.ffi.buffer(self._struct().op_params))

    def part(self, start: int, count: int, axis: int) -> "Tensor":
        """Some entries along an axis, so that only those are read or written."""
        if start < 0 or count < 0 or start + count > self.shape[axis]:
            raise ValueError(f"{self.name} has {self.shape[axis]} entries on that axis")
        part, shape = copy.copy(self), list(self.shape)
        part._offset += start * self.strides[axis]
        shape[axis] = count
        part.shape = tuple(shape)
        return part

    def read(self) -> NDArray[Any]:
        """A copy of the values, from whichever device holds them."""
        return self._view(self._numbers())

    def write(self, values: ArrayLike) -> None:
        """Replace the values, for all that is computed from them."""
        data = self._numbers()
        self._view(data)[...] = values
        if data.size:
            self._ggml.set(self.address, data.ctypes.data, self._offset, data.size)

    def read_bytes(self) -> bytes:
        """All the memory that the tensor spans, whatever its type."""
        return self._memory(0, self._ggml.size(self.address)).tobytes()

    def _struct(self) -> Any:
        if self._visit.is_over:
            raise ClosedError(f"{self.name} is gone: read a tensor within the hook")
        return self._ggml.struct(self.address)

    def _other(self, pointer: Any) -> "Tensor":
        return Tensor(self._ggml, self._ggml.address(pointer), self._visit)

    def _numbers(self) -> NDArray[np.uint8]:
        if not self.is_readable:
            raise UnsupportedError(f"{self.name} is of type {self.type}, which numpy lacks")
        steps = zip(self.shape, self.strides, strict=True)
        last = sum((extent - 1) * stride for extent, stride in steps)
        return self._memory(self._offset, last + np.dtype(DTYPES[self.type]).itemsize)

    def _memory(self, offset: int, size: int) -> NDArray[np.uint8]:
        node = self._struct()
        if self.address == self._visit.not_computed:
            raise ClosedError(f"{self.name} is not computed yet: read a tensor within the hook")
        data = np.empty(size if all(self.shape) else 0, np.uint8)
        if data.size:
            buffer = self._ggml.address((node.view_src or node).buffer)
            if not buffer or _REPACKED.search(self._ggml.buffer_name(buffer)):
                raise UnsupportedError(f"the backend keeps {self.name} in a layout of its own")
            self._ggml.get(self.address, data.ctypes.data, offset, data.size)
        return data

    def _view(self, data: NDArray[np.uint8]) -> NDArray[Any]:
        strides = self.strides if data.size else None
        return np.ndarray(self.shape, DTYPES[self.type], data.data, strides=strides)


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
        self._ffi, self._ggml = library.ffi, ggml_of(library)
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
        visit = _Visit(not_computed=address if is_asking else 0)
        try:
            tensor = Tensor(self._ggml, address, visit)
            if is_asking and self._is_wanted:
                return bool(self._is_wanted(tensor))
            self._see(tensor)
        except BaseException as error:
            self._error = error
        finally:
            visit.is_over = True
        return not self._error
