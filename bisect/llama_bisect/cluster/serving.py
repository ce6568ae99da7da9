"""What a worker does for a run. Dask calls the public functions here, in the worker's process."""

import contextlib
import pickle
import threading
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial

from llama_bisect.cluster.sending import Blobs, Reply, Unpacker
from llama_bisect.observations import Job, Needs
from llama_bisect.providers import Provider, open_provider
from llama_bisect.settings import Settings
from llama_bisect.version import version
from llama_build import Build, Host, HostError, Level, open_source
from llama_build.cache import digest
from llama_build.system.identity import identity

_SECONDS_OF_SILENCE = 20  # after which a worker stops what it does for a run


@dataclass(frozen=True)
class Session:
    """One run's claim on its workers."""

    id: str
    version: str
    settings: Settings
    """Only the settings that say how to get a build."""


@dataclass(frozen=True)
class Capability:
    """What a worker can do for a session, on one backend."""

    kind: str
    """Workers of one kind have the same processor, GPU, system and compiler."""
    versions: dict[str, str]
    built: set[str]
    """The `hints` of the builds that it has made."""


class Expired(Exception):
    """The worker took the run for dead, and stopped."""


def _provider(host: Host, settings: Settings) -> Provider:
    source = partial(open_source, host, str(settings.repo), settings.backend)
    return open_provider(host, settings, source)


class _Service:
    """What one session has open here. It closes when told to, or when the run falls silent."""

    def __init__(self, session: Session) -> None:
        self.host = Host()
        self.last_heard = time.monotonic()
        self.has_ended = threading.Event()
        self.busy = threading.Lock()
        threading.Thread(target=self._close_in_time, args=[session], daemon=True).start()
        self.provider = _provider(self.host, session.settings)
        self.blobs = Blobs(self.host.cache)
        self._builds: dict[str, Build] = {}

    def _close_in_time(self, session: Session) -> None:
        while not self.has_ended.wait(1):
            if time.monotonic() > self.last_heard + _SECONDS_OF_SILENCE:
                self.has_ended.set()
        if _services.get(session.id) is self:
            del _services[session.id]
        self.host.runner.stop()
        with self.busy:
            self.host.close()

    def build(self, job: Job, needs: Needs, level: Level, hints: tuple[str, ...]) -> Build:
        key = digest(hints, job.configured_as and job.configured_as.key, level, needs)
        if key not in self._builds:
            build = self.provider.build(job, needs, level)
            self.provider.require_device(build)
            for hint in hints:
                self.host.cache.ensure("built", hint, lambda _: None)
            self._builds[key] = build
        return self._builds[key]


_services: dict[str, _Service] = {}


@contextlib.contextmanager
def _serving(session: Session) -> Iterator[_Service]:
    """Raises `Expired` if the service is closed meanwhile, whatever became of the work."""
    if session.version != version():
        raise HostError("the worker has been restarted with another version of llama-bisect")
    if not (service := _services.get(session.id)):
        service = _services[session.id] = _Service(session)
    keep_alive(session.id)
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
        provider = _provider(host, session.settings)
        provider.prepare([backend])
        kind = digest(identity(backend), provider.versions)
        return Capability(kind, provider.versions, set(host.cache.keys("built")))


def receive(session: Session, parcel: Mapping[str, bytes]) -> None:
    with _serving(session) as service:
        service.blobs.add(parcel)


def perform(session: Session, package: bytes) -> bytes:
    with _serving(session) as service, service.host.cache.temporary() as outbox:
        try:
            work = Unpacker(package, service.host, service.blobs, service.build, outbox).load()
            reply = Reply(work())
            for path in outbox.rglob("*"):
                if path.is_file():
                    reply.files[path.relative_to(outbox).as_posix()] = path.read_bytes()
        except Exception as error:  # the run raises it, as if it had happened there
            reply = Reply(error=error)
        reply.counts.update(service.host.counts)
        service.host.counts.clear()
        return pickle.dumps(reply)


def keep_alive(session_id: str) -> None:
    if service := _services.get(session_id):
        service.last_heard = time.monotonic()


def end(session_id: str) -> None:
    if service := _services.get(session_id):
        service.has_ended.set()
