"""The question of `run`: which commit makes the difference between a good and a bad revision?"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from llama_bisect.engine.endpoints import Endpoints
from llama_bisect.engine.errors import NoAnswer
from llama_bisect.engine.explain import explain
from llama_bisect.engine.pipeline import Question, Side, Start
from llama_bisect.engine.search import Search
from llama_bisect.inputs.metric import Metric
from llama_bisect.observations import Observation, Probe
from llama_bisect.quoting import short
from llama_bisect.results import Bisection, Status
from llama_bisect.search.boundaries import Boundary
from llama_bisect.search.culprit import find_culprit
from llama_build import Source
from llama_build.sources import History

MOST_RUNS = 10_000
# A lean build costs about a third of a full one, and the answer takes up to three full builds more.
_LEAST_FOR_GUESSING = 16
_DRIFT = (
    "The endpoints differ by more than the allowance, but they get there in steps of which none is"
    " more than rounding, so no commit can be blamed."
)


@dataclass
class Regression(Question):
    """The `ends` are the good revision and the bad one."""

    expected: Sequence[Observation | None] = ()
    """For each case, what is known to be right."""
    budget: int | None = None
    """With one, the culprit is explained in at most so many trials."""
    hints: Sequence[str] = ()
    """Revisions that probably enclose the change."""
    metric: Metric | None = None
    most_runs: int = MOST_RUNS
    """For narrowing down a change under noise."""
    has_two_sides = True

    def names(self) -> tuple[str, str]:
        good, bad = map(short, self.ends)
        return f"good ({good})", f"bad ({bad})"

    def examine(self, ends: Sequence[Probe]) -> Start:
        good, bad = ends
        expected = self.expected or [None] * len(good.results)
        good_is_older = self.base == self.ends[0]
        oracle = self.observer.oracle
        return Endpoints(oracle, self.ends, good, bad, expected, good_is_older).examine()

    def tips(self, search: Search) -> list[str]:
        if len({search.verdicts[end] for end in self.ends}) == 1:  # since slight steps were merged
            raise NoAnswer(
                Status.ROUNDING,
                _DRIFT,
                notes=self.observer.oracle.advice(search.probes[self.ends[0]]),
            )
        return [end for end in self.ends if search.verdicts[end] != search.verdicts[self.base]]

    def required(self, history: History) -> list[str]:
        return [revision for revision in self.hints if revision in history.parents]

    def repays_guessing(self) -> bool:
        if self.repeat:  # a rare fault's rate depends on the optimiser
            return False
        tips = [end for end in self.ends if end != self.base]
        histories = (self.observer.source.history(self.base, end) for end in tips)
        return sum(len(history.parents) for history in histories) >= _LEAST_FOR_GUESSING

    def conclude(self, search: Search, sides: Mapping[str, Side], result: Bisection) -> None:
        good, bad = self.ends
        is_good = self._goodness(search)
        result.is_fix = not is_good[self.base]
        tip = good if result.is_fix else bad
        side = sides[tip]
        is_past = {name: is_good[name] == result.is_fix for name in is_good}
        culprit = find_culprit(
            list(side.changes), side.history.parents, search.verdicts, is_past, tip
        )

        result.culprit = side.changes[culprit]
        result.status = Status.FOUND if culprit.proven else Status.RANGE
        result.message = verdict(self.observer.source, culprit, result.is_fix)
        if len(result.changes) > 1:
            result.message += f" Behaviour changes {len(result.changes)} times in this range"
            if not result.is_fix and search.verdicts[culprit.after] != search.verdicts[bad]:
                result.message += ", and another change gives the bad revision's"
            result.message += "."
        for expectation in result.endpoints[2:]:
            for change in result.changes:
                change.expected = expectation.probe.results[0]
        if self.budget is not None and culprit.proven:
            result.culprit.explanation = explain(search, result.culprit, self.budget)

    def _goodness(self, search: Search) -> dict[str, bool]:
        """For each revision that was judged, whether it is free of what the user asked about.

        If the bad revision fails where the good one does not, that failure is the question, and a
        change of answers along the way is not. Otherwise good is what the good revision does,
        and whatever differs from that far less than the bad one.
        """
        good, bad = self.ends
        judged = [name for name, verdict in search.verdicts.items() if verdict is not None]
        failure = search.criterion.aspect.failure
        failures = {name: failure(search.probes[name].results[0]) for name in judged}
        if failures[bad] not in (None, failures[good]):
            return {name: failures[name] != failures[bad] for name in judged}
        verdicts, seen = search.verdicts, {name: search.probes[name].results[0] for name in judged}
        is_minor = self.observer.oracle.is_beside_the_point
        like_good = {verdicts[name] for name in judged if is_minor(seen[name], seen[bad])}
        like_good = (like_good - {verdicts[bad]}) | {verdicts[good]}
        return {name: verdicts[name] in like_good for name in judged}


def verdict(source: Source, culprit: Boundary, is_fix: bool) -> str:
    message = _naming(culprit, "fix" if is_fix else "first bad revision")
    commits = source.commits_between(culprit.before[0], culprit.after)
    if commits and commits > 1:
        message += f" The cause is among the {commits} commits after {culprit.before[0]}."
    elif commits is None and source.describe(culprit.after).upstream:
        message += f" The cause is among the llama.cpp commits after {culprit.before[0]}."
    return message


def _naming(culprit: Boundary, role: str) -> str:
    if culprit.proven:
        return f"The {role} is {short(culprit.after)}."
    if (count := len(culprit.candidates)) > 1:
        return f"The {role} is one of {count}: revisions that cannot be judged hide which."
    return (
        f"The change arrives with {short(culprit.after)}, but not all of its parents were seen"
        " with the old behaviour, so it may not be to blame."
    )
