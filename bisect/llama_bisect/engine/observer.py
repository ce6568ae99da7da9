"""From a job to its observations: get the cheapest build that will do, and have it watched."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from llama_bisect.jobs import Job, Needs
from llama_bisect.observations import ConversionFailed, Outcome, Probe
from llama_bisect.oracles import Oracle
from llama_bisect.providers import Provider
from llama_build import LeftOut, Level, Source, Untestable
from llama_build.native.options import SHORTCUTS

logger = logging.getLogger(__name__)

_MOST_ADDITIONS = 30  # each takes a link and a run; by then a wide build is the cheaper way


@dataclass(frozen=True)
class Observer:
    """All that the engine knows of the world."""

    source: Source
    provider: Provider
    oracle: Oracle
    cores: int
    at_once: Callable[[Callable[[Job], Any], Sequence[Job]], list[Any]]
    """Runs a function on several jobs side by side."""
    clock: Callable[[], float] = time.perf_counter
    guesses: bool = False
    """Take shortcuts although the oracle needs full builds. What is seen there is only a guess."""
    _reached: set[str] = field(default_factory=set)
    """What one revision's lean build lacked, the next one's gets from the start."""

    def observe(self, job: Job) -> Probe:
        try:
            return self._observe_on_cheapest_build(job)
        except ConversionFailed as failure:
            return Probe.failed(job.size, Outcome.CONVERSION_ERROR, str(failure), failure.log)
        except Untestable as failure:
            return Probe.failed(job.size, Outcome.UNTESTABLE, str(failure), failure.log)

    def observe_all(self, jobs: Iterable[Job]) -> list[Probe]:
        jobs, oracle = list(jobs), self.oracle
        has_room = self.provider.machines > 1 and not oracle.keeps_order
        if has_room or not oracle.runs_alone:
            return self.at_once(self.observe, jobs)
        if len(jobs) > 1:
            self.at_once(self._build_ahead, jobs)
        return list(map(self.observe, jobs))

    def needs(self, job: Job) -> Needs:
        needs = replace(self.oracle.needs(job), reached=frozenset(self._reached))
        return replace(needs, full=False) if self.guesses else needs

    def _build_ahead(self, job: Job) -> None:
        """A lean build leaves cores idle, so several are made at once. A full one does not."""
        with contextlib.suppress(Untestable, LeftOut):  # these show when the job's turn comes
            needs = self.needs(job)
            level = self.provider.levels(job, needs)[0]
            if not job.attempt and (level in SHORTCUTS or self.provider.machines > 1):
                self.provider.build(job, needs, level)

    def _observe_on_cheapest_build(self, job: Job) -> Probe:
        """The one place that moves up a level: what a build left out is never a verdict."""
        needs = self.needs(job)
        for level in self.provider.levels(job, needs):
            try:
                return self._observe_at(level, job, needs)
            except LeftOut as error:
                reason = str(error)
                logger.info("The %s build will not do: %s", level, reason)
        raise Untestable(f"its library cannot be used: {reason}")

    def _observe_at(self, level: Level, job: Job, needs: Needs) -> Probe:
        """A lean build is given whatever it turns out to lack, for as long as that helps."""
        additions = 0
        while True:
            try:
                build = self.provider.build(job, needs, level)
                self.provider.require_device(build)
                return self.oracle.observe(build, job, needs)
            except LeftOut as error:
                is_new = error.symbol and error.symbol not in needs.reached
                if level != Level.LEAN or not is_new or additions == _MOST_ADDITIONS:
                    raise
                logger.info("Adding %s to the lean build", error.symbol)
                additions += 1
                self._reached.add(error.symbol)
                needs = replace(needs, reached=needs.reached | {error.symbol})
