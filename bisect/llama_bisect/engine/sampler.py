"""Run revisions as often as is asked, and keep what each run gave and what it cost."""

import math
import random
import statistics
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from llama_bisect.aspects import Aspect, Number
from llama_bisect.engine.observer import Observer
from llama_bisect.inputs.cases import Case
from llama_bisect.observations import Job, Observation, Probe
from llama_bisect.search.posterior import Prices

Run = dict[int, Observation]
"""What one run gave, by the index of the case."""
Pair = tuple[Run, Run]

_GUESSED_BUILD = 60  # seconds; it counts as one more build that was timed
_TICK = 1e-6  # a clock may be too coarse to see a run


class Symptom(NamedTuple):
    """One aspect of one case, in which two revisions may differ."""

    case: int
    aspect: Aspect[Any]


class Sampler:
    """A name stands for that revision, unless it is in `jobs` or was `stated`."""

    def __init__(self, observer: Observer, cases: Sequence[Case]) -> None:
        self.observer, self.cases = observer, cases
        self.jobs: dict[str, Job] = {}
        self.first: dict[str, Probe] = {}
        self.samples: defaultdict[str, dict[int, list[Observation]]] = defaultdict(dict)
        """By name and case. The first may come from the cache, and the rest never do."""
        self.varying: defaultdict[Symptom, set[str]] = defaultdict(set)
        """The names that have answered differently twice."""
        self.pairs: defaultdict[tuple[str, str], list[Pair]] = defaultdict(list)
        self.repeats = 0
        self.built = set(observer.provider.already_built(full=not observer.is_lean))
        self._stated: set[str] = set()
        self._real_runs: Counter[tuple[str, int]] = Counter()
        self._baselines: dict[Case, Observation] = {}
        self._until: int | None = None
        self._random = random.Random(0)
        self._running_seconds = 0.0
        self._building_seconds: list[float] = [_GUESSED_BUILD]

    @property
    def prices(self) -> Prices:
        run = self._running_seconds / max(self.repeats, 1) + _TICK
        return Prices(run, max(0, statistics.fmean(self._building_seconds) - run))

    def runs(self, name: str, case: int) -> float:
        """How many really took place. An answer that was stated needs none."""
        is_final = name in self._stated or self.observer.oracle_of(self.cases[case]).answers_once
        return math.inf if is_final else self._real_runs[name, case]

    def typical(self, name: str, case: int) -> Observation:
        """The first sample that did not fail, or else the first."""
        samples = self.samples[name][case]
        return next((seen for seen in samples if not seen.failure), samples[0])

    def name_of(self, symptom: Symptom) -> str:
        case, name = self.cases[symptom.case], symptom.aspect.name
        return f"{name} ({case.name})" if case.is_optional else name

    def probe(self, name: str, cases: Iterable[int]) -> Probe:
        return replace(self.first[name], results=tuple(self.typical(name, at) for at in cases))

    def state(self, name: str, results: Sequence[Observation]) -> None:
        """Give a name answers that no build made, such as a reference's."""
        self._stated.add(name)
        self._keep(name, range(len(results)), Probe(tuple(results)))

    def adopt(self, other: "Sampler") -> None:
        """Take over the runs that another has made of these cases, on the same builds."""
        for at, case in enumerate(self.cases):
            if case in other.cases and not self.observer.oracle_of(case).metric:
                theirs = other.cases.index(case)
                for name, samples in other.samples.items():
                    for seen in samples.get(theirs, ()):
                        self._keep(
                            name, [at], replace(other.first[name], results=(seen,), recalled=())
                        )
                    self._real_runs[name, at] = other._real_runs[name, theirs]

    def stopping_early(self, case: int, until: int) -> "Sampler":
        """Another for this one case and with the same baseline, whose jobs have that `until`."""
        other = Sampler(self.observer, [self.cases[case]])
        other._baselines, other._until = dict(self._baselines), until
        return other

    def add(self, names: Iterable[str], cases: Sequence[int]) -> None:
        """Make sure that each has a sample of these cases. The first to work is the baseline."""
        observer = self.observer
        new = [name for name in names if not self.samples[name].keys() >= set(cases)]
        cases = [at for at in cases if any(at not in self.samples[name] for name in new)]
        if observer.runs_alone and not self._baselines:
            observer.build_ahead([self._job(name, cases) for name in new])
        while new:
            has_baselines = all(self.cases[at] in self._baselines for at in cases)
            count = 1 if observer.runs_alone and not has_baselines else len(new)
            batch, new, start = new[:count], new[count:], observer.clock()
            probes = observer.observe_all(self._job(name, cases) for name in batch)
            if not self.built.issuperset(batch):
                self._building_seconds.append((observer.clock() - start) / count)
            for name, probe in zip(batch, probes, strict=True):
                self._keep(name, cases, probe)

    def repeat(self, names: Collection[str], cases: Sequence[int]) -> dict[str, Run]:
        """Run each again, in a random order, so that nothing can keep in step with us."""
        runs = {name: {at: self.typical(name, at) for at in cases} for name in self._stated}
        order = [name for name in names if name not in self._stated]
        if self._random.random() >= 0.5:
            order.reverse()
        start = self.observer.clock()
        probes = self.observer.observe_all(self._job(name, cases, True) for name in order)
        self._running_seconds += self.observer.clock() - start
        self.repeats += len(order)
        for name, probe in zip(order, probes, strict=True):
            runs[name] = self._keep(name, cases, probe)
        return runs

    def pair(self, one: str, other: str, cases: Sequence[int]) -> Pair:
        runs = self.repeat([one, other], cases)
        self.pairs[one, other].append((runs[one], runs[other]))
        return runs[one], runs[other]

    def shuffled(self, one: str, other: str, cases: Sequence[int], count: int) -> list[Pair]:
        """Run each so many times, all in one random order, and pair the runs up as they came."""
        runs: dict[str, list[Run]] = {one: [], other: []}
        for name in self._random.sample([one, other] * count, 2 * count):
            runs[name].append(self.repeat([name], cases)[name])
        pairs = list(zip(runs[one], runs[other], strict=True))
        self.pairs[one, other] += pairs
        return pairs

    def _job(self, name: str, cases: Sequence[int], is_repeat: bool = False) -> Job:
        job, chosen = self.jobs.get(name) or Job(name), [self.cases[at] for at in cases]
        job = replace(job, cases=chosen, is_repeat=is_repeat)
        return replace(job, baselines=self._baselines, until=self._until)

    def _keep(self, name: str, cases: Sequence[int], probe: Probe) -> Run:
        self.first.setdefault(name, probe)
        run = {}
        for at, (case, seen) in enumerate(zip(cases, probe.results, strict=True)):
            if samples := self.samples[name].setdefault(case, []):
                seen = self._hold_against(name, case, seen)
            samples.append(seen)
            run[case] = seen
            self._real_runs[name, case] += at not in probe.recalled
            if seen.ok and self.observer.runs_alone and name not in self._stated:
                self._baselines.setdefault(self.cases[case], seen)
        return run

    def _hold_against(self, name: str, case: int, seen: Observation) -> Observation:
        """Note how a sample differs from the earlier ones. An equal one is kept only once."""
        typical = self.typical(name, case)
        for aspect in seen.aspects:
            if not isinstance(aspect, Number) and typical.agrees(seen, aspect) is False:
                self.varying[Symptom(case, aspect)].add(name)
        return typical if typical == seen else seen
