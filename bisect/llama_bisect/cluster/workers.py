"""Choose a worker for each piece of work, and another when that one is lost."""

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from llama_bisect.cluster import serving
from llama_bisect.cluster.connection import Connection, WorkerLost
from llama_bisect.cluster.messages import Expired, Lacking, Offer, Session, version
from llama_bisect.cluster.sending import Package
from llama_build import Host, HostError

logger = logging.getLogger(__name__)

T = TypeVar("T")

_SECONDS_FOR_A_WORKER = 60
_SECONDS_BETWEEN_LOOKS = 1
_MOST_LOSSES = 3  # of workers over one job: by then it is probably the job that kills them


@dataclass(frozen=True)
class Wish:
    """Where some work should be done."""

    backend: str
    same_kind: bool
    """Its result depends on the machine."""
    hint: str
    """Best where this has been built."""
    worker: str = ""
    """Here, unless that one is gone."""


class _StartAgain(Exception):
    """The worker that was to do a whole piece of work is lost."""


class Workers:
    """Thread-safe. A worker is given one piece of work at a time."""

    def __init__(self, host: Host, connection: Connection, session: Session) -> None:
        self._host, self._connection, self._session = host, connection, session
        self._changed = threading.Condition()
        self._present: dict[str, set[str]] = {}
        self._next_look = 0.0
        self._offers: dict[tuple[str, str], Offer | str] = {}
        """By worker and backend. A string is the reason for a refusal."""
        self._kinds: dict[str, str] = {}
        self._busy: set[str] = set()
        self._only: dict[str, str] | None = None
        """Within `together`: the one worker for each backend."""

    # Who is there

    def forget_kinds(self) -> None:
        self._kinds.clear()

    def offers(self, backend: str) -> dict[str, Offer]:
        """Of the workers that can serve now."""
        with self._changed:
            if time.monotonic() >= self._next_look:
                self._present = self._connection.workers()
                self._next_look = time.monotonic() + _SECONDS_BETWEEN_LOOKS
            offers = {worker: self._offer(worker, backend) for worker in self._present}
        kind = self._kinds.get(backend)
        return {
            worker: offer
            for worker, offer in offers.items()
            if isinstance(offer, Offer) and kind in (None, offer.kind)
        }

    def _offer(self, worker: str, backend: str) -> Offer | str:
        if backend != "cpu" and backend not in self._present[worker]:
            return f"it was not started with --resources {backend}=1"
        if (worker, backend) not in self._offers:
            offer = self._offers[worker, backend] = self._examine(worker, backend)
            if isinstance(offer, str):
                logger.warning("Not using the worker %s: %s", worker, offer)
        return self._offers[worker, backend]

    def _examine(self, worker: str, backend: str) -> Offer | str:
        theirs = self._connection.call(worker, version)
        if isinstance(theirs, Exception):
            return f"it cannot run this version of llama-bisect ({theirs})"
        if theirs != version():
            return f"it has another version of llama-bisect ({theirs}, and ours is {version()})"
        offer = self._connection.call(worker, serving.offer, self._session, backend)
        return str(offer) if isinstance(offer, Exception) else offer

    def count(self, backend: str) -> int:
        return 1 if self._only is not None else max(1, len(self.offers(backend)))

    def wait_for(self, backend: str, patiently: bool = True) -> dict[str, Offer]:
        """Workers may be starting. Unless `patiently`, the first that are seen must do."""
        deadline = time.monotonic() + _SECONDS_FOR_A_WORKER
        if not (offers := self.offers(backend)) and (patiently or not self._present):
            logger.info("Waiting for a worker")
        while not offers:
            if time.monotonic() > deadline or (self._present and not patiently):
                raise HostError(f"the cluster has no worker for {backend}{self._reasons(backend)}")
            with self._changed:
                self._changed.wait(_SECONDS_BETWEEN_LOOKS)
            offers = self.offers(backend)
        return offers

    def _reasons(self, backend: str) -> str:
        """Each once, with the workers that it holds for."""
        workers = defaultdict(list)
        for worker in self._present:
            offer = self._offer(worker, backend)
            reason = offer if isinstance(offer, str) else "the search began on another kind"
            workers[reason].append(worker)
        return "".join(f" ({', '.join(names)}: {reason})" for reason, names in workers.items())

    # Who does what

    def together(self, work: Callable[[], T]) -> T:
        """Have one worker do all of it. If that one is lost, another does it from the start."""
        if self._only is not None:
            return work()
        try:
            for _ in range(_MOST_LOSSES):
                self._only = {}
                try:
                    return work()
                except _StartAgain:
                    logger.info("Starting that step again on another worker")
        finally:
            self._only = None
        raise HostError(f"{_MOST_LOSSES} workers were lost over one step")

    def _candidates(self, wish: Wish) -> list[str]:
        offers = self.wait_for(wish.backend)
        if wish.same_kind and wish.backend not in self._kinds:
            kinds = [offer.kind for offer in offers.values()]
            self._kinds[wish.backend] = max(kinds, key=kinds.count)
            offers = self.offers(wish.backend)
        if only := (self._only or {}).get(wish.backend):
            if only not in offers:
                raise _StartAgain
            return [wish.worker if wish.worker in offers else only]
        if wish.worker in offers:
            return [wish.worker]
        return [name for name, offer in offers.items() if wish.hint in offer.built] or list(offers)

    def _reserve(self, wish: Wish) -> str:
        with self._changed:
            while not (idle := [name for name in self._candidates(wish) if name not in self._busy]):
                self._changed.wait(_SECONDS_BETWEEN_LOOKS)
                self._host.runner.check()
            self._busy.add(idle[0])
            if self._only is not None:
                self._only.setdefault(wish.backend, idle[0])
            return idle[0]

    def run(self, work: Callable[[], T], wish: Wish) -> tuple[T, str]:
        """Its value, and the worker that gave it."""
        package = Package(work)
        for _ in range(_MOST_LOSSES):
            worker = self._reserve(wish)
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
