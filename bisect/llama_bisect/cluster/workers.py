"""Choose a worker for each piece of work, and another when that one is lost."""

import contextlib
import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from llama_bisect.cluster import serving
from llama_bisect.cluster.connection import Connection, WorkerLost
from llama_bisect.cluster.messages import Capability, Expired, Lacking, Session
from llama_bisect.cluster.sending import Package
from llama_bisect.version import version
from llama_build import Host, HostError

logger = logging.getLogger(__name__)

T = TypeVar("T")

_SECONDS_FOR_A_WORKER = 60
_SECONDS_BETWEEN_LOOKS = 1
_MOST_LOSSES = 3  # of workers over one job: by then it is probably the job that kills them


@dataclass(frozen=True)
class Placement:
    """Where some work should be done."""

    backend: str
    same_kind: bool
    """Its result depends on the machine."""
    hint: str
    """Best where this has been built."""
    worker: str = ""
    """Here, unless that one is gone."""


class Workers:
    """Thread-safe. A worker is given one piece of work at a time."""

    def __init__(self, host: Host, connection: Connection, session: Session) -> None:
        self._host, self._connection, self._session = host, connection, session
        self._changed = threading.Condition()
        self._present: dict[str, set[str]] = {}
        self._next_look = 0.0
        self._capabilities: dict[tuple[str, str], Capability | str] = {}
        """By worker and backend. A string is the reason for a refusal."""
        self._kinds: dict[str, str] = {}
        self._busy: set[str] = set()
        self._only: dict[str, str] | None = None
        """Within `only_one`: the one worker for each backend."""

    # Who is there

    def forget_kinds(self) -> None:
        self._kinds.clear()

    def capabilities(self, backend: str) -> dict[str, Capability]:
        """Of the workers that can serve now."""
        with self._changed:
            if time.monotonic() >= self._next_look:
                self._present = self._connection.workers()
                self._next_look = time.monotonic() + _SECONDS_BETWEEN_LOOKS
            capabilities = {worker: self._capability(worker, backend) for worker in self._present}
        kind = self._kinds.get(backend)
        return {
            worker: capability
            for worker, capability in capabilities.items()
            if isinstance(capability, Capability) and kind in (None, capability.kind)
        }

    def _capability(self, worker: str, backend: str) -> Capability | str:
        if backend != "cpu" and backend not in self._present[worker]:
            return f"it was not started with --resources {backend}=1"
        if (worker, backend) not in self._capabilities:
            capability = self._capabilities[worker, backend] = self._examine(worker, backend)
            if isinstance(capability, str):
                logger.warning("Not using the worker %s: %s", worker, capability)
        return self._capabilities[worker, backend]

    def _examine(self, worker: str, backend: str) -> Capability | str:
        theirs = self._connection.call(worker, version)
        if isinstance(theirs, Exception):
            return f"it cannot run this version of llama-bisect ({theirs})"
        if theirs != version():
            return f"it has another version of llama-bisect ({theirs}, and ours is {version()})"
        capability = self._connection.call(worker, serving.capability, self._session, backend)
        return str(capability) if isinstance(capability, Exception) else capability

    def count(self, backend: str) -> int:
        return 1 if self._only is not None else max(1, len(self.capabilities(backend)))

    def wait_for(self, backend: str, patiently: bool = True) -> dict[str, Capability]:
        """Workers may be starting. Unless `patiently`, the first that are seen must do."""
        deadline = time.monotonic() + _SECONDS_FOR_A_WORKER
        if not (capabilities := self.capabilities(backend)) and (patiently or not self._present):
            logger.info("Waiting for a worker")
        while not capabilities:
            if time.monotonic() > deadline or (self._present and not patiently):
                raise HostError(f"the cluster has no worker for {backend}{self._reasons(backend)}")
            with self._changed:
                self._changed.wait(_SECONDS_BETWEEN_LOOKS)
            capabilities = self.capabilities(backend)
        return capabilities

    def _reasons(self, backend: str) -> str:
        """Each once, with the workers that it holds for."""
        workers = defaultdict(list)
        for worker in self._present:
            capability = self._capability(worker, backend)
            reason = (
                capability if isinstance(capability, str) else "the search began on another kind"
            )
            workers[reason].append(worker)
        return "".join(f" ({', '.join(names)}: {reason})" for reason, names in workers.items())

    # Who does what

    @contextlib.contextmanager
    def only_one(self) -> Iterator[None]:
        before, self._only = self._only, self._only or {}
        try:
            yield
        finally:
            self._only = before

    def _candidates(self, placement: Placement) -> list[str]:
        capabilities = self.wait_for(placement.backend)
        if placement.same_kind and placement.backend not in self._kinds:
            kinds = [capability.kind for capability in capabilities.values()]
            self._kinds[placement.backend] = max(kinds, key=kinds.count)
            capabilities = self.capabilities(placement.backend)
        if (only := (self._only or {}).get(placement.backend)) in capabilities:
            assert only
            return [placement.worker if placement.worker in capabilities else only]
        if placement.worker in capabilities:
            return [placement.worker]
        return [
            name for name, capability in capabilities.items() if placement.hint in capability.built
        ] or list(capabilities)

    def _reserve(self, placement: Placement) -> str:
        with self._changed:
            while not (
                idle := [name for name in self._candidates(placement) if name not in self._busy]
            ):
                self._changed.wait(_SECONDS_BETWEEN_LOOKS)
                self._host.runner.check()
            self._busy.add(idle[0])
            if self._only is not None and self._only.get(placement.backend) not in self._present:
                self._only[placement.backend] = idle[0]
            return idle[0]

    def run(self, work: Callable[[], T], placement: Placement) -> tuple[T, str]:
        """Its value, and the worker that gave it."""
        package = Package(work)
        for _ in range(_MOST_LOSSES):
            worker = self._reserve(placement)
            try:
                value: T = self._run_on(worker, package)
                return value, worker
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

    def _run_on(self, worker: str, package: Package) -> Any:
        while True:
            try:
                reply = package.open_reply(self._connection.perform(worker, package.data))
                self._host.counts.update(reply.counts)
                if isinstance(reply.error, HostError | OSError):
                    raise self._trouble(worker, reply.error)
                if reply.error:
                    raise reply.error
                return reply.value
            except Lacking as lacking:
                self._send(worker, package, *lacking.args)
            except Expired:  # this process was suspended
                self._host.runner.check()

    def _send(self, worker: str, package: Package, ids: list[str]) -> None:
        for parcel in package.parcels(ids):
            error = self._connection.call(worker, serving.receive, self._session, parcel)
            if error and not isinstance(error, Expired):
                raise self._trouble(worker, error)

    def _trouble(self, worker: str, error: Exception) -> Exception:
        if self._connection.has_left(worker):
            return WorkerLost()
        return HostError(f"on the worker {worker}: {error}")
