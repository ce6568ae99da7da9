"""What every command does first and last: open the oracles, and add up what the result cost."""

import contextlib
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from llama_bisect.commands.named_ends import qualify
from llama_bisect.engine.observer import Observer
from llama_bisect.inputs.cases import Case, Kind
from llama_bisect.inputs.chat import needs_a_server
from llama_bisect.inputs.metric import Metric
from llama_bisect.inputs.random_model import RandomModel
from llama_bisect.inputs.settings import keys_in_library, refuse_ignored
from llama_bisect.observations import Job, Probe
from llama_bisect.oracles.base import Oracle, watched
from llama_bisect.resources import Cases, Resources
from llama_bisect.results import Bisection, Result
from llama_build import Build, InputError, Untestable, naming

logger = logging.getLogger(__name__)

R = TypeVar("R", bound=Result)

_COUNTED = ("builds", "objects", "conversions", "probes", "downloads")


class Work:
    """One command. Its costs count from the moment that it is made."""

    def __init__(self, resources: Resources, metric: Metric | None = None) -> None:
        self.resources, self._metric = resources, metric
        self._start, self._counts = time.monotonic(), resources.host.counts.copy()
        self._notes: list[str] = []
        self._ends: naming.Ends | None = None

    def resolve_ends(self, one: str, other: str) -> naming.Ends:
        """The result will say what the names became."""
        self._ends = naming.resolve_ends(self.resources.host, self.resources.source, one, other)
        return self._ends

    def _oracles(self, resources: Resources, ends: Sequence[Job] = ()) -> dict[str, Oracle]:
        kinds = watched(resources.settings).items()
        return {name: kind(resources, ends, self._metric) for name, kind in kinds}

    def observer(self, ends: Sequence[Job] = (), resources: Resources | None = None) -> Observer:
        resources = resources or self.resources
        host, provider, oracles = resources.host, resources.provider, self._oracles(resources, ends)

        def at_once(work: Callable[[Job], Any], jobs: Sequence[Job]) -> list[Any]:
            return host.each(work, jobs, at_least=provider.machines)

        return Observer(lambda: resources.source, provider, oracles, host.jobs, at_once)

    def cases(self, given: Cases, may_be_none: bool = False) -> list[Case]:
        """Each input once for every oracle that takes it, and the oracles' own."""
        inputs, settings, cases = self.resources.complete(given), self.resources.settings, []
        if self._metric and self._metric.reads_output and not settings.command:
            raise InputError("this --metric reads what a command prints, so it goes with --exec")
        if not settings.command:
            self.resources.reopen_model()
        oracles = self._oracles(self.resources)
        takes_texts = any(oracle.takes_texts for oracle in oracles.values())
        takes_requests = any(oracle.takes_requests for oracle in oracles.values())
        if any(not takes_texts and not (takes_requests and c.kind == Kind.CHAT) for c in inputs):
            what = "--exec" if settings.command else f"--watch {' and '.join(oracles)}"
            how = "its inputs from --chat" if takes_requests else "no input"
            raise InputError(f"{what} takes {how}")
        for_the_others = [case for case in inputs if not (takes_requests and needs_a_server(case))]
        for name, oracle in oracles.items():
            taken = inputs if oracle.takes_requests else for_the_others
            own = [replace(case, watch=name) for case in oracle.cases(taken)]
            if not own and (inputs or not may_be_none):
                options = "--chat" if oracle.takes_requests else "--text, --file, --cases or --chat"
                raise InputError(f"give an input for --watch {name}: {options}")
            cases += own
        return cases

    def with_models(self, cases: list[Case], jobs: Sequence[Job], may_be_lean: bool) -> list[Case]:
        """Where the model is random, each case once for every model that these builds make."""
        resources, settings = self.resources, self.resources.settings
        if settings.command or not isinstance(wanted := resources.model, RandomModel):
            return cases
        # An oracle's code is imported only by the commands that use it.
        from llama_bisect.oracles.output.making.maker import Maker
        from llama_bisect.oracles.output.running import Runs

        self._prepare_builds(jobs)
        observer = self.observer()
        if settings.lean or (may_be_lean and not settings.full):
            observer = observer.lean() or observer
        observer.build_ahead(jobs)
        revisions = [partial(observer.with_build, job) for job in jobs if observer.build(job)]
        revisions = revisions or [partial(observer.with_build, jobs[0])]  # which says why not
        made, not_made = [], defaultdict(list)
        for name, model in Maker(Runs(resources), wanted, revisions).make().items():
            if isinstance(model, str):
                not_made[model].append(name)
            else:
                made += [replace(it, model=model, name=f"{name} {it.workload}") for it in cases]
        self._notes = [f"not made: {', '.join(its)} ({why})" for why, its in not_made.items()]
        if not made:
            raise InputError(f"no model could be made: {self._notes[0]}")
        return made

    def corpus(self, jobs: Sequence[Job], seed: int) -> list[tuple[Case, float]]:
        oracles = self._oracles(self.resources).items()
        corpora = [(name, oracle.corpus(jobs, seed)) for name, oracle in oracles]
        return [(replace(case, watch=name), w) for name, corpus in corpora for case, w in corpus]

    def prepare(self, jobs: Sequence[Job], base: str | None = None) -> Observer:
        """Fail now, before any long build, if something is missing or mistyped."""
        resources, settings = self.resources, self.resources.settings
        _ = resources.reference  # starts it
        self._prepare_builds(jobs)
        observer = self.observer([*jobs, Job(base)] if base else jobs)
        for preface in filter(None, (each.preface for each in observer.descriptions)):
            logger.info("%s", preface)
        if settings.overrides:
            self._check_overrides(observer.lean() or observer, jobs)
        return observer

    def _prepare_builds(self, jobs: Sequence[Job]) -> None:
        usual = self.resources.settings.backend
        if backends := [it.backend or usual for it in jobs if not isinstance(it.subject, Build)]:
            self.resources.provider.prepare(backends)

    def without_search(self, jobs: Sequence[Job]) -> Observer:
        """With nothing to guide, lean builds are used only if the user asks for them."""
        observer = self.prepare(jobs)
        return (self.resources.settings.lean and observer.lean()) or observer

    def _check_overrides(self, observer: Observer, jobs: Sequence[Job]) -> None:
        """llama.cpp ignores a key that it does not know, so a typing error would pass."""

        def in_libraries() -> Iterator[str]:
            for build in filter(None, map(observer.build, jobs)):
                yield from observer.provider.run_beside(build, partial(keys_in_library, build))

        with contextlib.suppress(Untestable):  # observing the job will say why it has no model
            model, _ = self.resources.model_for(jobs[0])
            refuse_ignored(self.resources.settings.overrides, model, in_libraries)

    def finish(self, result: R, probes: Iterable[Probe]) -> R:
        done = self.resources.host.counts - self._counts
        result.notes += self.resources.notes(probes) + self._notes
        result.versions = self.resources.versions
        result.stats = {name: done[name] for name in _COUNTED}
        result.stats["seconds"] = round(time.monotonic() - self._start, 2)
        if isinstance(result, Bisection):
            shown_at = result.shown_at or time.monotonic()  # without a search, it is shown now
            result.stats["seconds_to_likely"] = round(shown_at - self._start, 2)
            if self._ends:
                qualify(result, self._ends)
        return result
