"""From a job to its observations: get the cheapest build that will do, and have it watched."""

import logging
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from llama_bisect.jobs import Job
from llama_bisect.observations import ConversionFailed, Outcome, Probe
from llama_bisect.oracles import Oracle
from llama_bisect.providers import Provider
from llama_build import LeftOut, Source, Untestable

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Observer:
    """All that the engine knows of the world."""

    source: Source
    provider: Provider
    oracle: Oracle
    cores: int
    at_once: Callable[[Callable[[Job], Probe], Sequence[Job]], list[Probe]]
    """Runs a function on several jobs side by side."""
    clock: Callable[[], float] = time.perf_counter

    def observe(self, job: Job) -> Probe:
        try:
            return self._observe_on_cheapest_build(job)
        except ConversionFailed as failure:
            return Probe.failed(job.size, Outcome.CONVERSION_ERROR, str(failure), failure.log)
        except Untestable as failure:
            return Probe.failed(job.size, Outcome.UNTESTABLE, str(failure), failure.log)

    def observe_all(self, jobs: Iterable[Job]) -> list[Probe]:
        if self.oracle.runs_alone:
            return list(map(self.observe, jobs))
        return self.at_once(self.observe, list(jobs))

    def _observe_on_cheapest_build(self, job: Job) -> Probe:
        """The one place that moves up a level: what a build left out is never a verdict."""
        needs = self.oracle.needs(job)
        for level in self.provider.levels(job, needs):
            try:
                build = self.provider.build(job, needs, level)
                self.provider.require_device(build)
                return self.oracle.observe(build, job, needs)
            except LeftOut as error:
                reason = str(error)
                logger.info("The %s build will not do: %s", level, reason)
        raise Untestable(f"its library cannot be used: {reason}")
