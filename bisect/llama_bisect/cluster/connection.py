"""Calls to the workers of a Dask cluster. All that we know of Dask is here."""

import contextlib
import logging
import time
import uuid
from collections.abc import Callable
from concurrent.futures import CancelledError
from functools import partial
from typing import Any, TypeVar

import distributed

from llama_bisect.cluster import serving
from llama_bisect.cluster.sending import Lacking, Package
from llama_bisect.cluster.serving import Capability, Expired, Session
from llama_bisect.version import version
from llama_build import Host, HostError, InputError

T = TypeVar("T")

_SECONDS_TO_CONNECT = 15
_SECONDS_TO_LEAVE = 3  # a worker that is being ended may first report that its children died
_SECONDS_BETWEEN_CALLS = 1  # by which a waiting run tells its worker that it is still there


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

    def _ask(self, question: Callable[[], Any]) -> Any:
        try:
            return self._host.runner.abandonable(question)
        except (OSError, CancelledError, distributed.client.ClosedClientError) as error:
            raise HostError("the connection to the scheduler is lost") from error

    def workers(self) -> dict[str, set[str]]:
        """The workers' addresses, and the resources that each was started with."""
        found = self._ask(lambda: self._client.sync(self._client.scheduler.identity, n_workers=-1))
        return {address: set(facts["resources"]) for address, facts in found["workers"].items()}

    def _is_there(self, worker: str) -> bool:
        return worker in self._ask(self._client.nthreads)

    def _call(self, worker: str, function: Callable[..., T], *arguments: object) -> T | Exception:
        """Run a function at once, even if the worker is busy. An error is returned, not raised."""
        run = partial(self._client.run, function, *arguments, workers=[worker], on_error="return")
        answer: T | Exception = self._ask(run)[worker]
        return answer

    def examine(self, worker: str, backend: str) -> Capability | str:
        """What the worker can do, or the reason why it cannot be used."""
        theirs = self._call(worker, version)
        if isinstance(theirs, Exception):
            return f"it cannot run this version of llama-bisect ({theirs})"
        if theirs != version():
            return f"it has another version of llama-bisect ({theirs}, and ours is {version()})"
        answer = self._call(worker, serving.capability, self._session, backend)
        return str(answer) if isinstance(answer, Exception) else answer

    def run(self, worker: str, package: Package) -> Any:
        """Have the work done, and send whatever it turns out to need. May raise `WorkerLost`."""
        while True:
            try:
                reply = package.open_reply(self._perform(worker, package.data))
            except Expired:  # this process was suspended
                self._host.runner.check()
                continue
            self._host.counts.update(reply.counts)
            if isinstance(reply.error, Lacking):
                for parcel in package.parcels(*reply.error.args):
                    error = self._call(worker, serving.receive, self._session, parcel)
                    if error and not isinstance(error, Expired):
                        raise self._blame(worker, error)
            elif isinstance(reply.error, HostError | OSError):
                raise self._blame(worker, reply.error)
            elif reply.error:
                raise reply.error
            else:
                return reply.value

    def _blame(self, worker: str, error: Exception) -> Exception:
        deadline = time.monotonic() + _SECONDS_TO_LEAVE
        while self._is_there(worker):
            if time.monotonic() > deadline:
                return HostError(f"on the worker {worker}: {error}")
            time.sleep(0.1)
        return WorkerLost()

    def _perform(self, worker: str, package: bytes) -> Any:
        """Wait for the worker to have a thread free, and for its reply."""
        if self._is_closed:
            raise HostError("the run was stopped, or its Lab is closed")
        key = f"llama-bisect-{uuid.uuid4().hex}"
        task = self._client.submit(serving.perform, self._session, package, key=key, workers=worker)
        try:
            while True:
                with contextlib.suppress(TimeoutError):
                    return task.result(_SECONDS_BETWEEN_CALLS)
                if not self._is_there(worker):
                    raise WorkerLost
                self._call(worker, serving.keep_alive, self._session.id)
        except (distributed.KilledWorker, CancelledError) as error:
            self._host.runner.check()
            raise (Expired if self._is_there(worker) else WorkerLost) from error
        finally:
            task.release()

    def close(self) -> None:
        """Tell the workers to stop. One that does not hear it stops by itself."""
        self._is_closed = True
        with contextlib.suppress(Exception):
            self._client.run(
                serving.end, self._session.id, on_error="ignore", callback_timeout=_SECONDS_TO_LEAVE
            )
        with contextlib.suppress(Exception):
            self._client.close(timeout=_SECONDS_TO_LEAVE)
