"""llama.cpp's tokenizer and models, called through cffi in any libllama since 2023.

Every probe is a new process that imports this package, so what is slow to import and seldom needed
is imported where it is used.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from llama_bindings.decoding import Decoder
from llama_bindings.errors import (
    ClosedError,
    HeaderError,
    LibraryError,
    LlamaError,
    LoadError,
    ParameterError,
    TokenRangeError,
    UnsupportedError,
)
from llama_bindings.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llama_bindings.context import State
    from llama_bindings.model import Model
    from llama_bindings.tensors import Tensor

__all__ = [
    "ClosedError",
    "Decoder",
    "HeaderError",
    "LibraryError",
    "LlamaError",
    "LoadError",
    "Model",
    "ParameterError",
    "State",
    "Tensor",
    "TokenRangeError",
    "Tokenizer",
    "UnsupportedError",
]

_NEED_NUMPY = {"Model": "model", "State": "context", "Tensor": "tensors"}


def __getattr__(name: str) -> Any:
    """A program that only tokenizes does not wait for numpy."""
    if name not in _NEED_NUMPY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_NEED_NUMPY[name]}"), name)
