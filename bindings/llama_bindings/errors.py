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


class TokenRangeError(LlamaError, ValueError):
    """A token id is not in the vocabulary."""


class ClosedError(LlamaError, ValueError):
    """The tokenizer was used after `close()`."""
