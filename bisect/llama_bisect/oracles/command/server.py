"""One revision's server, on a free loopback port, for the length of one run."""

import asyncio
import contextlib
import os
import re
import socket
import subprocess
import threading
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import IO, Any

import httpx2
import psutil

from llama_build import Host
from llama_build.process import OUTPUT_LIMIT
from llama_build.system.children import Child, leaving_nothing
from llama_build.system.limits import peak_bytes
from llama_build.system.shells import users_shell
from llama_build.system.signals import from_popen

_HOST = "127.0.0.1"
_PROGRAM = re.compile(r"(?<![\w.=:-])(llama-server(\.exe)?[\"']?|llama +server?)(?=\s|$)")
_VALUE = r"""(?:"[^"]*"|'[^']*'|(?:\$\([^)]*\)|`[^`]*`|[^\s;&|)"'])+)"""
_GAP = r"(?:[\s=]|[\\^`]\r?\n)+"  # with the continued lines of sh, cmd and PowerShell
_HOST_OPTION = re.compile(rf"""((?<![\w-])(["']?)--host\2{_GAP}|\bLLAMA_ARG_HOST=){_VALUE}""")
_PORT_OPTION = re.compile(rf"\s--port{_GAP}{_VALUE}")
_LONGEST_REPLY = 16 * OUTPUT_LIMIT
_LOADING = 503
_SECONDS_TO_ANSWER, _SECONDS_TO_DIE, _SECONDS_BETWEEN_TRIES = 2, 5, 0.05


def at_our_address(line: str, port: int) -> str:
    """A reporter's command has an address of its own, which may be taken, or open to the world."""
    line = _HOST_OPTION.sub(rf"\g<1>{_HOST}", line)
    program = _PROGRAM.search(line)
    if not program or "LLAMA_BISECT_PORT" in line:
        return line
    arguments = _PORT_OPTION.sub("", line[program.end() :])
    host = "" if "--host" in arguments else f" --host {_HOST}"
    return f"{line[: program.end()]}{host} --port {port}{arguments}"


def _free_port() -> int:
    with socket.create_server((_HOST, 0)) as listener:
        return int(listener.getsockname()[1])


def _variables(port: int) -> dict[str, str]:
    unproxied = [os.environ.get("no_proxy") or os.environ.get("NO_PROXY"), _HOST]
    return {
        "LLAMA_BISECT_URL": f"http://{_HOST}:{port}",
        "LLAMA_BISECT_PORT": str(port),
        "no_proxy": ",".join(filter(None, unproxied)),
    }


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
    variables: dict[str, str]
    _log: _Log

    @property
    def url(self) -> str:
        return self.variables["LLAMA_BISECT_URL"]

    @property
    def log(self) -> str:
        self._log.join(_SECONDS_BETWEEN_TRIES if self.child.poll() is None else _SECONDS_TO_ANSWER)
        return self._log.end.decode(errors="backslashreplace")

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
def serving(host: Host, line: str, env: Mapping[str, str], here: bool = True) -> Iterator[Server]:
    """Unless it must run `here`, it gets an empty folder, since ggml loads plug-ins from there."""
    port = _free_port()
    variables = _variables(port)
    for_scripts = {"LLAMA_ARG_HOST": _HOST, "LLAMA_ARG_PORT": str(port)}
    with host.cache.temporary() as scratch:
        shell = users_shell().running(at_our_address(line, port))
        child = host.runner.start(
            leaving_nothing(shell, scratch / "costs"),
            {**env, **variables, **for_scripts},
            cwd=None if here else scratch,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        try:
            pipe, child.stdout = child.stdout, None  # the log's thread closes it
            assert pipe
            server = Server(host, child, variables, _Log(pipe))
            yield server
            server.stop()
        finally:
            host.runner.reap(child)
