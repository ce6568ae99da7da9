"""One revision's server, on a free loopback port, for the length of one run."""

import asyncio
import contextlib
import os
import socket
import subprocess
import threading
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import httpx2
import psutil

from llama_bisect.inputs.confinement import Confinement, arguments_for
from llama_bisect.oracles.command.addresses import at_our_address, variables
from llama_bisect.oracles.command.relay import HOST
from llama_build import Host
from llama_build.process import OUTPUT_LIMIT
from llama_build.system.children import Child, leaving_nothing
from llama_build.system.limits import peak_bytes
from llama_build.system.signals import from_popen

_LONGEST_REPLY = 16 * OUTPUT_LIMIT
_LOADING = 503
_SECONDS_TO_ANSWER, _SECONDS_TO_DIE, _SECONDS_BETWEEN_TRIES = 2, 5, 0.05


def _free_port() -> int:
    with socket.create_server((HOST, 0)) as listener:
        return int(listener.getsockname()[1])


class _Log(threading.Thread):
    """Keeps the end of what a server prints, in memory."""

    def __init__(self, pipe: IO[bytes]) -> None:
        super().__init__(daemon=True)
        self._pipe, self.end = pipe, bytearray()
        self.start()

    def run(self) -> None:
        with self._pipe:
            while chunk := os.read(self._pipe.fileno(), 1 << 16):
                self.end += chunk
                del self.end[:-OUTPUT_LIMIT]


async def _exchange(method: str, url: str, timeout: float, **body: Any) -> httpx2.Response:
    """The client's own time-out holds for each read, so a reply that drips would never meet it."""
    client, data = httpx2.AsyncClient(trust_env=False, timeout=None, verify=False), bytearray()
    try:
        async with asyncio.timeout(timeout), client, client.stream(method, url, **body) as reply:
            async for chunk in reply.aiter_bytes():
                data += chunk
                if len(data) > _LONGEST_REPLY:
                    raise TimeoutError
    except TimeoutError:
        raise httpx2.ReadTimeout(f"the reply from {url} did not end") from None
    return httpx2.Response(reply.status_code, content=bytes(data), request=reply.request)


@dataclass(frozen=True)
class Server:
    host: Host
    child: Child
    port: int
    _log: _Log

    @property
    def url(self) -> str:
        return f"http://{HOST}:{self.port}"

    @property
    def log(self) -> str:
        self._log.join(_SECONDS_BETWEEN_TRIES if self.child.poll() is None else _SECONDS_TO_ANSWER)
        return self._log.end.decode(errors="backslashreplace").replace("\r\n", "\n")

    def request(self, method: str, page: str, timeout: float, **body: Any) -> httpx2.Response:
        """Raise `httpx2.TimeoutException` unless the whole reply has come in time."""
        exchange = _exchange(method, self.url + page, timeout, **body)
        return self.host.runner.abandonable(lambda: asyncio.run(exchange))

    def _is_healthy(self, timeout: float = _SECONDS_TO_ANSWER) -> bool:
        """Early servers have no such page, but they listen only once they are ready."""
        try:
            return self.request("GET", "/health", timeout).status_code != _LOADING
        except httpx2.TransportError:
            return False

    def becomes_healthy(self, timeout: float) -> bool:
        deadline = time.monotonic() + timeout
        while self.child.poll() is None and (left := deadline - time.monotonic()) > 0:
            if self._is_healthy(min(left, _SECONDS_TO_ANSWER)):
                return True
            time.sleep(_SECONDS_BETWEEN_TRIES)
        return False

    def has_died(self) -> bool:
        """One that has just dropped a connection may take a moment to be gone."""
        if self.child.poll() is None and not self._is_healthy():
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.child.wait(_SECONDS_TO_DIE)
        return self.has_ended()

    def has_ended(self) -> bool:
        self.host.runner.check()  # one that we ended has not crashed
        return self.child.poll() is not None

    @property
    def status(self) -> int:
        return from_popen(self.child.wait())

    def _processes(self) -> list[psutil.Process]:
        """Those below the child, which is a shell or our keeper."""
        try:
            return psutil.Process(self.child.pid).children(recursive=True)
        except psutil.Error:
            return []

    def peak_bytes(self) -> int:
        peaks = [0]
        for process in self._processes():
            with contextlib.suppress(OSError, psutil.Error):  # it has ended meanwhile
                peaks.append(peak_bytes(process.pid))
        return max(peaks)

    def stop(self) -> None:
        """The keeper is left to collect them, so that their memory is free before the next run."""
        if self.child.poll() is None and (processes := self._processes()):
            for process in processes:
                with contextlib.suppress(psutil.Error):
                    process.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.child.wait(_SECONDS_TO_DIE)


@contextlib.contextmanager
def serving(
    host: Host,
    line: str,
    env: Mapping[str, str],
    cwd: Path | None = None,
    confinement: Confinement | None = None,
) -> Iterator[Server]:
    """By default it runs in an empty folder, since ggml loads plug-ins from there."""
    port = _free_port()
    for_scripts = {"LLAMA_ARG_HOST": HOST, "LLAMA_ARG_PORT": str(port)}
    with host.cache.temporary() as scratch:
        shell = arguments_for(at_our_address(line, port), env, confinement)
        child = host.runner.start(
            leaving_nothing(shell, scratch / "costs"),
            {**env, **variables(port), **for_scripts},
            cwd=cwd or scratch,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        try:
            pipe, child.stdout = child.stdout, None  # the log's thread closes it
            assert pipe
            server = Server(host, child, port, _Log(pipe))
            yield server
            server.stop()
        finally:
            host.runner.reap(child)
