"""Drive the pure search: observe what it asks for, and keep what was seen."""

import logging
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace

from llama_bisect.engine.guide import Guide
from llama_bisect.engine.observer import Observer
from llama_bisect.engine.verdicts import Criterion
from llama_bisect.inputs.cases import Case
from llama_bisect.jobs import Job
from llama_bisect.observations import Probe
from llama_bisect.quoting import short
from llama_bisect.results import Step, standing
from llama_bisect.search.boundaries import Boundary, State, analyse, main_line
from llama_build.native.options import SHORTCUTS
from llama_build.sources import History

logger = logging.getLogger(__name__)

# A lean build has about eight large units; further cores go to further revisions.
_CORES_PER_BUILD = 8
_ROUNDS = 4  # of a long list that a cluster gets at once, so that few workers wait for the slowest


class Search:
    """The observations of one search, which starts from those of its endpoints."""

    def __init__(
        self,
        observer: Observer,
        cases: Sequence[Case],
        criterion: Criterion,
        full: bool,
        ends: Mapping[str, Probe],
        has_two_sides: bool,
    ) -> None:
        """`has_two_sides` says that the `ends` are a good and a bad revision, which differ."""
        self._has_two_sides = has_two_sides
        self.observer, self.cases, self.criterion = observer, cases, criterion
        self.probes: dict[str, Probe] = {}
        self.verdicts: dict[str, int | None] = {}
        self.path: list[Step] = []
        self._full = full
        self._is_cheap = any(probe.level in SHORTCUTS for probe in ends.values())
        self._behaviours: dict[Hashable, int] = {}
        self._states: dict[str, State] = {}
        for revision, probe in ends.items():
            self._record(revision, probe)

    @property
    def ranges(self) -> list[tuple[str, str]]:
        """The pairs of revisions between which changes are known to lie."""
        ranges = []
        for state in self._states.values():
            ranges += [(boundary.before[0], boundary.after) for boundary in state.boundaries]
            ranges += [(gap[0], gap[-1]) for gap in state.gaps]
        return ranges

    @property
    def _width(self) -> int:
        """How many revisions to test at once. A cluster's workers come and go."""
        if (machines := self.observer.provider.machines) > 1:
            return machines
        return max(1, self.observer.cores // _CORES_PER_BUILD) if self._is_cheap else 1

    @property
    def has_guesses(self) -> bool:
        levels = {probe.level for probe in self.probes.values()}
        return self.observer.guesses and not levels.isdisjoint(SHORTCUTS)

    def test(self, revisions: Sequence[str]) -> None:
        untested = [revision for revision in revisions if revision not in self.verdicts]
        size = self._width + 1 if self.observer.provider.machines == 1 else _ROUNDS * self._width
        for start in range(0, len(untested), size):
            batch = untested[start : start + size]
            probes = self.observer.observe_all(Job(name, self.cases, self._full) for name in batch)
            for revision, probe in zip(batch, probes, strict=True):
                self._record(revision, probe)

    def narrow(self, history: History, old: str, new: str) -> list[Boundary]:
        """Narrow down every difference between revisions that have been tested."""
        line = main_line(history.parents, old, new)
        guide = Guide(self.observer, history, self.cases, self.criterion, self._is_cheap)
        while True:
            state = analyse(history.parents, line, self.verdicts)
            if state.gaps or not state.needed:
                self._states[new] = state
            if not state.gaps and not state.needed:
                return state.boundaries
            chosen = state.needed or guide.choose(state.gaps[0], self.verdicts, self._width)
            untested = sum(revision not in self.verdicts for gap in state.gaps for revision in gap)
            logger.info(
                "Testing %s (revisions left: %d, steps left: about %d)",
                ", ".join(map(short, chosen)),
                untested + len(state.needed),
                guide.steps_left(state.gaps, self._width) + len(state.needed),
            )
            if not state.needed:
                self.observer.provider.anticipate(
                    guide.following(state.gaps[0], self.verdicts, chosen)
                )
            self.test(chosen)

    def merge_slight(self, boundaries: Sequence[Boundary]) -> bool:
        """Make one behaviour of two that meet with no real step between them. True if any did.

        Small differences add up, and some revision is the first past any threshold.
        """
        is_slight = self.observer.oracle.is_slight
        for boundary in boundaries:
            sides = boundary.before[0], boundary.after
            old, new = (self.probes[side].results for side in sides)
            if all(is_slight(old[index], new[index]) for index in self.differing(boundary)):
                kept, dropped = sorted(self.verdicts[side] or 0 for side in sides)
                if kept != dropped:
                    self._renumber(dropped, kept)
                    return True
        return False

    def _renumber(self, old: int, new: int) -> None:
        self.verdicts.update({name: new for name, number in self.verdicts.items() if number == old})
        self._behaviours.update(
            {key: new for key, number in self._behaviours.items() if number == old}
        )
        self.path[:] = [replace(step, behaviour=self.verdicts[step.revision]) for step in self.path]

    def differing(self, boundary: Boundary) -> list[int]:
        """The cases that behave differently across a boundary."""
        key = self.criterion.aspect.key
        before, after = self.probes[boundary.before[0]], self.probes[boundary.after]
        pairs = enumerate(zip(before.results, after.results, strict=True))
        return [index for index, (old, new) in pairs if key(old) != key(new)]

    def example(self, boundary: Boundary) -> int:
        """The first of those, since a corpus puts common text first; an answer before a crash."""
        sides = self.probes[boundary.before[0]], self.probes[boundary.after]

        def fails(index: int) -> bool:
            return not all(side.results[index].ok for side in sides)

        return min(self.differing(boundary), key=fails)

    def _record(self, revision: str, probe: Probe) -> None:
        verdict = self.criterion.verdict(probe)
        number = None
        if verdict is not None:
            number = self._behaviours.setdefault(verdict, len(self._behaviours))
        summary = probe.results[0].summary
        if verdict is not None and len(self.cases) > 1:
            summary = f"{len(self.cases)} cases"
        self.probes[revision], self.verdicts[revision] = probe, number
        self.path.append(Step(revision, number, summary, probe.level, probe.results[0]))
        label = standing(self.path[-1], self.path, self._has_two_sides)
        logger.info("%s: %s (%s)", short(revision), summary, label)
