"""Speak to the workers of a cluster, and choose among them. All that we know of Dask is here."""

import contextlib
import logging
import threading
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from functools import partial
from statistics import mode
from typing import Any, TypeVar

import distributed

from llama_bisect.cluster import serving
from llama_bisect.cluster.sending import Lacking, Package, RemoteBuild
from llama_bisect.cluster.serving import Capability, Expired, Session
from llama_bisect.version import version
from llama_build import Host, HostError, InputError

logger = logging.getLogger(__name__)

T = TypeVar("T")

_SECONDS_TO_CONNECT = 15
_SECONDS_TO_LEAVE = 3  # a worker that is being ended may first report that its children died
_SECONDS_BETWEEN_CALLS = 1  # by which a waiting run tells its worker that it is still there
_SECONDS_FOR_A_WORKER = 60
_SECONDS_BETWEEN_LOOKS = 1
_MOST_LOSSES = 3  # of workers over one job: by then it is probably the job that kills them


class WorkerLost(Exception):
    pass


class Connection:
    def __init__(self, host: Host, address: str, session: Session) -> None:
        self._host, self._session = host, session
        self._is_closed = False
        for name in ("distributed", "distributed.client"):  # Dask sets a level for each
            logging.getLogger(name).setLevel(logging.CRITICAL)  # we word what matters of it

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


class Workers:
    """Gives a worker one piece of work at a time, and a lost one's to another. Thread-safe."""

    def __init__(self, host: Host, connection: Connection) -> None:
        self._host, self._connection = host, connection
        self._changed = threading.Condition()
        self._present: dict[str, set[str]] = {}
        self._next_look = 0.0
        self._examined: dict[tuple[str, str], Capability | str] = {}
        self._busy: set[str] = set()
        self.chosen_kind: dict[str, str] = {}
        """For each backend, the kind of worker that is kept to once a result has depended on it."""
        self._chosen_worker: dict[str, str] | None = None
        """For each backend, the worker that is kept to within `only_one`."""

    def usable(self, backend: str) -> dict[str, Capability]:
        with self._changed:
            if time.monotonic() >= self._next_look:
                self._present = self._connection.workers()
                self._next_look = time.monotonic() + _SECONDS_BETWEEN_LOOKS
            found = {worker: self._examine(worker, backend) for worker in self._present}
        return {worker: it for worker, it in found.items() if isinstance(it, Capability)}

    def _examine(self, worker: str, backend: str) -> Capability | str:
        """What the worker can do, or the reason why it is not used."""
        if backend != "cpu" and backend not in self._present[worker]:
            return f"it was not started with --resources {backend}=1"
        if (found := self._examined.get((worker, backend))) is None:
            found = self._examined[worker, backend] = self._connection.examine(worker, backend)
            if isinstance(found, str):
                logger.warning("Not using the worker %s: %s", worker, found)
        if isinstance(found, str) or self.chosen_kind.get(backend) in (None, found.kind):
            return found
        return "the search began on another kind"

    def count(self, backend: str) -> int:
        return 1 if self._chosen_worker is not None else max(1, len(self.usable(backend)))

    def wait_for(self, backend: str, patiently: bool = True) -> dict[str, Capability]:
        """Workers may be starting. Unless `patiently`, the first that are seen must do."""
        deadline = time.monotonic() + _SECONDS_FOR_A_WORKER
        if not self.usable(backend) and (patiently or not self._present):
            logger.info("Waiting for a worker")
        while not (usable := self.usable(backend)):
            if time.monotonic() > deadline or (self._present and not patiently):
                raise HostError(f"the cluster has no worker for {backend}{self._reasons(backend)}")
            with self._changed:
                self._changed.wait(_SECONDS_BETWEEN_LOOKS)
        return usable

    def _reasons(self, backend: str) -> str:
        """Each reason for not using a worker, with the workers that it holds for."""
        workers = defaultdict(list)
        for worker in self._present:
            workers[str(self._examine(worker, backend))].append(worker)
        return "".join(f" ({', '.join(names)}: {reason})" for reason, names in workers.items())

    @contextlib.contextmanager
    def only_one(self) -> Iterator[None]:
        before, self._chosen_worker = self._chosen_worker, self._chosen_worker or {}
        try:
            yield
        finally:
            self._chosen_worker = before

    def _candidates(self, build: RemoteBuild) -> list[str]:
        """The build's own worker, or the chosen one, or those with a like build, or any."""
        usable, needs = self.wait_for(build.backend), build.needs
        depends_on_machine = needs.is_timed or needs.inference or needs.for_a_command
        if depends_on_machine and build.backend not in self.chosen_kind:
            self.chosen_kind[build.backend] = mode(it.kind for it in usable.values())
            usable = self.usable(build.backend)
        for worker in (build.worker, (self._chosen_worker or {}).get(build.backend, "")):
            if worker in usable:
                return [worker]
        hint = build.hints[0]
        return [worker for worker in usable if hint in usable[worker].built] or list(usable)

    def _reserve(self, build: RemoteBuild) -> str:
        with self._changed:
            while not (idle := [it for it in self._candidates(build) if it not in self._busy]):
                self._changed.wait(_SECONDS_BETWEEN_LOOKS)
                self._host.runner.check()
            self._busy.add(idle[0])
            chosen = self._chosen_worker
            if chosen is not None and chosen.get(build.backend) not in self._present:
                chosen[build.backend] = idle[0]
            return idle[0]

    def run(self, work: Callable[[], T], build: RemoteBuild) -> tuple[T, str]:
        """Do some work beside a build. Return its value, and the worker that did it."""
        package = Package(work)
        for _ in range(_MOST_LOSSES):
            worker = self._reserve(build)
            try:
                return self._connection.run(worker, package), worker
            except WorkerLost:
                logger.warning("The worker %s is lost; another will do its job", worker)
                self._next_look = 0
            finally:
                with self._changed:
                    self._busy.discard(worker)
                    self._changed.notify_all()
        raise HostError(
            f"{_MOST_LOSSES} workers were lost over one job: it may exhaust their memory"
        )
