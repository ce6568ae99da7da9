"""The settings of a piece of work, and all that they open."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, fields
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Self

from llama_bisect.engine.observer import Observer
from llama_bisect.inputs.cases import Case
from llama_bisect.inputs.chat import Messages, Request, as_request
from llama_bisect.inputs.model import ModelFile
from llama_bisect.jobs import Job
from llama_bisect.observations import Observation, Probe
from llama_bisect.oracles import Oracle, oracle_for
from llama_bisect.providers.compiled import Compiled
from llama_bisect.reference.client import Reference
from llama_bisect.resources import Cases, Resources
from llama_bisect.settings import Settings
from llama_build import Builder, Host, InputError, Source, Tree
from llama_build.convert.converter import Converter
from llama_build.convert.environment import Environment


def _open_host(settings: Settings) -> Host:
    return Host(Path(settings.cache) if settings.cache else None, settings.jobs)


@dataclass(kw_only=True)
class Lab(Settings):
    """Close it, or use `with`. A setting that is changed counts from the next call on."""

    def __post_init__(self) -> None:
        settings = self.snapshot()
        self._open(settings, _open_host(settings), host_is_new=True)

    def __setattr__(self, name: str, value: object) -> None:
        settings = [item.name for item in fields(Settings)]
        is_new = name not in settings and not name.startswith("_") and not hasattr(type(self), name)
        if is_new and (meant := get_close_matches(name, settings, 1, cutoff=0.85)):
            raise InputError(f"a Lab has no setting {name}: is it {meant[0]}?")
        super().__setattr__(name, value)

    def _open(self, settings: Settings, host: Host, host_is_new: bool) -> None:
        try:
            resources = Resources(settings, host)
            self._oracle = oracle_for(resources)
        except BaseException:
            if host_is_new:
                host.close()
            raise
        self._resources = resources

    def _follow_settings(self) -> None:
        settings, old = self.snapshot(), self._resources
        if repr(settings) == repr(old.settings):  # as values, 1 would pass for True or 1.0
            return
        old.host.runner.check()
        moved = (settings.cache, settings.jobs) != (old.settings.cache, old.settings.jobs)
        self._open(settings, _open_host(settings) if moved else old.host, host_is_new=moved)
        old.close()
        if moved:
            old.host.close()

    def close(self) -> None:
        self._resources.close()
        self._resources.host.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def resources(self) -> Resources:
        self._follow_settings()
        return self._resources

    @property
    def oracle(self) -> Oracle:
        self._follow_settings()
        return self._oracle

    @property
    def observer(self) -> Observer:
        """What the engine works with."""
        resources = self.resources
        host, provider = resources.host, resources.provider

        def at_once(work: Callable[[Job], Any], jobs: Sequence[Job]) -> list[Any]:
            return host.each(work, jobs, at_least=provider.machines)

        return Observer(resources.source, provider, self.oracle, host.jobs, at_once)

    @contextlib.contextmanager
    def changed(self, **settings: object) -> Iterator[None]:
        """Have other settings for a while."""
        before = {name: getattr(self, name) for name in settings}
        vars(self).update(settings)
        try:
            yield
        finally:
            vars(self).update(before)

    def prepare(self, backends: Iterable[str] = (), ends: Sequence[str] = ()) -> None:
        """Start a command. Fail now, before any long build, if something is missing."""
        self.oracle.prepare(ends)
        self.resources.provider.prepare(backends)

    def chat(self, messages: Messages | Request) -> Case:
        """The case for a list of messages, or for a request that has one."""
        return self.oracle.chat_case(as_request(messages))

    def cases(self, given: Cases) -> list[Case]:
        """The user's, settled, or else those that the oracle always watches."""
        return self.resources.complete(given) or list(self.oracle.own_cases)

    # Short ways to the parts, for programs.

    @property
    def host(self) -> Host:
        return self.resources.host

    @property
    def source(self) -> Source:
        return self.resources.source

    @source.setter
    def source(self, source: Source) -> None:
        self.repo = source

    @property
    def environment(self) -> Environment:
        return self.resources.environment

    @property
    def origin(self) -> ModelFile | Converter:
        return self.resources.model

    @property
    def judge(self) -> Reference | None:
        return self.resources.reference

    @property
    def versions(self) -> dict[str, str]:
        return self.resources.versions

    def builder(self, backend: str | None = None) -> Builder:
        provider = self.resources.provider.local
        if not isinstance(provider, Compiled):
            raise InputError(f"the builds of {self.source.name} are not compiled here")
        return provider.builder(backend)

    def settle(self, cases: Cases) -> list[Case]:
        return self.resources.complete(cases)

    def expected(self, cases: Sequence[Case]) -> list[Observation | None]:
        return self.resources.expected(cases)

    def notes(self, probes: Iterable[Probe]) -> list[str]:
        return self.resources.notes(probes)

    def tree(self, revision: str | None) -> Tree:
        """A revision's tree (None: the work tree), patched. May raise `Untestable`."""
        return self.resources.provider.tree(Job(revision and self.source.resolve(revision)))

    def probe(
        self,
        subject: str | Tree | None,
        cases: Sequence[Case],
        *,
        full: bool = False,
        attempt: int = 0,
        backend: str | None = None,
        converter_from: str | None = None,
    ) -> Probe:
        """Observe a tree, a revision or (None) the work tree, on settled cases."""
        if isinstance(subject, str):
            subject = self.source.resolve(subject)
        job = Job(subject, cases, full, attempt, backend, converter_from=converter_from)
        return self.observer.observe(job)
