"""The file with one operation, its inputs and two outputs, and the child that replays it."""

import json
import math
import operator
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from llama_bindings import ParameterError, Tensor
from llama_bindings.operation import Operand, Operation
from llama_bindings.tensors import DTYPES
from llama_bisect.inputs.gguf_metadata import Weight
from llama_bisect.oracles.output.divergence import Numbers
from llama_bisect.oracles.output.opening import serve_a_model
from llama_bisect.oracles.output.operations.graph import weight_name
from llama_bisect.oracles.output.operations.precision import relative_error

_FORMAT = 1
_MOST_BYTES = 16 << 30  # a layer's experts are one tensor
_MOST_SOURCES = 10
_FIELDS = ("type", "shape", "strides", "is_a_weight")


def operation_of(tensor: Tensor, weights: Mapping[str, Weight]) -> Operation:
    """Call it before the operation runs, since that may overwrite its inputs."""

    def operand(source: Tensor) -> Operand:
        weight = weights.get(weight_name(source)) if source.base is source else None
        data = weight.read() if weight else source.read_bytes()
        return Operand(source.type, source.shape, source.strides, data, bool(weight))

    sources = tuple(operand(source) if source else None for source in tensor.sources)
    strides = tuple(4 * math.prod(tensor.shape[axis + 1 :]) for axis in range(4))
    result = Operand(tensor.type, tensor.shape, strides)
    return Operation(tensor.operation, tensor.parameters, sources, result)


@dataclass(frozen=True)
class Saved:
    operation: Operation
    before: Numbers
    after: Numbers
    """The two outputs have a row for each token. Of a long batch they hold only the last."""
    finding: str

    def write(self, path: Path) -> None:
        operation = self.operation
        operands = [
            it and {name: getattr(it, name) for name in _FIELDS} for it in operation.sources
        ]
        about = {
            "format": _FORMAT,
            "operation": operation.name,
            "parameters": operation.parameters.hex(),
            "sources": operands,
            "result": {name: getattr(operation.result, name) for name in _FIELDS},
            "finding": self.finding,
        }
        arrays: dict[str, Any] = {"about": json.dumps(about), "before": self.before}
        for at, source in enumerate(operation.sources):
            arrays |= {f"source{at}": np.frombuffer(source.data, np.uint8)} if source else {}
        np.savez_compressed(path, after=self.after, **arrays)

    @classmethod
    def read(cls, path: Path) -> "Saved":
        """Raises `ParameterError` if it is not such a file."""
        try:
            with zipfile.ZipFile(path) as archive:
                if sum(member.file_size for member in archive.infolist()) > _MOST_BYTES:
                    raise ValueError("it unpacks to more than the limit of 16 GiB")
            with np.load(path) as arrays:
                return cls._of(json.loads(str(arrays["about"])), arrays)
        except OSError as error:
            raise ParameterError(error.strerror or str(error)) from error
        except Exception as error:  # zipfile, zlib, numpy and json each have their own
            raise ParameterError(f"it is no operation that --explain saved: {error}") from error

    @classmethod
    def _of(cls, about: dict[str, Any], arrays: Mapping[str, Numbers]) -> "Saved":
        if about["format"] != _FORMAT:
            raise ValueError(f"its format is {about['format']}, and this release reads {_FORMAT}")
        sources = tuple(
            _operand(fields, arrays[f"source{at}"].tobytes()) if fields else None
            for at, fields in enumerate(about["sources"])
        )
        result, before, after = _operand(about["result"]), arrays["before"], arrays["after"]
        if not 0 < len(sources) <= _MOST_SOURCES or result.type not in DTYPES:
            raise ValueError("its inputs or its result are not those of an operation")
        is_a_part = before.ndim == 2 and 0 < before.size <= math.prod(result.shape)
        if not is_a_part or before.shape != after.shape or before.dtype != DTYPES[result.type]:
            raise ValueError("its outputs do not fit its operation")
        name, parameters = str(about["operation"]), bytes.fromhex(about["parameters"])
        return cls(
            Operation(name, parameters, sources, result), before, after, str(about["finding"])
        )


def _operand(fields: dict[str, Any], data: bytes = b"") -> Operand:
    shape, strides = (tuple(map(operator.index, fields[name])) for name in ("shape", "strides"))
    if not len(shape) == len(strides) == 4 or not all(
        0 < it < _MOST_BYTES for it in shape + strides
    ):
        raise ValueError(f"a tensor has the shape {shape} and the strides {strides}")
    return Operand(str(fields["type"]), shape, strides, data, bool(fields["is_a_weight"]))


def _replay(request: dict[str, Any]) -> tuple[float, float]:
    """The result's relative errors against the two saved outputs."""
    saved = Saved.read(Path(request["model"]))
    values = saved.operation.compute(Path(request["library"]), request["on_a_gpu"])
    values = values.ravel()[-saved.before.size :]
    before, after = (relative_error(it, values, len(it)) for it in (saved.before, saved.after))
    return before, after


if __name__ == "__main__":
    serve_a_model(_replay)
