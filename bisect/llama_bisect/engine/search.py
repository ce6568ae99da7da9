"""Narrow down steady symptoms, all on the same observations."""

import contextlib
import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from llama_bisect.aspects import FAILURE
from llama_bisect.engine.behaviours import Behaviours
from llama_bisect.engine.grafts import Grafts
from llama_bisect.engine.guides import CheaperSearch, Guide, Priors
from llama_bisect.engine.sampler import Sampler, Symptom
from llama_bisect.quoting import short
from llama_bisect.results import Bisection, Interrupted, Step
from llama_bisect.search.boundaries import Boundary, analyse, main_line
from llama_build.sources import History

logger = logging.getLogger(__name__)

_ROUNDS = 4  # of a long list that a cluster gets at once, so that few workers wait for the slowest
_TRIES, _TRIES_IF_FLAKY = 2, 5  # before a revision is skipped for failing


@dataclass
class SoFar:
    """What the user has been told, and what to tell one who interrupts."""

    ranges: list[tuple[str, str]] = field(default_factory=list)
    likely: Bisection | None = None
    guessed_at: dict[str, float] = field(default_factory=dict)
    """When each commit that grafts pointed to was shown."""

    @contextlib.contextmanager
    def told_if_interrupted(self) -> Iterator[None]:
        try:
            yield
        except KeyboardInterrupt:
            raise Interrupted(self.ranges, self.likely) from None


class Search:
    """The first of the `behaviours` is of the heaviest symptom, whose clue may blame some files."""

    def __init__(
        self,
        behaviours: Sequence[Behaviours],
        cheaper: CheaperSearch,
        so_far: SoFar,
        blamed: Sequence[re.Pattern[str]] = (),
    ) -> None:
        self.behaviours, self._cheaper, self._so_far = behaviours, cheaper, so_far
        self._blamed = blamed
        self._sampler: Sampler = behaviours[0].sampler
        self._cases = sorted({case for each in behaviours for case in each.cases})
        self._verdicts = behaviours[0].verdicts
        self._tell(list(self._verdicts))

    @property
    def path(self) -> list[Step]:
        leading, path = self.behaviours[0], []
        for name, verdict in self._verdicts.items():
            if first := self._sampler.first.get(name):
                seen = self._sampler.typical(name, leading.cases[0])
                has_many = len(leading.cases) > 1 and verdict is not None
                summary = f"{len(leading.cases)} cases" if has_many else seen.summary
                path.append(Step(name, verdict, summary, first.level, seen))
        return path

    def test(self, revisions: Sequence[str]) -> None:
        sampler = self._sampler
        untested = [revision for revision in revisions if revision not in self._verdicts]
        machines = sampler.observer.provider.machines
        size = _ROUNDS * machines if machines > 1 else sampler.observer.cores
        for start in range(0, len(untested), size):
            batch = untested[start : start + size]
            sampler.add(batch, self._cases)
            for revision in batch:
                for each in self.behaviours:
                    self._try_again(revision, each)
                    each.record(revision)
            self._tell(batch)

    def _try_again(self, revision: str, behaviours: Behaviours) -> None:
        """A crash that would hide the answer may be one that comes and goes."""
        sampler, case = self._sampler, behaviours.cases[0]
        tries = _TRIES_IF_FLAKY if Symptom(case, FAILURE) in sampler.varying else _TRIES
        while behaviours.verdict(revision) is None and sampler.runs(revision, case) < tries:
            seen = sampler.typical(revision, case)
            if not (seen.failure and seen.was_tried):
                return
            sampler.repeat([revision], [case])

    def _tell(self, revisions: Sequence[str]) -> None:
        path = self.path if logger.isEnabledFor(logging.INFO) else []
        for step in path:
            if step.revision in revisions:
                label = step.standing(path, len(self.behaviours[0].symptoms) == 1)
                logger.info("%s: %s (%s)", short(step.revision), step.summary, label)

    def narrow(self, history: History, old: str, new: str) -> dict[Behaviours, list[Boundary]]:
        """Narrow down every difference between revisions that have been tested."""
        observer, line = self._sampler.observer, main_line(history.parents, old, new)
        priors = Priors(observer, history, self._sampler.built, self._blamed)
        groups = [*self._blamed, *(it for each in observer.descriptions for it in each.grafted)]
        guides: list[Guide] = [self._cheaper, Grafts(groups, history, priors, self._show), priors]
        while True:
            patterns = {each: tuple(each.verdicts.values()) for each in self.behaviours}
            distinct = {pattern: each for each, pattern in patterns.items()}
            states = {
                key: analyse(history.parents, line, it.verdicts) for key, it in distinct.items()
            }
            found = {each: states[pattern] for each, pattern in patterns.items()}
            leading = found[self.behaviours[0]]
            if (leading.gaps or not leading.needed) and not self._so_far.likely:
                self._so_far.ranges = leading.ranges
            unfinished = [(each, it) for each, it in found.items() if it.gaps or it.needed]
            if not unfinished:
                if not any(each.merge_slight(it.boundaries) for each, it in found.items()):
                    return {each: state.boundaries for each, state in found.items()}
                continue
            behaviours, state = unfinished[0]
            if state.needed or not self._skip_hidden(state.gaps[0]):
                chosen, guide = state.needed, None
                if not chosen:
                    suggestions = ((it.suggest(state.gaps[0], behaviours), it) for it in guides)
                    chosen, guide = next(it for it in suggestions if it[0])
                    if guide is not self._cheaper:  # a right guess would have led all the way
                        self._so_far.likely = None
                left = self._left(state.gaps, priors) if guide is priors else ""
                logger.info("Testing %s%s", ", ".join(map(short, chosen)), left)
                self.test(chosen)

    def _show(self, guess: str, behaviours: Behaviours) -> None:
        if behaviours is self.behaviours[0] and guess not in self._so_far.guessed_at:
            observer = self._sampler.observer
            subject = observer.source.describe(guess).subject
            logger.info("Likely, by grafts: the change comes with %s (%s)", short(guess), subject)
            self._so_far.guessed_at[guess] = observer.clock()

    def _left(self, gaps: list[list[str]], priors: Priors) -> str:
        revisions = sum(revision not in self._verdicts for gap in gaps for revision in gap)
        return f" (revisions left: {revisions}, steps left: about {priors.steps_left(gaps)})"

    def _skip_hidden(self, gap: Sequence[str]) -> bool:
        """Two ends that cannot be judged speak for a stretch that the guide skipped throughout.

        A range is right whatever lies inside it, and each real build there would take minutes.
        """
        for stretch in self._cheaper.hidden(gap):
            inside = [revision for revision in stretch if revision not in self._verdicts]
            ends = [each.verdicts.get(stretch[at], 0) for each in self.behaviours for at in (0, -1)]
            if inside and all(verdict is None for verdict in ends):
                for each in self.behaviours:
                    each.verdicts.update(dict.fromkeys(inside))
                return True
        return False
