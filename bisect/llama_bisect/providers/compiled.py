"""Builds made on this machine."""

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache

from llama_bisect.observations import Job, Needs
from llama_bisect.providers.base import Provider
from llama_bisect.settings import Settings
from llama_build import Build, Builder, BuildOptions, Host, Level, Patch, Source, Tree
from llama_build.native.cuda import require_driver

_TREES_KEPT = 8  # a step asks for the same few revisions several times


class Compiled(Provider):
    """The source is opened only when a tree is wanted."""

    def __init__(self, host: Host, settings: Settings, source: Callable[[], Source]) -> None:
        super().__init__(host, settings)
        self._source = source
        self.patches = [Patch.read(path) for path in settings.patches]
        self._builders: dict[str, Builder] = {}
        self._tree_of = lru_cache(_TREES_KEPT)(lambda name: self._patched(source().tree(name)))

    def builder(self, backend: str | None = None) -> Builder:
        backend = backend or self._settings.backend
        if backend not in self._builders:
            options = BuildOptions(backend, self._settings.defines, self._settings.cuda_arch)
            self._builders[backend] = Builder(self._host, options)
        return self._builders[backend]

    @property
    def versions(self) -> dict[str, str]:
        builder = next(iter(self._builders.values()), None)
        return {"compiler": builder.toolchain.version} if builder else {}

    def prepare(self, backends: Iterable[str] = ()) -> None:
        for backend in set(backends) or {self._settings.backend}:
            self.builder(backend)
            if backend == "cuda":
                require_driver()

    def tree(self, job: Job) -> Tree:
        assert not isinstance(job.subject, Build)
        if isinstance(job.subject, Tree):
            tree = job.subject
        elif job.subject is None:
            tree = self._patched(self._source().work_tree())
        else:
            tree = self._tree_of(job.subject)
        return job.patch.apply(self._host, tree) if job.patch else tree

    def levels(self, backend: str | None) -> Sequence[Level]:
        return self.builder(backend).levels

    def build(self, job: Job, needs: Needs, level: Level) -> Build:
        built = self.builder(job.backend).build(
            self.tree(job),
            level,
            programs=needs.programs,
            architecture=needs.architecture,
            optimise=needs.optimise,
            inference=needs.inference,
            configured_as=job.configured_as,
            reached=needs.reached,
            for_a_command=needs.for_a_command,
            name=job.name,
        )
        if isinstance(job.subject, str) and not job.patch:
            hint = self._hint_prefix(level == Level.FULL, job.backend) + job.subject
            self._host.cache.ensure("built", hint, lambda _: None)
        return built

    def already_built(self, full: bool) -> set[str]:
        prefix = self._hint_prefix(full)
        return {key.removeprefix(prefix) for key in self._host.cache.keys("built", prefix)}

    def _patched(self, tree: Tree) -> Tree:
        for patch in self.patches:
            tree = patch.apply(self._host, tree)
        return tree
