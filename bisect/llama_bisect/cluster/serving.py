"""What a worker does for a run. Dask calls the public functions here, in the worker's process."""

import contextlib
import threading
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path

from llama_bisect.cluster.messages import (
    SECONDS_OF_SILENCE,
    Capability,
    Expired,
    Order,
    Reply,
    Session,
)
from llama_bisect.cluster.receiving import Blobs, Unpacker, pack_reply
from llama_bisect.providers import Provider, open_provider
from llama_bisect.version import version
from llama_build import Build, Host, HostError, open_source
from llama_build.cache import digest
from llama_build.system.identity import identity


def _provider(host: Host, session: Session) -> Provider:
    settings = session.settings
    return open_provider(
        host, settings, lambda: open_source(host, str(settings.repo), settings.backend)
    )


class _Service:
    """What one session has open here. It closes when told to, or when the run falls silent."""

    def __init__(self, session: Session) -> None:
        self.host = Host()
        self.last_heard = time.monotonic()
        self.has_ended = threading.Event()
        self.busy = threading.Lock()
        threading.Thread(target=self._close_in_time, args=[session], daemon=True).start()
        self.provider = _provider(self.host, session)
        self.blobs = Blobs(self.host.cache)
        self._builds: dict[str, Build] = {}

    def _close_in_time(self, session: Session) -> None:
        while not self.has_ended.wait(1):
            if time.monotonic() > self.last_heard + SECONDS_OF_SILENCE:
                self.has_ended.set()
        if _services.get(session.id) is self:
            del _services[session.id]
        self.host.runner.stop()
        with self.busy:
            self.host.close()

    def _build(self, order: Order) -> Build:
        if order.key not in self._builds:
            build = self.provider.build(order.job, order.needs, order.level)
            self.provider.require_device(build)
            for hint in order.hints:
                self.host.cache.ensure("built", hint, lambda _: None)
            self._builds[order.key] = build
        return self._builds[order.key]

    def perform(self, package: bytes) -> Reply:
        with self.host.cache.temporary() as outbox:
            try:
                value = Unpacker(package, self.host, self.blobs, self._build, outbox).load()()
            except Exception as error:  # the run raises it, as if it had happened there
                return Reply(error=error, counts=self._take_counts())
            return Reply(value, counts=self._take_counts(), files=_contents(outbox))

    def _take_counts(self) -> Counter[str]:
        counts = self.host.counts.copy()
        self.host.counts.clear()
        return counts


_services: dict[str, _Service] = {}


def _contents(folder: Path) -> dict[str, bytes]:
    files = filter(Path.is_file, folder.rglob("*"))
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


@contextlib.contextmanager
def _serving(session: Session) -> Iterator[_Service]:
    """Raises `Expired` if the service is closed meanwhile, whatever became of the work."""
    if session.version != version():
        raise HostError("the worker has been restarted with another version of llama-bisect")
    if session.id not in _services:
        _services[session.id] = _Service(session)
    keep_alive(session.id)
    service = _services.get(session.id)
    if not service:
        raise Expired
    with service.busy:
        try:
            if service.has_ended.is_set():
                raise Expired
            yield service
        finally:
            if service.has_ended.is_set():
                raise Expired


def capability(session: Session, backend: str) -> Capability:
    """Raises `BuildError` if this machine cannot serve. It waits for no other run's work."""
    with Host() as host:
        provider = _provider(host, session)
        provider.prepare([backend])
        versions = provider.versions
        return Capability(
            digest(identity(backend), versions), versions, set(host.cache.keys("built"))
        )


def receive(session: Session, parcel: Mapping[str, bytes]) -> None:
    with _serving(session) as service:
        service.blobs.add(parcel)


def perform(session: Session, package: bytes) -> bytes:
    with _serving(session) as service:
        return pack_reply(service.perform(package))


def keep_alive(session_id: str) -> None:
    if service := _services.get(session_id):
        service.last_heard = time.monotonic()


def end(session_id: str) -> None:
    if service := _services.get(session_id):
        service.has_ended.set()
