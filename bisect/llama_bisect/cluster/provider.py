"""Builds that are made, and observed, on the workers of a cluster."""

import logging
import uuid
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TypeVar

from llama_bisect.cluster.connection import Connection
from llama_bisect.cluster.messages import Order, Session
from llama_bisect.cluster.sending import RemoteBuild
from llama_bisect.cluster.workers import Placement, Workers
from llama_bisect.observations import Job, Needs
from llama_bisect.providers.base import Provider
from llama_bisect.providers.compiled import hint_prefix
from llama_bisect.quoting import short
from llama_bisect.settings import Settings
from llama_bisect.version import version
from llama_build import Build, Host, InputError, Level, Source, Tree
from llama_build.backends import require_known
from llama_build.cache import digest
from llama_build.progress import Progress

logger = logging.getLogger(__name__)

T = TypeVar("T")


def _describe(build: Build) -> tuple[str, set[str] | None]:
    return build.key, build.sources


class Remote(Provider):
    """`here` is the provider that this machine would use. It still gives the trees."""

    def __init__(self, host: Host, settings: Settings, here: Provider) -> None:
        self._host, self._settings, self._here = host, settings, here
        self.has_sources, self.patches = here.has_sources, here.patches
        self._connection: Connection | None = None
        self._backend = settings.backend

    @property
    def local(self) -> Provider:
        return self._here

    @cached_property
    def _workers(self) -> Workers:
        ours = self._settings
        repo = ours.repo.name if isinstance(ours.repo, Source) else ours.repo
        theirs = Settings(
            repo=None if self.has_sources else repo,
            backend=ours.backend,
            cuda_arch=ours.cuda_arch,
            defines=ours.defines,
        )
        session = Session(uuid.uuid4().hex, version(), theirs)
        self._connection = Connection(self._host, str(ours.scheduler), session)
        return Workers(self._host, self._connection, session)

    def close(self) -> None:
        if self._connection:
            self._connection.close()

    def prepare(self, backends: Iterable[str] = ()) -> None:
        self._workers.forget_kinds()
        for backend in set(backends) or {self._settings.backend}:
            require_known(backend)
            self._workers.wait_for(backend, patiently=False)
            self._backend = backend

    @property
    def machines(self) -> int:
        return self._workers.count(self._backend)

    @property
    def versions(self) -> dict[str, str]:
        capabilities = self._workers.capabilities(self._backend).values()
        every = sorted(
            {pair for capability in capabilities for pair in capability.versions.items()}
        )
        return {name: ", ".join(text for of, text in every if of == name) for name, _ in every}

    def tree(self, job: Job) -> Tree:
        return self._here.tree(job)

    def cli_is_a_chat(self, revision: str) -> bool:
        return self._here.cli_is_a_chat(revision)

    def levels(self, backend: str | None) -> Sequence[Level]:
        if not self.has_sources:
            return self._here.levels(backend)
        if (backend or self._settings.backend) != "cpu":
            return [Level.FULL]
        return [Level.LEAN, Level.WIDE, Level.FULL]

    def _order(self, job: Job, needs: Needs, level: Level) -> Order:
        subject: str | Tree
        if self.has_sources:
            subject = self.tree(job)
            names = [digest(subject.key)]
        elif isinstance(job.subject, str) and not job.patch:
            subject, names = job.subject, []
        else:
            raise InputError("a patch or a work tree needs sources, and --repo has only binaries")
        if isinstance(job.subject, str) and not job.patch:
            names.append(job.subject)
        is_full = level in (Level.FULL, Level.DOWNLOADED)
        prefix = hint_prefix(self._settings, self.patches, is_full, job.backend)
        backend = job.backend or self._settings.backend
        bare = Job(subject, backend=backend, configured_as=job.configured_as)
        hints = tuple(prefix + name for name in names)
        return Order(bare, replace(needs, model=None, notes=()), level, hints)

    def _placement(self, order: Order, worker: str = "") -> Placement:
        same_kind = order.needs.is_timed or order.needs.inference or order.needs.for_a_command
        return Placement(str(order.job.backend), same_kind, order.hints[0], worker)

    def build(self, job: Job, needs: Needs, level: Level) -> Build:
        order = self._order(job, needs, level)
        placement = self._placement(order)
        unmade = RemoteBuild(Path(), level, placement.backend, order=order, worker="", read=None)
        capabilities = self._workers.capabilities(placement.backend).values()
        is_new = not any(placement.hint in capability.built for capability in capabilities)
        with Progress(f"A worker is building {job.name}") if is_new else nullcontext():
            (key, sources), worker = self._workers.run(partial(_describe, unmade), placement)
        capability = self._workers.capabilities(placement.backend).get(worker)
        if capability and not capability.built.issuperset(order.hints):
            capability.built.update(order.hints)
            if isinstance(job.subject, str):
                logger.info("%s is built on %s", short(job.subject), worker)
        return replace(unmade, prefix=Path(key), worker=worker, read=sources)

    def require_device(self, build: Build) -> None:
        """Its worker has."""

    def run_beside(self, build: Build, work: Callable[[], T]) -> T:
        assert isinstance(build, RemoteBuild)
        value, _ = self._workers.run(work, self._placement(build.order, build.worker))
        return value

    def one_machine(self) -> AbstractContextManager[None]:
        return self._workers.only_one()

    def already_built(self, full: bool) -> set[str]:
        prefix = hint_prefix(self._settings, self.patches, full, None)
        capabilities = self._workers.capabilities(self._settings.backend).values()
        hints = (
            hint
            for capability in capabilities
            for hint in capability.built
            if hint.startswith(prefix)
        )
        return {hint.removeprefix(prefix) for hint in hints}
