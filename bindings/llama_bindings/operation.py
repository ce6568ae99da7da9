"""One operation with its inputs, which any libllama's ggml can compute with no model."""

import contextlib
import ctypes
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llama_bindings.errors import LlamaError, UnsupportedError
from llama_bindings.header import load_declarations
from llama_bindings.library import open_library
from llama_bindings.tensors import DTYPES, ggml_of

_POINTER, _SIZE, _INT = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
_CONTEXT_BYTES = 1 << 22  # for a graph and a few tensors, without their values
_FAMILIES = {"GGML_OP_UNARY": "ggml_unary_op", "GGML_OP_GLU": "ggml_glu_op"}
_ENUMS = ("ggml_type", "ggml_op", "ggml_prec", *_FAMILIES.values())
_CPU_DEVICE = 0
_PLACES_OF_THE_PRECISION = {"MUL_MAT": (0,), "FLASH_ATTN_EXT": (1, 2, 3)}  # over the eras
_NUMBERS_OF_F32 = (1, 10)


class _InitParams(ctypes.Structure):
    _fields_ = (("mem_size", _SIZE), ("mem_buffer", _POINTER), ("no_alloc", ctypes.c_bool))


@dataclass(frozen=True)
class Operand:
    type: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    data: bytes = b""
    is_a_weight: bool = False


@dataclass(frozen=True)
class Operation:
    """Operations and types go by name, since their numbers change."""

    name: str
    parameters: bytes
    sources: tuple[Operand | None, ...]
    result: Operand

    def compute(self, library: Path, on_a_gpu: bool = False) -> NDArray[Any]:
        """Nothing is freed, and ggml aborts on what it does not expect, so call it in a child."""
        return _Computation(library, on_a_gpu).run(self)


