"""Builds that are made, and observed, on the workers of a cluster."""

import logging
import uuid
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TypeVar

from llama_bisect.cluster.sending import RemoteBuild
from llama_bisect.cluster.serving import Session
from llama_bisect.cluster.workers import Connection, Workers
from llama_bisect.observations import Job, Needs
from llama_bisect.providers.base import Provider
from llama_bisect.quoting import short
from llama_bisect.settings import Settings
from llama_bisect.version import version
from llama_build import Build, Host, InputError, Level, Source, Tree
from llama_build.backends import require_known
from llama_build.cache import digest
from llama_build.native.options import levels_on
from llama_build.progress import Progress

logger = logging.getLogger(__name__)

T = TypeVar("T")


def _describe(build: Build) -> tuple[str, set[str] | None]:
    return build.key, build.sources


class Remote(Provider):
    """`here` is the provider that this machine would use. It still gives the trees."""

    def __init__(self, host: Host, settings: Settings, here: Provider) -> None:
        super().__init__(host, settings)
        self.local, self.has_sources, self.patches = here, here.has_sources, here.patches
        self._connection: Connection | None = None
        self._backend = settings.backend

    @cached_property
    def _workers(self) -> Workers:
        ours = self._settings
        theirs = Settings(backend=ours.backend, cuda_arch=ours.cuda_arch, defines=ours.defines)
        if not self.has_sources:  # they download for themselves
            theirs.cuda_version = ours.cuda_version
            name = ours.repo.name if isinstance(ours.repo, Source) else ours.repo
            theirs = replace(theirs, repo=name)
        session = Session(uuid.uuid4().hex, version(), theirs)
        self._connection = Connection(self._host, str(ours.scheduler), session)
        return Workers(self._host, self._connection)

    def close(self) -> None:
        if self._connection:
            self._connection.close()

    def prepare(self, backends: Iterable[str] = ()) -> None:
        self._workers.chosen_kind.clear()
        for backend in set(backends) or {self._settings.backend}:
            require_known(backend)
            self._workers.wait_for(backend, patiently=False)
            self._backend = backend

    @property
    def machines(self) -> int:
        return self._workers.count(self._backend)

    @property
    def versions(self) -> dict[str, str]:
        usable = self._workers.usable(self._backend).values()
        every = sorted({pair for worker in usable for pair in worker.versions.items()})
        return {name: ", ".join(text for of, text in every if of == name) for name, _ in every}

    def tree(self, job: Job) -> Tree:
        return self.local.tree(job)

    def levels(self, backend: str | None) -> Sequence[Level]:
        if not self.has_sources:
            return self.local.levels(backend)
        return levels_on(backend or self._settings.backend)

    def _plan(self, job: Job, needs: Needs, level: Level) -> RemoteBuild:
        subject = job.subject
        names = [subject] if isinstance(subject, str) and not job.patch else []
        if self.has_sources:
            subject = self.tree(job)
            names.insert(0, digest(subject.key))
        elif not names:
            raise InputError("a patch or a work tree needs sources, and --repo has only binaries")
        backend = job.backend or self._settings.backend
        prefix = self._hint_prefix(level in (Level.FULL, Level.DOWNLOADED), backend)
        bare = Job(subject, backend=backend, configured_as=job.configured_as)
        hints = tuple(prefix + name for name in names)
        needs = replace(needs, model=None, notes=())
        return RemoteBuild(Path(), level, backend, job=bare, needs=needs, hints=hints)

    def _built(self, backend: str) -> set[str]:
        return set().union(*(worker.built for worker in self._workers.usable(backend).values()))

    def build(self, job: Job, needs: Needs, level: Level) -> Build:
        build = self._plan(job, needs, level)
        is_new = build.hints[0] not in self._built(build.backend)
        with Progress(f"A worker is building {job.name}") if is_new else nullcontext():
            (key, sources), worker = self._workers.run(partial(_describe, build), build)
        capability = self._workers.usable(build.backend).get(worker)
        if capability and not capability.built.issuperset(build.hints):
            capability.built.update(build.hints)
            if isinstance(job.subject, str):
                logger.info("%s is built on %s", short(job.subject), worker)
        return replace(build, prefix=Path(key), worker=worker, read=sources)

    def require_device(self, build: Build) -> None:
        """A worker checks its own device when it gets a build."""

    def run_beside(self, build: Build, work: Callable[[], T]) -> T:
        assert isinstance(build, RemoteBuild)
        return self._workers.run(work, build)[0]

    def one_machine(self) -> AbstractContextManager[None]:
        return self._workers.only_one()

    def already_built(self, full: bool) -> set[str]:
        prefix, hints = self._hint_prefix(full), self._built(self._settings.backend)
        return {hint.removeprefix(prefix) for hint in hints if hint.startswith(prefix)}
