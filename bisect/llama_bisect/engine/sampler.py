"""Run revisions again and again, one at a time, and keep what that gave and what it cost."""

import random
import statistics
from collections import Counter, defaultdict
from dataclasses import replace

from llama_bisect.engine.observer import Observer
from llama_bisect.jobs import Job
from llama_bisect.observations import Observation, Probe
from llama_bisect.search.posterior import Prices

Pair = tuple[Observation, Observation]

_FIRST_ATTEMPT = 1_000_000  # beyond those of the exact search, whose answers may be cached
_GUESSED_BUILD = 60  # seconds; it counts as one more build that was timed
_TICK = 1e-6  # a clock may be too coarse to see a run


class Sampler:
    """`job` is for one case, and for any subject."""

    def __init__(self, observer: Observer, job: Job) -> None:
        self.observer, self._job = observer, job
        self.built = set(observer.provider.already_built(full=job.full))
        self.first: dict[str, Probe] = {}
        """Each revision's run that came with its build, and warmed it up. It never counts."""
        self.runs: defaultdict[str, list[Observation]] = defaultdict(list)
        self.pairs: defaultdict[tuple[str, str], list[Pair]] = defaultdict(list)
        self.skipped: set[str] = set()
        self.count = 0
        self._jobs: dict[str, Job] = {}
        self._attempts: Counter[str] = Counter()
        self._distinct: dict[Observation, Observation] = {}
        self._random = random.Random(0)
        self._running_seconds = 0.0
        self._building_seconds: list[float] = [_GUESSED_BUILD]

    @property
    def prices(self) -> Prices:
        run = self._running_seconds / max(self.count, 1) + _TICK
        return Prices(run, max(0, statistics.fmean(self._building_seconds) - run))

    def crossed(self, library: str, converter: str) -> str:
        """A name for one revision's library with another's converter."""
        name = f"{library[:10]} with {converter[:10]}'s converter"
        self._jobs[name] = replace(self._job, subject=library, converter_from=converter)
        return name

    def warm_up(self, name: str) -> Observation:
        if name not in self.first:
            self._jobs.setdefault(name, replace(self._job, subject=name))
            self.first[name], seconds = self._observe(name)
            if name not in self.built:
                self._building_seconds.append(seconds)
        return self.first[name].results[0]

    def run(self, name: str) -> Observation:
        self.warm_up(name)
        probe, seconds = self._observe(name)
        self._running_seconds += seconds
        self.count += 1
        [seen] = probe.results
        self.runs[name].append(self._distinct.setdefault(seen, seen))  # an answer can be large
        return self.runs[name][-1]

    def run_pair(self, one: str, other: str) -> Pair:
        """In a random order, so that nothing on the machine can keep in step with us."""
        order = (one, other) if self._random.random() < 0.5 else (other, one)
        seen = {name: self.run(name) for name in order}
        self.pairs[one, other].append((seen[one], seen[other]))
        return seen[one], seen[other]

    def _observe(self, name: str) -> tuple[Probe, float]:
        self._attempts[name] += 1
        job = replace(self._jobs[name], attempt=_FIRST_ATTEMPT + self._attempts[name])
        start = self.observer.clock()
        probe = self.observer.observe(job)
        return probe, self.observer.clock() - start
