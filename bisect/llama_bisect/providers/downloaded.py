"""Builds that others have published."""

from collections.abc import Iterable, Sequence
from functools import partial
from threading import Event

from llama_bisect.observations import Job, Needs
from llama_bisect.providers.base import Provider
from llama_bisect.settings import Settings
from llama_build import Build, Host, InputError, Level, Tree, Untestable
from llama_build.backends import require_known
from llama_build.native.cuda import require_driver
from llama_build.prebuilt.base import Published


class Downloaded(Provider):
    """While one build is observed, those that may come next are downloaded."""

    has_sources = False

    def __init__(self, host: Host, settings: Settings, source: Published) -> None:
        super().__init__(host, settings)
        self._backend, self._source = settings.backend, source
        self._upcoming: Sequence[str] = ()
        self._ahead: dict[str, Event] = {}
        compiling = {
            "--patch": settings.patches,
            "--convert": settings.convert,
            "-D": settings.defines,
            "--cuda-arch": settings.cuda_arch,
        }
        for option, value in compiling.items():
            if value:
                raise self._needs_sources(option)

    def _needs_sources(self, what: str) -> InputError:
        return InputError(f"{what} needs sources, and --repo {self._source.name} has only binaries")

    @property
    def versions(self) -> dict[str, str]:
        return {"builds": f"{self._source.publisher}'s"}

    def prepare(self, backends: Iterable[str] = ()) -> None:
        for backend in set(backends) or {self._backend}:
            require_known(backend)
            self._source.require(backend)
            if backend == "cuda":
                require_driver()

    def tree(self, job: Job) -> Tree:
        raise self._needs_sources("this")

    def levels(self, backend: str | None) -> Sequence[Level]:
        return [Level.DOWNLOADED]

    def build(self, job: Job, needs: Needs, level: Level) -> Build:
        if job.patch or not isinstance(job.subject, str):
            raise self._needs_sources("a patch or a work tree")
        for revision, unwanted in list(self._ahead.items()):
            if revision != job.subject:  # it would slow the download that is waited for
                unwanted.set()
        try:
            name = self._source.resolve(job.subject)  # a cluster's worker may have an older listing
            build = self._source.fetch(name, job.backend or self._backend, needs.headers)
        finally:
            self._download_ahead(job.subject)
        for name in needs.programs:
            if not build.program(name):
                raise Untestable(f"it has no program named {name}")
        return build

    def anticipate(self, revisions: Sequence[str]) -> None:
        self._upcoming = revisions

    def _download_ahead(self, present: str) -> None:
        upcoming, self._upcoming = self._upcoming, ()
        if not upcoming:
            return
        fetched = self.already_built(full=True) | {present}
        self._ahead = {revision: Event() for revision in upcoming if revision not in fetched}
        for revision, unwanted in self._ahead.items():
            self._host.in_background(partial(self._prefetch, revision, unwanted))

    def _prefetch(self, revision: str, unwanted: Event) -> None:
        if not unwanted.is_set():
            self._source.prefetch(revision, self._backend, unwanted)

    def already_built(self, full: bool) -> set[str]:
        return self._source.fetched(self._backend)
