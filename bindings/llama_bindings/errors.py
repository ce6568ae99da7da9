"""Every error that the bindings raise."""


class LlamaError(Exception):
    """Base of all errors in `llama_bindings`."""


class LibraryError(LlamaError):
    """The shared library cannot be opened."""


class HeaderError(LlamaError):
    """`llama.h` is missing, unreadable, or does not belong to the library."""


class LoadError(LlamaError):
    """llama.cpp refused the model file."""


class UnsupportedError(LlamaError):
    """This version of llama.cpp cannot do what was asked."""


class ParameterError(UnsupportedError):
    """The library's header has no such parameter, or it cannot take that value."""


class TokenRangeError(LlamaError, ValueError):
    """A token id is not in the vocabulary."""


class ClosedError(LlamaError, ValueError):
    """A tokenizer or a model was used after `close()`."""
