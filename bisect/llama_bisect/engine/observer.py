"""From a job to its observations: get one build, and have every oracle in use watch it."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

from llama_bisect.inputs.cases import Case
from llama_bisect.observations import (
    ConversionFailed,
    Job,
    Needs,
    Observation,
    Outcome,
    Probe,
    Variant,
)
from llama_bisect.oracles.base import Description, Oracle
from llama_bisect.providers import Provider
from llama_build import Build, LeftOut, Level, Source, Untestable
from llama_build.native.options import SHORTCUTS

logger = logging.getLogger(__name__)

T = TypeVar("T")

_MOST_ADDITIONS = 30  # each takes a link and a run; by then a wide build is the cheaper way


@dataclass(frozen=True)
class Observer:
    """All that the engine knows of the world."""

    open_source: Callable[[], Source]
    provider: Provider
    oracles: Mapping[str, Oracle]
    cores: int
    at_once: Callable[[Callable[[Job], Any], Sequence[Job]], list[Any]]
    """Runs a function on several jobs side by side."""
    clock: Callable[[], float] = time.monotonic
    is_lean: bool = False
    """It takes shortcuts in building, so what it sees is only likely."""
    variables: Mapping[str, str] = field(default_factory=dict)
    """Every run gets these."""
    _reached: set[str] = field(default_factory=set)
    """What one revision's lean build lacked, the next one's gets from the start."""
    _told: set[str] = field(default_factory=set)

    @property
    def source(self) -> Source:
        """Users' own builds need none, and to open one may take a clone."""
        return self.open_source()

    def oracle_of(self, case: Case) -> Oracle:
        return self.oracles[case.watch or next(iter(self.oracles))]

    @property
    def descriptions(self) -> list[Description]:
        reached = frozenset(self._reached) if self.is_lean else None
        return [oracle.describe(reached) for oracle in self.oracles.values()]

    @property
    def is_timed(self) -> bool:
        return any(oracle.metric for oracle in self.oracles.values())

    @property
    def runs_alone(self) -> bool:
        return self.is_timed or any(oracle.runs_alone for oracle in self.oracles.values())

    def lean(self) -> "Observer | None":
        """The same on lean builds, if those can show what is watched."""
        if self.is_timed or not all(each.can_be_lean for each in self.descriptions):
            return None
        return replace(self, is_lean=True) if self.provider.levels(None)[0] in SHORTCUTS else None

    def observe(self, job: Job) -> Probe:
        try:
            return self._on_cheapest_build(job, partial(self._watch, job))
        except Untestable as failure:
            is_converter = isinstance(failure, ConversionFailed)
            outcome = Outcome.CONVERSION_ERROR if is_converter else Outcome.UNTESTABLE
            seen = Observation(outcome, detail=str(failure))
            return Probe((seen,) * len(job.cases), log=failure.log)

    def observe_all(self, jobs: Iterable[Job]) -> list[Probe]:
        jobs = list(jobs)
        if self.provider.machines > 1 or not self.runs_alone:
            return self.at_once(self.observe, jobs)
        self.build_ahead(jobs)
        return list(map(self.observe, jobs))

    def build_ahead(self, jobs: Sequence[Job]) -> None:
        """One build leaves cores idle, so several are made at once before any of them runs."""
        if len(jobs) > 1 and not jobs[0].is_repeat:
            self.at_once(self.build, jobs)

    def build(self, job: Job) -> Build | None:
        """None if there is none. Observing the job will say why."""
        with contextlib.suppress(Untestable):
            return self.with_build(job, lambda build: build)
        return None

    def with_build(self, job: Job, use: Callable[[Build], T]) -> T:
        """May raise `Untestable`."""
        return self._on_cheapest_build(job, lambda build, _: use(build))

    def _needs(self, job: Job) -> Needs:
        """Those of all oracles together, so that they share a build."""
        every = [oracle.needs(job) for oracle in self.oracles.values()]
        return replace(
            next((needs for needs in every if needs.model), every[0]),
            for_a_command=any(needs.for_a_command for needs in every),
            programs=sorted({name for needs in every for name in needs.programs}),
            inference=any(needs.inference for needs in every),
            headers=any(needs.headers for needs in every),
            is_timed=self.is_timed,
            reached=frozenset(self._reached if self.is_lean else ()).union(
                *(it.reached for it in every)
            ),
        )

    def _watch(self, job: Job, build: Build, needs: Needs) -> Probe:
        build = replace(build, variables={**self.variables, **(job.variant or Variant()).variables})
        self.provider.require_device(build)
        results: dict[int, Observation] = {}
        notes, recalled = list(needs.notes), set[int]()
        for oracle in self.oracles.values():
            if own := [at for at, case in enumerate(job.cases) if self.oracle_of(case) is oracle]:
                cases, is_repeat = (
                    [job.cases[at] for at in own],
                    job.is_repeat or bool(oracle.metric),
                )
                varied = oracle.varied(job.variant) if job.variant else oracle
                probe = varied.observe(build, replace(job, cases=cases, is_repeat=is_repeat), needs)
                results.update(zip(own, probe.results, strict=True))
                notes += probe.notes
                recalled.update(own[at] for at in probe.recalled)
        in_order = tuple(results[at] for at in range(len(job.cases)))
        return Probe(in_order, build.level, tuple(notes), needs.model, recalled=recalled)

    def _on_cheapest_build(self, job: Job, use: Callable[[Build, Needs], T]) -> T:
        """The one place that moves up a level: what a build left out is never an observation."""
        own = job.subject if isinstance(job.subject, Build) else None
        levels = [own.level] if own else list(self.provider.levels(job.backend))
        levels = levels[0 if self.is_lean else -1 :]
        needs, additions = self._needs(job), 0
        while True:
            try:
                return use(own or self.provider.build(job, needs, levels[0]), needs)
            except LeftOut as error:
                is_new = error.symbol and error.symbol not in needs.reached
                if levels[0] == Level.LEAN and is_new and additions < _MOST_ADDITIONS:
                    logger.info("Adding %s to the lean build", error.symbol)
                    additions += 1
                    self._reached.add(error.symbol)
                    needs = replace(needs, reached=needs.reached | {error.symbol})
                elif len(levels) > 1:
                    message = f"The {levels.pop(0)} build will not do: {error}"
                    logger.log(logging.DEBUG if message in self._told else logging.INFO, message)
                    self._told.add(message)
                else:
                    raise Untestable(f"its library cannot be used: {error}") from error
