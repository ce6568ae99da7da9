"""The question of `timeline`: where does behaviour change between two revisions?"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from llama_bisect.engine.errors import NoAnswer
from llama_bisect.engine.explain import smallest_input
from llama_bisect.engine.guide import touching
from llama_bisect.engine.pipeline import Question, Side, Start, cannot_be_tested
from llama_bisect.engine.search import Search
from llama_bisect.engine.verdicts import Criterion, is_right
from llama_bisect.inputs.cases import VOCABULARY, Case
from llama_bisect.observations import SETUP_FAILURES, Observation, Probe
from llama_bisect.quoting import counted, short
from llama_bisect.results import Bisection, Column, Status
from llama_bisect.search.boundaries import main_line
from llama_build.sources import History

_TRENDS = {
    (True, False): "better",
    (False, True): "worse",
    (True, True): "mixed",
    (False, False): "neither",
}


@dataclass
class Survey(Question):
    """The `ends` are the older revision and the newer one."""

    expected: Callable[[Sequence[Case]], list[Observation | None]]
    exhaustive: bool = False

    def names(self) -> tuple[str, str]:
        return short(self.ends[0]), short(self.ends[1])

    def examine(self, ends: Sequence[Probe]) -> Start:
        reason = cannot_be_tested(self.names(), ends)
        if not reason and all(probe.results[0].outcome in SETUP_FAILURES for probe in ends):
            message = f"The model works at neither end ({ends[1].results[0].summary})."
            reason = NoAnswer(Status.UNTESTABLE, message)
        aspect = self.observer.oracle.aspect_among(seen for end in ends for seen in end.results)
        criterion = Criterion.for_all_changes(aspect, ends)
        return Start(criterion, range(len(ends[0].results)), no_answer=reason)

    def tips(self, search: Search) -> list[str]:
        return [self.ends[1]]

    def required(self, history: History) -> list[str]:
        line = main_line(history.parents, *self.ends)
        if self.exhaustive or not history.touched:
            return line
        oracle = self.observer.oracle
        suspects = touching(history, oracle.paths.likely) | oracle.other_suspects(history)
        return [revision for revision in line if revision in suspects]

    def conclude(self, search: Search, sides: Mapping[str, Side], result: Bisection) -> None:
        old, new = self.ends
        changes = sides[new].changes
        answers = enumerate(self.expected(self.cases))
        known = {index: right for index, right in answers if right and right.ok}
        for boundary, change in changes.items():
            change.case, change.before, change.after = smallest_input(search, change)
            [change.expected] = self.expected([change.case])
            judged = {index: known[index] for index in change.changed_cases if index in known}
            if judged:
                mended = _count_right(search.probes[boundary.after], judged)
                broken = _count_right(search.probes[boundary.before[0]], judged)
                change.trend = _TRENDS[mended > 0, broken > 0]
        steps = [old, *(boundary.after for boundary in changes)]
        result.grid = [Column(short(revision), search.probes[revision]) for revision in steps]

        if changes:
            all_proven = all(boundary.proven for boundary in changes)
            result.status = Status.FOUND if all_proven else Status.RANGE
            result.message = f"{counted(len(changes), 'change')} of behaviour."
        else:
            result.status, result.message = Status.NO_CHANGE, "No change of behaviour was found."
            oracle = self.observer.oracle
            if oracle.rounding(search.probes[old], search.probes[new]):
                result.status = Status.ROUNDING
                result.message = "No revision was found to change more than the rounding."
            result.notes.append(oracle.scope(len(result.cases), closely=VOCABULARY in result.cases))
        if known:
            right = _count_right(search.probes[new], known)
            result.notes.append(
                f"{short(new)} gives the expected ids for {right} of {len(known)} cases"
            )
        result.notes += self._blind_spots(search, sides[new].history)

    def _blind_spots(self, search: Search, history: History) -> list[str]:
        line = main_line(history.parents, *self.ends)
        unseen = [revision for revision in line if search.verdicts.get(revision) is None]
        if not unseen:
            return []
        note = (
            f"{len(unseen)} of {len(line)} revisions were not observed, so a change that is made"
            " and undone among them is missed"
        )
        if any(revision not in search.verdicts for revision in unseen):
            note += "; --exhaustive tries them all"
        return [note]


def _count_right(probe: Probe, known: Mapping[int, Observation]) -> int:
    return sum(is_right(probe.results[index], right) for index, right in known.items())
