"""Child processes that end when we do, with bounded time and output."""

import contextlib
import os
import selectors
import subprocess
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from llama_build.errors import HostError
from llama_build.system import reaper

T = TypeVar("T")
Child = subprocess.Popen[bytes]

OUTPUT_LIMIT = 16 << 20
# These point at some other repository when we run under a git alias or hook.
GIT_LOCATIONS = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR")
_PATIENCE = 60  # seconds for which a child may stay stopped, unless its caller knows better


@dataclass(frozen=True)
class Finished:
    status: int
    """The exit status, or minus the signal."""
    output: bytes
    errors: bytes
    timed_out: bool
    flooded: bool
    """Standard output passed `OUTPUT_LIMIT`. Only the end of each stream is kept."""

    @property
    def log(self) -> str:
        return (self.output + self.errors).decode(errors="backslashreplace")


def _end(child: Child) -> None:
    if child.poll() is None:
        reaper.end_tree(child.pid)
    else:
        reaper.end_group(child.pid)


class Runner:
    """Starts each child in a process group of its own. Thread-safe."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._children: set[Child] = set()
        self._guardian: Child | None = None
        self._stopped = False
        self._mark = f"LLAMA_BISECT_RUN_{uuid.uuid4().hex}"

    def check(self) -> None:
        """Make a thread that is still at work give up once the runner has been stopped."""
        if self._stopped:
            raise HostError("the run was stopped, or its Lab is closed")

    def abandonable(self, work: Callable[[], T]) -> T:
        """Do something that may block in a socket, without making `stop` wait for it."""
        outcome: Future[T] = Future()

        def perform() -> None:
            try:
                outcome.set_result(work())
            except Exception as error:
                outcome.set_exception(error)

        threading.Thread(target=perform, daemon=True).start()
        while not wait([outcome], timeout=0.1).done:
            self.check()
        return outcome.result()

    def start(
        self, command: Sequence[str | Path], env: Mapping[str, str] | None = None, **popen: Any
    ) -> Child:
        """Start a child, with `env` on top of our environment. Hand it back to `reap`."""
        ours = {k: v for k, v in os.environ.items() if k not in GIT_LOCATIONS}

        def launch(mark: Mapping[str, str]) -> Child:
            whole = {**ours, **(env or {}), **mark}
            return subprocess.Popen(command, env=whole, start_new_session=True, **popen)

        try:
            return self.adopt(launch)
        except OSError as error:
            raise HostError(f"cannot start {command[0]}: {error.strerror}") from error

    def adopt(self, launch: Callable[[Mapping[str, str]], Child]) -> Child:
        """Look after a child that `launch` starts in a new session. Hand it back to `reap`.

        `launch` adds its argument to the child's environment. If we are killed, the guardian finds
        our children by that, even one that we had no time to tell it of.
        """
        with self._lock:
            self.check()
            self._guardian = self._guardian or subprocess.Popen(
                reaper.command("guard", self._mark),
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                bufsize=0,
                start_new_session=True,
            )
            child = launch({self._mark: "1"})
            self._children.add(child)
        return child

    def reap(self, child: Child) -> int:
        """End a child and whatever it started, and return its status."""
        _end(child)
        with contextlib.suppress(BrokenPipeError), child, self._lock:
            self._children.discard(child)
        return child.wait()

    def run(
        self,
        command: Sequence[str | Path],
        *,
        cwd: Path | None = None,
        env: Mapping[str, str] | None = None,
        stdin: bytes = b"",
        timeout: float | None = None,
        patience: float = _PATIENCE,
    ) -> Finished:
        """A child that stays stopped for `patience` seconds, or at the time-out, is an error."""
        with tempfile.TemporaryFile() as source:
            source.write(stdin)
            source.seek(0)
            pipe = subprocess.PIPE
            child = self.start(command, env, cwd=cwd, stdin=source, stdout=pipe, stderr=pipe)
        try:
            output, errors, timed_out = _drain(child, timeout, patience)
        finally:
            status = self.reap(child)
        self.check()  # a child that we killed has not crashed
        return Finished(status, output, errors, timed_out, len(output) > OUTPUT_LIMIT)

    def stop(self) -> None:
        with self._lock:
            self._stopped = True
            for child in self._children:
                _end(child)
            self._children.clear()
            if self._guardian:
                self._guardian.kill()
                self._guardian.communicate()
                self._guardian = None


_STOPPED = "a child process was stopped from outside (SIGSTOP), and timed out"


class _StopWatch:
    """Notices a process that a signal has stopped: its own timer cannot end it then."""

    def __init__(self, leader: int, patience: float) -> None:
        self._leader, self._interval = leader, patience / 2
        self._next_look = time.monotonic() + self._interval
        self._stopped: set[tuple[int, float]] = set()

    def look(self) -> None:
        if time.monotonic() < self._next_look:
            return
        before, self._stopped = self._stopped, reaper.stopped_members(self._leader)
        if before & self._stopped:
            raise HostError(_STOPPED)
        self._next_look = time.monotonic() + self._interval


def _drain(child: Child, timeout: float | None, patience: float) -> tuple[bytes, bytes, bool]:
    """Read a child's output and errors until it ends. The third value says that it timed out."""
    deadline = time.monotonic() + (timeout or float("inf"))
    watch = _StopWatch(child.pid, patience)
    output, errors = bytearray(), bytearray()
    assert child.stdout and child.stderr
    with selectors.DefaultSelector() as selector:
        selector.register(child.stdout, selectors.EVENT_READ, output)
        selector.register(child.stderr, selectors.EVENT_READ, errors)
        while True:
            if child.poll() is not None:
                reaper.end_group(child.pid)
                ready = selector.select(0)
                if not ready:  # a grandchild may hold the pipes open for ever
                    return bytes(output), bytes(errors), False
            elif time.monotonic() > deadline:
                if reaper.stopped_members(child.pid):
                    raise HostError(_STOPPED)
                return bytes(output), bytes(errors), True
            else:
                watch.look()
                ready = selector.select(0.1 if selector.get_map() else 0.001)
            for key, _ in ready:
                if chunk := os.read(key.fd, 1 << 16):
                    key.data.extend(chunk)
                    del key.data[: -OUTPUT_LIMIT - 1]
                else:
                    selector.unregister(key.fileobj)
