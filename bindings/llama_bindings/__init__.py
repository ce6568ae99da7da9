"""llama.cpp's tokenizer, called through cffi in any libllama since spring 2023."""

from llama_bindings.errors import (
    ClosedError,
    HeaderError,
    LibraryError,
    LlamaError,
    LoadError,
    TokenRangeError,
    UnsupportedError,
)
from llama_bindings.tokenizer import Tokenizer

__all__ = [
    "ClosedError",
    "HeaderError",
    "LibraryError",
    "LlamaError",
    "LoadError",
    "TokenRangeError",
    "Tokenizer",
    "UnsupportedError",
]
