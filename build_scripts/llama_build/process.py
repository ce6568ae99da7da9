"""Child processes that end when we do, with bounded time and output."""

import contextlib
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, TypeVar

from llama_build.errors import HostError
from llama_build.system import signals
from llama_build.system.children import Child, Keeper, Launch, stopped_members

T = TypeVar("T")
Arguments = Sequence[str | Path] | str

OUTPUT_LIMIT = 16 << 20
# These point at some other repository when we run under a git alias or hook.
GIT_LOCATIONS = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR")
_NOT_INHERITED = (*GIT_LOCATIONS, "GGML_BACKEND_PATH")  # that names another build's plug-in
_PATIENCE = 60  # seconds for which a child may stay stopped, unless its caller knows better
GLANCE = 0.1  # seconds between looks at a child; on Windows, also at Ctrl-C
_LAST_OUTPUT = 2  # seconds to wait for a pipe's end, which a daemon may hold open for ever


@dataclass(frozen=True)
class Finished:
    status: int
    """The exit status; negative for a signal or a Windows exception."""
    output: bytes
    errors: bytes
    timed_out: bool
    flooded: bool
    """Standard output passed `OUTPUT_LIMIT`. Only the end of each stream is kept."""
    seconds: float = 0
    peak_bytes: int = 0
    """Of its largest process, where the system tells; else 0."""

    @property
    def log(self) -> str:
        return (self.output + self.errors).decode(errors="backslashreplace")


def import_path() -> dict[str, str]:
    """Lets a child that is run with our Python import what we do."""
    return {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, filter(None, sys.path)))}


class Runner:
    """Thread-safe."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._children: set[Child] = set()
        self._keeper = Keeper()
        self._stopped = False
        self._unfinished_starts = 0  # Ctrl-C can strike when a child exists, but we lack its id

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
        while not wait([outcome], timeout=GLANCE).done:
            self.check()
        return outcome.result()

    def start(
        self, command: Arguments, env: Mapping[str, str] | None = None, **popen: Any
    ) -> Child:
        """Start a child, with `env` on top of our environment. Hand it back to `reap`."""
        ours = {k: v for k, v in os.environ.items() if k not in _NOT_INHERITED}

        def launch(variables: Mapping[str, str], options: Mapping[str, Any]) -> Child:
            whole = {**ours, **(env or {}), **variables}
            return subprocess.Popen(command, env=whole, **options, **popen)

        try:
            return self.adopt(launch)
        except OSError as error:
            program = command if isinstance(command, str) else command[0]
            raise HostError(f"cannot start {program}: {error.strerror}") from error

    def adopt(self, launch: Launch) -> Child:
        """Look after the child that `launch` starts. Hand it back to `reap`."""
        with self._lock:
            self.check()
            self._unfinished_starts += 1
            child = self._keeper.start(launch)
            self._children.add(child)
            self._unfinished_starts -= 1
        return child

    def reap(self, child: Child) -> int:
        """End a child and whatever it started, and return its status."""
        self._keeper.end(child)
        with contextlib.suppress(OSError), child, self._lock:  # its input may be a broken pipe
            self._children.discard(child)
        return signals.from_popen(child.wait())

    def run(
        self,
        command: Arguments,
        *,
        cwd: Path | None = None,
        env: Mapping[str, str] | None = None,
        stdin: bytes = b"",
        timeout: float | None = None,
        patience: float = _PATIENCE,
        on_output: Callable[[bytes], None] | None = None,
        has_hung: Callable[[int], bool] = lambda _: False,
    ) -> Finished:
        """A child that stays stopped for `patience` seconds, or at the time-out, is an error.

        `on_output` gets its standard output as it comes, on another thread. `has_hung` is asked
        now and then, with the child's id, and can end the wait as the time-out does.
        """
        with tempfile.TemporaryFile() as source:
            source.write(stdin)
            source.seek(0)
            pipe, start = subprocess.PIPE, time.perf_counter()
            child = self.start(command, env, cwd=cwd, stdin=source, stdout=pipe, stderr=pipe)
        pipes, child.stdout, child.stderr = (child.stdout, child.stderr), None, None
        try:
            output, errors = _Reader(pipes[0], on_output), _Reader(pipes[1])  # which close them
            timed_out = not _wait(child, output, timeout, patience, has_hung)
            costs = time.perf_counter() - start, self._keeper.peak_bytes(child)
        finally:
            status = self.reap(child)
        self.check()  # a child that we killed has not crashed
        kept = output.result()
        return Finished(status, kept, errors.result(), timed_out, len(kept) > OUTPUT_LIMIT, *costs)

    def stop(self) -> None:
        with self._lock:
            self._stopped = True
            for child in self._children:
                self._keeper.end(child)
            self._children.clear()
            self._keeper.close(may_have_strays=bool(self._unfinished_starts))


class _Reader(threading.Thread):
    """Keeps the end of what comes through a pipe. Windows cannot wait for two in one thread."""

    def __init__(
        self, pipe: IO[bytes] | None, listener: Callable[[bytes], None] | None = None
    ) -> None:
        super().__init__(daemon=True)
        assert pipe
        self._pipe, self._listener, self._data = pipe, listener, bytearray()
        self.start()

    def run(self) -> None:
        with self._pipe:
            while chunk := os.read(self._pipe.fileno(), 1 << 16):
                self._data += chunk
                del self._data[: -OUTPUT_LIMIT - 1]
                if self._listener:
                    self._listener(chunk)

    def result(self) -> bytes:
        """Call this once the child has ended."""
        self.join(_LAST_OUTPUT)
        return bytes(self._data)


_STOPPED = "a child process was stopped from outside (SIGSTOP), and timed out"


class StopWatch:
    """Notices a process that a signal has stopped: its own timer cannot end it then."""

    def __init__(self, child: Child, patience: float) -> None:
        self._child, self._interval = child, patience / 2
        self._next_look = time.monotonic() + self._interval
        self._stopped: set[tuple[int, float]] = set()

    def look(self) -> None:
        if time.monotonic() < self._next_look:
            return
        before, self._stopped = self._stopped, stopped_members(self._child)
        if before & self._stopped:
            raise HostError(_STOPPED)
        self._next_look = time.monotonic() + self._interval


def _wait(
    child: Child,
    output: _Reader,
    timeout: float | None,
    patience: float,
    has_hung: Callable[[int], bool],
) -> bool:
    """True if the child ended in time."""
    deadline = time.monotonic() + (timeout or float("inf"))
    watch = StopWatch(child, patience)
    while child.poll() is None:
        if time.monotonic() > deadline or has_hung(child.pid):
            if stopped_members(child):
                raise HostError(_STOPPED)
            return False
        watch.look()
        if output.is_alive():  # its end is the promptest sign of the child's
            output.join(GLANCE)
        else:
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(GLANCE)
    return True
