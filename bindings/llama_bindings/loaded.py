"""What a tokenizer and a model share: llama.cpp's handles, from the load until they are freed."""

import operator
import weakref
from collections.abc import Callable
from typing import Any, Self

from llama_bindings.concurrency import Gate
from llama_bindings.errors import TokenRangeError
from llama_bindings.library import Library
from llama_bindings.loading import free


class Loaded:
    vocab_size: int

    def __init__(self, library: Library, handles: dict[str, Any], name: str) -> None:
        """`name` is what an error calls it."""
        self._library, self._handles = library, handles
        free_once = weakref.finalize(self, free, library, handles)
        free_once.atexit = False  # another thread may still be in a call then
        self._gate = Gate(free_once, name)

    def close(self) -> None:
        """Free what was loaded, once calls on other threads have returned.

        In a signal handler that interrupted a call, it returns at once and that call finishes.
        """
        self._gate.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _bind(self, job: str, *offered: str) -> Callable[..., Any]:
        return self._library.bind(job, *offered, **self._handles)

    def _checked(self, token: int) -> int:
        if not 0 <= operator.index(token) < self.vocab_size:
            raise TokenRangeError(f"token id {token} is not in 0..{self.vocab_size - 1}")
        return token
