"""Calls to the workers of a Dask cluster. All that we know of Dask is here."""

import contextlib
import logging
import time
import uuid
from collections.abc import Callable
from concurrent.futures import CancelledError
from typing import Any, TypeVar

import distributed

from llama_bisect.cluster import serving
from llama_bisect.cluster.messages import SECONDS_BETWEEN_CALLS, Expired, Session
from llama_build import Host, HostError, InputError

T = TypeVar("T")

_SECONDS_TO_CONNECT = 15
_SECONDS_TO_LEAVE = 3  # a worker that is being ended may first report that its children died
_GLANCE = 0.1


class WorkerLost(Exception):
    pass


class Connection:
    def __init__(self, host: Host, address: str, session: Session) -> None:
        self._host, self._session = host, session
        self._is_closed = False
        logging.getLogger("distributed").setLevel(logging.CRITICAL)  # we word what matters of it

        def connect() -> Any:
            # A client with a bad address hangs at exit.
            _, port = distributed.comm.get_address_host_port(address)
            if not 0 < port < 1 << 16:
                raise ValueError(port)
            return distributed.Client(address, timeout=_SECONDS_TO_CONNECT, set_as_default=False)

        try:
            self._client = host.runner.abandonable(connect)
        except (ValueError, ImportError) as error:
            raise InputError(f"--scheduler takes tcp://HOST:PORT, not {address!r}") from error
        except OSError as error:
            raise HostError(f"cannot reach a Dask scheduler at {address}") from error

    def _ask(self, question: Callable[[], T]) -> T:
        """Of the scheduler."""
        try:
            return self._host.runner.abandonable(question)
        except (OSError, CancelledError, distributed.client.ClosedClientError) as error:
            raise HostError("the connection to the scheduler is lost") from error

    def workers(self) -> dict[str, set[str]]:
        """Their addresses, and the resources that each was started with."""
        found = self._ask(lambda: self._client.sync(self._client.scheduler.identity, n_workers=-1))
        return {address: set(facts["resources"]) for address, facts in found["workers"].items()}

    def _is_there(self, worker: str) -> bool:
        return worker in self._ask(self._client.nthreads)

    def has_left(self, worker: str) -> bool:
        """Waits for a moment to see."""
        deadline = time.monotonic() + _SECONDS_TO_LEAVE
        while time.monotonic() < deadline:
            if not self._is_there(worker):
                return True
            time.sleep(_GLANCE)
        return False

    def call(self, worker: str, function: Callable[..., T], *arguments: object) -> T | Exception:
        """At once, even if the worker is busy. An error is returned."""

        def run() -> Any:
            return self._client.run(function, *arguments, workers=[worker], on_error="return")

        answer: T | Exception = self._ask(run)[worker]
        return answer

    def perform(self, worker: str, package: bytes) -> bytes:
        """When the worker has a thread free. Raises `WorkerLost`, and `Expired`."""
        if self._is_closed:
            raise HostError("the run was stopped, or its Lab is closed")
        task = self._client.submit(
            serving.perform,
            self._session,
            package,
            key=f"llama-bisect-{uuid.uuid4().hex}",
            workers=[worker],
        )
        try:
            while True:
                with contextlib.suppress(TimeoutError):
                    reply: bytes = task.result(SECONDS_BETWEEN_CALLS)
                    return reply
                if not self._is_there(worker):
                    raise WorkerLost
                self.call(worker, serving.keep_alive, self._session.id)
        except (distributed.KilledWorker, CancelledError) as error:
            self._host.runner.check()
            raise (Expired if self._is_there(worker) else WorkerLost) from error
        finally:
            task.release()

    def close(self) -> None:
        """A worker that does not hear of it stops by itself."""
        self._is_closed = True
        with contextlib.suppress(Exception):
            self._client.run(
                serving.end, self._session.id, on_error="ignore", callback_timeout=_SECONDS_TO_LEAVE
            )
        with contextlib.suppress(Exception):
            self._client.close(timeout=_SECONDS_TO_LEAVE)
