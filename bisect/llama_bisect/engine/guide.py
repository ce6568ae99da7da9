"""Choose what a search builds next, from the history, the cache and grafts."""

from collections.abc import Callable, Hashable, Sequence

from llama_bisect.engine import grafts
from llama_bisect.lab import Lab
from llama_bisect.search.boundaries import Verdicts
from llama_bisect.search.priors import choose, steps_left, suspects, weigh
from llama_build import Tree
from llama_build.sources import History

_CERTAIN = 1000.0  # the weight of a graft's guess, where all others sum to one


class Guide:
    """`judge` gives the verdict of a grafted tree; without it, nothing is grafted."""

    def __init__(
        self,
        lab: Lab,
        history: History,
        built: set[str],
        judge: Callable[[Tree], Hashable | None] | None,
    ) -> None:
        self._lab, self._history, self._built, self._judge = lab, history, built, judge
        self._suspects = set() if lab.command else set(suspects(history.touched, bool(lab.convert)))
        self._weights = self._weigh()
        self._guessed: set[tuple[Hashable, Hashable]] = set()

    def _weigh(self) -> dict[str, float]:
        history = self._history
        return weigh(history.parents, history.touched, self._suspects, bool(self._lab.command))

    def choose(self, gap: Sequence[str], verdicts: Verdicts, count: int) -> list[str]:
        change = verdicts[gap[0]], verdicts[gap[-1]]
        free = any(revision in self._built and revision not in verdicts for revision in gap)
        if self._judge and change not in self._guessed and not free and change[0] is not None:
            likely = [revision for revision in gap[1:] if revision in self._suspects]
            if hint := grafts.guess(self._lab, gap, likely, self._judge):
                self._guessed.add(change)
                if hint.culprit:
                    self._weights[hint.culprit] = _CERTAIN
                else:
                    self._suspects.difference_update(likely)
                    self._weights = self._weigh()
        return choose(gap, verdicts, self._weights, self._built, count)

    def steps_left(self, gaps: Sequence[Sequence[str]]) -> int:
        return sum(steps_left(gap, self._weights) for gap in gaps)