class _Computation:
    def __init__(self, path: Path, on_a_gpu: bool) -> None:
        library = open_library(path, None)
        self._ggml = ggml_of(library)
        enums = [f"enum {name}" for name in _ENUMS]
        self._constants = load_declarations(library.header, enums).ffi
        self._backend = self._open_gpu() if on_a_gpu else self._open_cpu()

    def _call(self, name: str, *arguments: Any, result: Any = _POINTER) -> Any:
        """A plain int is a pointer."""
        kinds = [_POINTER if isinstance(it, int | None) else type(it) for it in arguments]
        return self._ggml.function(name, result, *kinds)(*arguments)

    def _open_cpu(self) -> int:
        try:
            return int(self._call("ggml_backend_cpu_init"))
        except UnsupportedError:  # the CPU's backend is a plug-in
            return int(self._call("ggml_backend_init_by_type", _INT(_CPU_DEVICE), None))

    def _open_gpu(self) -> int:
        backend = self._call("ggml_backend_init_best")
        if (
            not backend
            or self._call("ggml_backend_name", backend, result=ctypes.c_char_p) == b"CPU"
        ):
            raise UnsupportedError("ggml has found no GPU")
        return int(backend)

    def _constant(self, name: str) -> int | None:
        try:
            return int(self._constants.integer_const(name))
        except AttributeError:
            return None

    def _new(self, context: int, operand: Operand) -> int:
        if (kind := self._constant(f"GGML_TYPE_{operand.type.upper()}")) is None:
            raise UnsupportedError(f"this version of ggml has no type {operand.type}")
        extents = (ctypes.c_int64 * 4)(*operand.shape[::-1])
        address = self._call(
            "ggml_new_tensor", context, _INT(kind), _INT(4), ctypes.addressof(extents)
        )
        self._ggml.struct(address).nb = list(operand.strides[::-1])
        return int(address)

    def _set_operation(self, node: Any, operation: Operation) -> None:
        parameters = self._ggml.ffi.buffer(node.op_params)
        parameters[:] = operation.parameters.ljust(len(parameters), b"\0")[: len(parameters)]
        if (number := self._constant(f"GGML_OP_{operation.name}")) is not None:
            node.op = number
            return
        for family, members in _FAMILIES.items():
            if (number := self._constant(f"{members.upper()}_{operation.name}")) is not None:
                node.op, node.op_params[0] = self._constant(family), number
                return
        raise UnsupportedError(f"this version of ggml has no operation {operation.name}")

    def _set_precision(self, result: int, name: str) -> None:
        """Its number and its place among the parameters have changed, so it is set anew."""
        parameters, f32 = self._ggml.struct(result).op_params, self._constant("GGML_PREC_F32")
        for at in (places := _PLACES_OF_THE_PRECISION.get(name, ())):
            if parameters[at] in _NUMBERS_OF_F32 and f32 is not None:
                parameters[at] = 0
                parameters[places[-1]] = f32
                with contextlib.suppress(UnsupportedError):  # only the newest have no such function
                    self._call(f"ggml_{name.lower()}_set_prec", result, _INT(f32), result=None)
                return

    def _repacking_buffers(self) -> Iterator[int]:
        try:
            device = self._call("ggml_backend_get_device", self._backend)
            registry = self._call("ggml_backend_dev_backend_reg", device)
        except UnsupportedError:
            return
        name = ctypes.c_char_p(b"ggml_backend_dev_get_extra_bufts")
        if function := self._call("ggml_backend_reg_get_proc_address", registry, name):
            kinds = ctypes.CFUNCTYPE(ctypes.POINTER(_POINTER), _POINTER)(function)(device)
            yield from itertools.takewhile(bool, (kinds[at] for at in itertools.count()))

    def _is_supported(self, result: int) -> bool:
        return bool(
            self._call("ggml_backend_supports_op", self._backend, result, result=ctypes.c_bool)
        )

    def _place_weight(self, context: int, weight: int, result: int) -> None:
        """Repack it if the backend offers to, as llama.cpp does, since other kernels then run."""
        node = self._ggml.struct(weight)
        for kind in self._repacking_buffers():
            trial = self._call("ggml_backend_buft_alloc_buffer", kind, _SIZE(0))
            node.buffer = self._ggml.ffi.cast("void *", trial)
            is_offered, node.buffer = self._is_supported(result), self._ggml.ffi.NULL
            if is_offered:
                self._call("ggml_backend_alloc_ctx_tensors_from_buft", context, kind)
                return
        self._call("ggml_backend_alloc_ctx_tensors", context, self._backend)

    def run(self, operation: Operation) -> NDArray[Any]:
        ggml, size = self._ggml, _InitParams(_CONTEXT_BYTES, None, True)
        context, of_weight = self._call("ggml_init", size), self._call("ggml_init", size)
        result = self._new(context, operation.result)
        self._set_operation(node := ggml.struct(result), operation)
        self._set_precision(result, operation.name)
        operands = {}
        for at, operand in enumerate(operation.sources):
            if operand:
                is_matrix = at == 0 and operand.is_a_weight
                address = self._new(of_weight if is_matrix else context, operand)
                if len(operand.data) != ggml.size(address):
                    raise LlamaError(f"input {at} does not have the size of its type and shape")
                node.src[at], operands[address] = ggml.struct(address), operand
        if not self._is_supported(result):
            raise UnsupportedError(f"this backend does not compute this {operation.name}")
        if (first := operation.sources[0]) and first.is_a_weight:
            self._place_weight(of_weight, ggml.address(node.src[0]), result)
        if not self._call("ggml_backend_alloc_ctx_tensors", context, self._backend):
            raise LlamaError("ggml failed to allocate the operation's tensors")
        for address, operand in operands.items():
            ggml.set(address, operand.data, 0, len(operand.data))
        graph = self._call("ggml_new_graph", context)
        self._call("ggml_build_forward_expand", graph, result, result=None)
        self._call("ggml_backend_graph_compute", self._backend, graph, result=None)
        values = np.empty(math.prod(operation.result.shape), DTYPES[operation.result.type])
        ggml.get(result, values.ctypes.data, 0, min(values.nbytes, ggml.size(result)))
        return values.reshape(operation.result.shape)
