"""Choose a worker for each piece of work, and another when that one is lost."""

import contextlib
import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from statistics import mode
from typing import TypeVar

from llama_bisect.cluster.connection import Connection, WorkerLost
from llama_bisect.cluster.sending import Package, RemoteBuild
from llama_bisect.cluster.serving import Capability
from llama_build import Host, HostError

logger = logging.getLogger(__name__)

T = TypeVar("T")

_SECONDS_FOR_A_WORKER = 60
_SECONDS_BETWEEN_LOOKS = 1
_MOST_LOSSES = 3  # of workers over one job: by then it is probably the job that kills them


class Workers:
    """Thread-safe. A worker is given one piece of work at a time."""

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
