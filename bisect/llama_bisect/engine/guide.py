"""Choose what a search builds next, from the history, the cache and grafts."""

import math
import re
from collections.abc import Hashable, Sequence

from llama_bisect.engine.grafts import Grafts
from llama_bisect.engine.observer import Observer
from llama_bisect.engine.verdicts import Criterion
from llama_bisect.inputs.cases import Case
from llama_bisect.search.boundaries import Verdicts
from llama_bisect.search.priors import choose, steps_left, weigh
from llama_build.sources import History

_CERTAIN = 1000.0  # the weight of a graft's guess, where all others sum to one


def touching(history: History, patterns: Sequence[re.Pattern[str]]) -> set[str]:
    """The revisions that change a path which one of the patterns matches."""
    return {
        revision
        for revision, paths in history.touched.items()
        if any(pattern.match(path) for pattern in patterns for path in paths)
    }


class Guide:
    """`is_cheap` says that the search runs on lean builds, where alone a graft saves time."""

    def __init__(
        self,
        observer: Observer,
        history: History,
        cases: Sequence[Case],
        criterion: Criterion,
        is_cheap: bool,
    ) -> None:
        paths = observer.oracle.paths
        self._revisions = history.parents
        self._likely = touching(history, paths.likely)
        self._related = touching(history, paths.related)
        self._weights = weigh(self._revisions, self._likely, self._related)
        self._built = observer.provider.already_built(full=not is_cheap)
        self._grafts = Grafts(observer, cases, criterion) if is_cheap else None
        self._guessed: set[tuple[Hashable, Hashable]] = set()

    def choose(self, gap: Sequence[str], verdicts: Verdicts, count: int) -> list[str]:
        has_a_free_step = any(name in self._built and name not in verdicts for name in gap)
        if not has_a_free_step and (culprit := self._guess(gap, verdicts)):
            # They share most units, and built side by side they leave no core idle.
            pair = gap[gap.index(culprit) - 1], culprit
            if untested := [revision for revision in pair if revision not in verdicts]:
                return untested
        return choose(gap, verdicts, self._weights, self._built, count)

    def following(self, gap: Sequence[str], verdicts: Verdicts, chosen: Sequence[str]) -> list[str]:
        """What would be chosen next if the change lay before `chosen`, and if it lay after."""
        tested = {**verdicts, **dict.fromkeys(chosen)}
        halves = gap[: gap.index(chosen[0]) + 1], gap[gap.index(chosen[-1]) :]
        open_halves = [half for half in halves if not tested.keys() >= set(half)]
        return [choose(half, tested, self._weights, self._built)[0] for half in open_halves]

    def steps_left(self, gaps: Sequence[Sequence[str]], width: int) -> int:
        halvings = sum(steps_left(gap, self._weights) for gap in gaps)
        return math.ceil(halvings / math.log2(width + 1))

    def _guess(self, gap: Sequence[str], verdicts: Verdicts) -> str | None:
        """Ask grafts for the culprit, once for each change."""
        change = verdicts[gap[0]], verdicts[gap[-1]]
        if not self._grafts or change in self._guessed or change[0] is None:
            return None
        suspects = [revision for revision in gap[1:] if revision in self._likely]
        guess = self._grafts.guess(gap[0], suspects)
        if not guess.is_known:
            return None
        self._guessed.add(change)
        if guess.culprit:
            self._weights[guess.culprit] = _CERTAIN
        else:
            self._likely.difference_update(suspects)
            self._weights = weigh(self._revisions, self._likely, self._related)
        return guess.culprit
