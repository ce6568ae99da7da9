"""One revision's server, on a free loopback port, for the length of one run."""

import contextlib
import os
import re
import socket
import subprocess
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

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
_ADDRESS = re.compile(r"\s--(host|port)[ =]+[^\s;&|)]+")
_LOADING = 503
_SECONDS_TO_ANSWER, _SECONDS_TO_DIE, _SECONDS_BETWEEN_TRIES = 2, 5, 0.05


def at_our_address(line: str, port: int) -> str:
    """A reporter's command has an address of its own, which may be taken, or open to the world."""
    program = _PROGRAM.search(line)
    if not program or "LLAMA_BISECT_PORT" in line:
        return line
    arguments = _ADDRESS.sub("", line[program.end() :])
    return f"{line[: program.end()]} --host {_HOST} --port {port}{arguments}"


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


@dataclass(frozen=True)
class Server:
    host: Host
    child: Child
    client: httpx2.Client
    variables: dict[str, str]
    log_file: Path

    @property
    def url(self) -> str:
        return self.variables["LLAMA_BISECT_URL"]

    @property
    def log(self) -> str:
        with self.log_file.open("rb") as file:
            file.seek(max(0, self.log_file.stat().st_size - OUTPUT_LIMIT))
            return file.read().decode(errors="backslashreplace")

    def _is_healthy(self) -> bool:
        """Early servers have no such page, but they listen only once they are ready."""
        try:
            return self.client.get(f"{self.url}/health").status_code != _LOADING
        except httpx2.TransportError:
            return False

    def becomes_healthy(self, timeout: float) -> bool:
        deadline = time.monotonic() + timeout
        while self.child.poll() is None and time.monotonic() < deadline:
            if self._is_healthy():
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
def serving(host: Host, line: str, env: Mapping[str, str]) -> Iterator[Server]:
    port = _free_port()
    variables = _variables(port)
    for_scripts = {"LLAMA_ARG_HOST": _HOST, "LLAMA_ARG_PORT": str(port)}
    with (
        host.cache.temporary() as scratch,
        (scratch / "log").open("wb") as log,
        httpx2.Client(trust_env=False, timeout=_SECONDS_TO_ANSWER) as client,
    ):
        shell = users_shell().running(at_our_address(line, port))
        child = host.runner.start(
            leaving_nothing(shell, scratch / "costs"),
            {**env, **variables, **for_scripts},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
        )
        try:
            server = Server(host, child, client, variables, scratch / "log")
            yield server
            server.stop()
        finally:
            host.runner.reap(child)
