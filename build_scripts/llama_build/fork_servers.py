"""Run a Python script many times, and pay for its imports once."""

import contextlib
import os
import pickle
import threading
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import wait
from pathlib import Path
from subprocess import PIPE

from llama_build.process import GLANCE, OUTPUT_LIMIT, Finished, Runner, StopWatch
from llama_build.system.children import Child
from llama_build.system.forks import SERVE
from llama_build.system.limits import CAN_FORK, memory_limits


@dataclass
class _Server:
    child: Child
    kind: Hashable
    """Its command, and all that it inherited from us."""
    served: set[Hashable] = field(default_factory=set)


class ForkServers:
    """Thread-safe. Where there is no safe fork, each run is a new process."""

    def __init__(self, runner: Runner, most_idle: int) -> None:
        self._runner, self._most_idle = runner, most_idle
        self._idle: list[_Server] = []
        self._lock = threading.Lock()

    def run(
        self,
        command: Sequence[str],
        task: Hashable,
        cwd: Path,
        env: Mapping[str, str],
        patience: float,
    ) -> Finished:
        """No server does a `task` twice.

        Its forks share a layout of memory, in which a flaky fault could seem steady.
        """
        if not CAN_FORK:
            return self._runner.run(command, cwd=cwd, env=env, patience=patience)
        kind = repr((command, {**os.environ, **env}, memory_limits()))
        if not (server := self._take(kind, task)):
            pipes = dict.fromkeys(("stdin", "stdout", "stderr"), PIPE)
            child = self._runner.start(command, {**env, SERVE: "1"}, cwd=cwd, **pipes)
            server = _Server(child, kind)
        server.served.add(task)
        try:
            status, output = self._ask(server.child, cwd, patience)
        except BaseException:
            self._runner.reap(server.child)
            raise
        if status is None:
            status = self._runner.reap(server.child)
        else:
            self._keep(server)
        self._runner.check()  # a child that we killed has not crashed
        return Finished(status, b"", output, timed_out=False, flooded=False)

    def _ask(self, child: Child, folder: Path, patience: float) -> tuple[int | None, bytes]:
        """There is no status if the server itself has ended."""
        assert child.stdin and child.stdout and child.stderr
        with contextlib.suppress(BrokenPipeError, EOFError, pickle.UnpicklingError):
            child.stdin.write(pickle.dumps((os.path.abspath(folder), OUTPUT_LIMIT)))
            child.stdin.flush()
            watch = StopWatch(child, patience)
            while not wait([child.stdout.fileno()], GLANCE):
                watch.look()
            status, output = pickle.load(child.stdout)
            return status, output
        last_words = child.stderr.read()
        child.wait()
        return None, last_words

    def _take(self, kind: Hashable, task: Hashable) -> _Server | None:
        with self._lock:
            for server in self._idle[::-1]:
                if server.kind == kind and task not in server.served:
                    self._idle.remove(server)
                    return server
        return None

    def _keep(self, server: _Server) -> None:
        with self._lock:
            self._idle.append(server)
            if len(self._idle) > self._most_idle:
                self._runner.reap(self._idle.pop(0).child)

    def close(self) -> None:
        with self._lock:
            while self._idle:
                self._runner.reap(self._idle.pop().child)
