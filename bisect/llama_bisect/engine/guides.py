"""Guides say where to look. They change how long a search takes, and never its answer."""

import math
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Protocol

from llama_bisect.engine.behaviours import Behaviours
from llama_bisect.engine.observer import Observer
from llama_bisect.search.boundaries import Verdicts
from llama_bisect.search.priors import choose, steps_left, touching, weigh
from llama_build.sources import History

_CORES_PER_BUILD = 8  # a lean build has about eight large units


class Guide(Protocol):
    def suggest(self, gap: Sequence[str], behaviours: Behaviours) -> list[str]:
        """Untested revisions of a stretch whose ends differ. Empty if it has nothing to say."""


@dataclass(frozen=True)
class CheaperSearch:
    """What a search of the same range found on lean builds, or on upstream's binaries."""

    findings: Sequence[Verdicts] = ()

    def steps(self, line: Sequence[str]) -> list[Sequence[str]]:
        """The stretches of a line over which that search saw a change."""
        steps: list[Sequence[str]] = []
        for verdicts in self.findings:
            judged = [at for at, name in enumerate(line) if verdicts.get(name) is not None]
            for start, end in pairwise(judged):
                if verdicts[line[start]] != verdicts[line[end]]:
                    steps.append(line[start : end + 1])
        return steps

    def hidden(self, gap: Sequence[str]) -> list[Sequence[str]]:
        """The stretches that hid a change from it, since it had to skip each of their revisions."""
        tested = {name for verdicts in self.findings for name in verdicts}
        return [step[1:-1] for step in self.steps(gap) if step[2:] and tested.issuperset(step)]

    def suggest(self, gap: Sequence[str], behaviours: Behaviours) -> list[str]:
        names = [part[end] for part in (*self.steps(gap), *self.hidden(gap)) for end in (0, -1)]
        return [name for name in dict.fromkeys(names) if name not in behaviours.verdicts]


class Priors:
    """Splits a range by the files that its commits touch, and prefers what is already built."""

    def __init__(
        self,
        observer: Observer,
        history: History,
        built: Collection[str],
        blamed: Sequence[re.Pattern[str]] = (),
    ) -> None:
        self._observer, self._revisions, self.built = observer, history.parents, built
        descriptions, touched = observer.descriptions, history.touched
        self.likely = touching(touched, [path for each in descriptions for path in each.likely])
        self._related = touching(touched, [path for each in descriptions for path in each.related])
        if suspects := touching(touched, blamed):
            self.likely, self._related = suspects, self._related | self.likely
        self.rule_out(())

    @property
    def width(self) -> int:
        """How many revisions to test at once. A cluster's workers come and go."""
        if (machines := self._observer.provider.machines) > 1:
            return machines
        return max(1, self._observer.cores // _CORES_PER_BUILD) if self._observer.is_lean else 1

    def rule_out(self, suspects: Collection[str]) -> None:
        self.likely.difference_update(suspects)
        self.weights = weigh(self._revisions, self.likely, self._related)

    def suggest(self, gap: Sequence[str], behaviours: Behaviours) -> list[str]:
        chosen = choose(gap, behaviours.verdicts, self.weights, self.built, self.width)
        tested = {**behaviours.verdicts, **dict.fromkeys(chosen)}
        halves = gap[: gap.index(chosen[0]) + 1], gap[gap.index(chosen[-1]) :]
        open_halves = [half for half in halves if not tested.keys() >= set(half)]
        following = [choose(half, tested, self.weights, self.built)[0] for half in open_halves]
        self._observer.provider.anticipate(following)
        return chosen

    def steps_left(self, gaps: Sequence[Sequence[str]]) -> int:
        halvings = sum(steps_left(gap, self.weights) for gap in gaps)
        return math.ceil(halvings / math.log2(self.width + 1))
