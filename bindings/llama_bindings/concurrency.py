"""What keeps a library safe among threads, forks and signal handlers."""

import contextlib
import os
import threading
import time
import weakref
from collections.abc import Callable
from threading import get_ident

from llama_bindings.errors import ClosedError

_POLL_SECONDS = 0.001
# An open takes about a second. One that takes longer may be waiting for the thread that forks.
_FORK_WAIT_SECONDS = 5


class Gate:
    """Frees what was loaded once it is closed and no call uses it: cffi releases the GIL.

    It has no lock, which a signal handler or a forked child could find taken for good. A call
    signs in before it reads `_closed`, and `close` sets that before it reads who is in.
    """

    def __init__(self, free: Callable[[], object], name: str) -> None:
        """`free` may be called again, and must then do nothing."""
        self._free, self._name = free, name
        self._callers: list[int] = []  # a thread id for each call in flight
        self._closed = False
        _gates.add(self)

    def __enter__(self) -> None:
        self._callers.append(get_ident())
        if self._closed:
            self.__exit__()
            raise ClosedError(f"the {self._name} is closed")

    def __exit__(self, *_: object) -> None:
        self._callers.remove(get_ident())
        if self._closed and not self._callers:
            self._free()

    def close(self) -> None:
        self._closed = True
        if get_ident() in self._callers:
            return  # this thread's own call was interrupted; the last call to end will free
        while self._callers:
            time.sleep(_POLL_SECONDS)
        self._free()

    def forget_other_threads(self) -> None:
        self._callers = [caller for caller in self._callers if caller == get_ident()]


_gates: weakref.WeakSet[Gate] = weakref.WeakSet()
_loading = threading.RLock()


def loading() -> contextlib.AbstractContextManager[object]:
    """Held to open a library or load a model: llama.cpp's logger is not thread-safe."""
    return _loading


def _before_fork() -> None:
    # A load takes locks inside ggml and the dynamic linker, which a child could not undo.
    _loading.acquire(timeout=_FORK_WAIT_SECONDS)


def _after_fork_in_parent() -> None:
    with contextlib.suppress(RuntimeError):  # the wait ran out, so the lock is not ours
        _loading.release()


def _after_fork_in_child() -> None:
    global _loading
    _loading = threading.RLock()
    for gate in _gates:
        gate.forget_other_threads()


if hasattr(os, "register_at_fork"):  # Windows does not fork
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=_after_fork_in_parent,
        after_in_child=_after_fork_in_child,
    )
