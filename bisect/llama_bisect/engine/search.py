"""Drive the search: probe what it asks for, and check what it finds."""

import logging
from collections.abc import Hashable, Sequence

from llama_bisect.engine.guide import Guide
from llama_bisect.engine.verdicts import Judge
from llama_bisect.inputs.cases import Case
from llama_bisect.lab import Lab
from llama_bisect.observations import Probe
from llama_bisect.results import Step
from llama_bisect.search.boundaries import Boundary, State, analyse, main_line
from llama_build import Level, Tree
from llama_build.cache import digest
from llama_build.sources import History

logger = logging.getLogger(__name__)

# A lean build has about eight large units; further cores go to further revisions.
_JOBS_PER_BUILD = 8
# A boundary is sampled in two more processes, and a short text several times in each.
_ATTEMPTS, _REPEATS, _SHORT = (1, 2), 8, 10_000


def short(revision: str) -> str:
    return revision[:10] if len(revision) >= 40 else revision


class Interrupted(KeyboardInterrupt):
    """Ctrl-C during a search. `ranges` holds the pairs of revisions that a change lies between."""

    def __init__(self, ranges: Sequence[tuple[str, str]]) -> None:
        super().__init__("; ".join(f"{short(old)}..{short(new)}" for old, new in ranges))
        self.ranges = list(ranges)


class Walk:
    """One search, on one kind of build."""

    def __init__(self, lab: Lab, cases: Sequence[Case], judge: Judge, full: bool) -> None:
        self.lab, self.cases, self.judge, self.full = lab, cases, judge, full
        self.probes: dict[str, Probe] = {}
        self.verdicts: dict[str, int | None] = {}
        self.path: list[Step] = []
        self._behaviours: dict[Hashable, int] = {}
        settings = (lab.backend, sorted(lab.defines.items()), list(map(str, lab.patches)), full)
        self._prefix = digest(settings, lab.command and lab.command.programs)[:12] + "-"
        self._width = 1 if full or lab.command else max(1, lab.host.jobs // _JOBS_PER_BUILD)

    def record(self, revision: str, probe: Probe) -> None:
        verdict = self.judge.verdict(probe)
        number = (
            None if verdict is None else self._behaviours.setdefault(verdict, len(self._behaviours))
        )
        self.probes[revision], self.verdicts[revision] = probe, number
        summary = (
            probe.results[0].summary
            if number is None or len(self.cases) == 1
            else f"{len(self.cases)} cases"
        )
        self.path.append(Step(revision, number, summary, probe.level))
        logger.info(
            "%s: %s (%s)",
            short(revision),
            summary,
            "skipped" if number is None else f"behaviour {number + 1}",
        )
        if probe.level:  # a hint for later searches
            self.lab.host.cache.ensure("built", self._prefix + revision, lambda _: None)

    def test(self, revisions: Sequence[str]) -> None:
        untested = [revision for revision in revisions if revision not in self.verdicts]
        for start in range(0, len(untested), self._width + 1):
            batch = untested[start : start + self._width + 1]
            probes = self.lab.host.each(
                lambda r: self.lab.probe(r, self.cases, full=self.full), batch
            )
            for revision, probe in zip(batch, probes, strict=True):
                self.record(revision, probe)

    def search(
        self, history: History, old: str, new: str, required: Sequence[str] = ()
    ) -> list[Boundary]:
        """Test the `required` revisions, then narrow down every difference."""
        lab = self.lab
        line = main_line(history.parents, old, new)
        built = {
            key.removeprefix(self._prefix) for key in lab.host.cache.keys("built", self._prefix)
        }
        lean = not (self.full or lab.command or lab.builder().lowest_level == Level.FULL)
        guide = Guide(lab, history, built, self._judge_graft if lean else None)
        try:
            self.test(required)
            while (state := analyse(history.parents, line, self.verdicts)).needed or state.gaps:
                chosen = state.needed or guide.choose(state.gaps[0], self.verdicts, self._width)
                left = sum(revision not in self.verdicts for gap in state.gaps for revision in gap)
                steps = guide.steps_left(state.gaps) + len(state.needed)
                logger.info(
                    "Testing %s (revisions left: %d, steps left: about %d)",
                    *(", ".join(map(short, chosen)), left + len(state.needed), steps),
                )
                self.test(chosen)
        except KeyboardInterrupt:
            raise Interrupted(
                _ranges(analyse(history.parents, line, self.verdicts)) or [(old, new)]
            ) from None
        return state.boundaries

    def _judge_graft(self, tree: Tree) -> Hashable | None:
        return self.judge.verdict(self.lab.probe(tree, self.cases))

    def differing(self, boundary: Boundary) -> list[int]:
        """The cases that behave differently across a boundary."""
        pairs = zip(
            self.probes[boundary.before[0]].results,
            self.probes[boundary.after].results,
            strict=True,
        )
        return [
            i for i, (old, new) in enumerate(pairs) if self.judge.key(old) != self.judge.key(new)
        ]

    def holds_on_full_builds(self, boundary: Boundary) -> bool:
        """Repeat a boundary that involves a crash or a time-out on full builds."""
        sides = [*boundary.before, boundary.after]
        differing = self.differing(boundary)
        doubtful = any(self.probes[side].results[i].broke for side in sides for i in differing)
        if not doubtful or all(self.probes[side].level == Level.FULL for side in sides):
            return True
        logger.info("Confirming the change at %s on full builds", short(boundary.after))
        probes = self.lab.host.each(lambda side: self.lab.probe(side, self.cases, full=True), sides)
        for side, probe in zip(sides, probes, strict=True):
            if self.judge.verdict(probe) != self.judge.verdict(self.probes[side]):
                logger.info("It does not hold there; searching again on full builds")
                return False
        self.probes.update(zip(sides, probes, strict=True))
        return True

    def unstable(self, revisions: Sequence[str], index: int = 0) -> tuple[str, Probe] | None:
        """The first revision that answers a case differently when asked again, and that answer."""
        case = self.cases[index]

        def again(job: tuple[str, int]) -> Probe | None:
            first = self.probes[job[0]]
            once = self.lab.command or len(case.text) > _SHORT or first.results[index].broke
            cases = [case] * (1 if once else _REPEATS)
            probe = self.lab.probe(job[0], cases, full=first.level == Level.FULL, attempt=job[1])
            others = [
                r
                for r in probe.results
                if self.judge.key(r) != self.judge.key(first.results[index])
            ]
            return Probe((others[0],), probe.level) if others else None

        jobs = [
            (revision, attempt)
            for revision in revisions
            for attempt in _ATTEMPTS[: 1 if self.lab.command else 2]
        ]
        answers = zip(jobs, self.lab.host.each(again, jobs), strict=True)
        return next(((job[0], answer) for job, answer in answers if answer), None)


def _ranges(state: State) -> list[tuple[str, str]]:
    return [
        *((b.before[0], b.after) for b in state.boundaries),
        *((gap[0], gap[-1]) for gap in state.gaps),
    ]
