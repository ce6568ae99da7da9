"""The steps that answer any question about a range: endpoints, search, confirm, conclude."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar

from llama_bisect.engine import confirm
from llama_bisect.engine.changes import describe
from llama_bisect.engine.errors import Interrupted, NeedsFullBuilds, NoAnswer
from llama_bisect.engine.observer import Observer
from llama_bisect.engine.search import Search
from llama_bisect.engine.verdicts import Criterion, was_not_run
from llama_bisect.inputs.cases import Case
from llama_bisect.jobs import Job
from llama_bisect.observations import Observation, Probe
from llama_bisect.oracles.base import Repeats
from llama_bisect.quoting import short
from llama_bisect.results import NO_INPUT, Bisection, Change, Column, Status
from llama_bisect.search.boundaries import Boundary
from llama_build.sources import History

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Start:
    """What the endpoints say about how to search."""

    criterion: Criterion
    followed: Sequence[int]
    """The cases to follow."""
    notes: Sequence[str] = ()
    expected: Observation | None = None
    """Shown beside the endpoints."""
    no_answer: NoAnswer | None = None
    """Why there is nothing to search for."""


@dataclass(frozen=True)
class Side:
    """What was found between the merge base and one endpoint."""

    history: History
    changes: Mapping[Boundary, Change]


@dataclass
class Question(ABC):
    observer: Observer
    ends: tuple[str, str]
    base: str
    """The endpoints' merge base, which is one of them unless they have diverged."""
    cases: Sequence[Case]
    repeat: int | None = field(default=None, kw_only=True)
    """How often the user wants a revision observed before it is believed to be well."""
    has_two_sides: ClassVar[bool] = False
    """One endpoint is good, and the other bad."""

    @abstractmethod
    def names(self) -> tuple[str, str]:
        """Of the endpoints' columns."""

    def columns(self, probes: Mapping[str, Probe]) -> list[Column]:
        """The endpoints', out of the probes of revisions."""
        return [
            Column(name, probes[end], self.observer.source.describe(end))
            for name, end in zip(self.names(), self.ends, strict=True)
        ]

    @abstractmethod
    def examine(self, ends: Sequence[Probe]) -> Start: ...

    @abstractmethod
    def tips(self, search: Search) -> list[str]:
        """The endpoints to search towards from the merge base."""

    def required(self, history: History) -> list[str]:
        """The revisions to test even if their neighbours agree."""
        return []

    def repays_guessing(self) -> bool:
        """Whether to narrow on lean builds although the oracle needs full ones."""
        return False

    @abstractmethod
    def conclude(self, search: Search, sides: Mapping[str, Side], result: Bisection) -> None:
        """Give the result its status and message. `sides` has an item for each of the `tips`."""


def cannot_be_tested(names: Sequence[str], ends: Sequence[Probe]) -> NoAnswer | None:
    for name, probe in zip(names, ends, strict=True):
        if was_not_run(probe):
            return NoAnswer(
                Status.UNTESTABLE, f"{name} cannot be tested: {probe.results[0].detail}"
            )
    return None


def answer(question: Question) -> Bisection:
    try:
        return _Attempt(question, full=False).run()
    except NeedsFullBuilds as reason:
        logger.info("%s; searching on full builds", reason)
        return _Attempt(question, full=True).run()


_Found = dict[str, tuple[History, list[Boundary]]]


def _boundaries(found: _Found) -> list[Boundary]:
    return [boundary for _, boundaries in found.values() for boundary in boundaries]


class _Attempt:
    def __init__(self, question: Question, full: bool) -> None:
        self._question, self._full = question, full
        guesses = not full and question.observer.oracle.can_guess and question.repays_guessing()
        self._observer = replace(question.observer, guesses=guesses)
        self._search: Search | None = None

    def run(self) -> Bisection:
        try:
            return self._steps()
        except KeyboardInterrupt:
            ranges = self._search.ranges if self._search else []
            raise Interrupted(ranges or [self._question.ends]) from None

    def _steps(self) -> Bisection:
        question = self._question
        logger.info("Testing the endpoints %s and %s", *map(short, question.ends))
        jobs = [Job(end, question.cases, self._full) for end in question.ends]
        probes = self._observer.observe_all(jobs)
        start = question.examine(probes)
        search, result = self._begin(start, [probe.only(start.followed) for probe in probes])
        try:
            self._check_endpoints(search, start)
            found = self._find(search)
            while search.merge_slight(_boundaries(found)):
                found = self._find(search)
            self._confirm(search, _boundaries(found))
        except NoAnswer as reason:
            if search.has_guesses:
                raise NeedsFullBuilds("Lean builds give no answer") from None
            return without_answer(result, reason)
        sides = {
            tip: Side(history, {boundary: describe(search, boundary) for boundary in boundaries})
            for tip, (history, boundaries) in found.items()
        }
        result.changes = [change for side in sides.values() for change in side.changes.values()]
        known = [question.base, *(name for side in sides.values() for name in side.history.parents)]
        result.order = [name for name in dict.fromkeys(known) if name in search.probes]
        result.notes += _hidden_by_failures(search) + _not_run(search, result.changes)
        question.conclude(search, sides, result)
        return result

    def _begin(self, start: Start, probes: Sequence[Probe]) -> tuple[Search, Bisection]:
        question = self._question
        cases = [question.cases[index] for index in start.followed] if question.cases else []
        ends = dict(zip(question.ends, probes, strict=True))
        sides = question.has_two_sides and not start.no_answer
        search = Search(self._observer, cases, start.criterion, self._full, ends, sides)
        self._search = search
        columns = question.columns(ends)
        if start.expected:
            columns.append(Column("expected", Probe((start.expected,))))
        return search, Bisection(
            status=Status.NO_CHANGE,
            message="",
            cases=cases or [NO_INPUT],
            endpoints=columns,
            path=search.path,
            notes=list(start.notes),
        )

    def _check_endpoints(self, search: Search, start: Start) -> None:
        ends, base = self._question.ends, self._question.base
        if None not in search.verdicts.values():
            confirm.repeat(search, ends, 0, Repeats(self._observer.oracle.endpoint_rounds))
        if start.no_answer:
            confirm.doubt_lean_crashes([search.probes[end] for end in ends])
            raise start.no_answer
        search.test([base])
        if search.verdicts[base] is None:
            confirm.doubt_lean_crashes([search.probes[base]])
            raise NoAnswer(
                Status.UNTESTABLE,
                f"The endpoints have diverged, and their merge base {short(base)} cannot be"
                f" tested ({search.probes[base].results[0].summary}).",
            )
        confirm.confirm_crashes(search, [*ends, base])

    def _find(self, search: Search) -> _Found:
        question, found = self._question, {}
        for tip in question.tips(search):
            history = self._observer.source.history(question.base, tip)
            search.test(question.required(history))
            found[tip] = history, search.narrow(history, question.base, tip)
        return found

    def _confirm(self, search: Search, boundaries: Sequence[Boundary]) -> None:
        if search.has_guesses:
            confirm.confirm_guesses(search, boundaries, self._question.ends)
        for boundary in boundaries:
            confirm.confirm_on_full_builds(search, boundary)
        for boundary in boundaries:
            confirm.confirm_by_repeating(search, boundary, self._question.repeat or 1)


def without_answer(result: Bisection, reason: NoAnswer) -> Bisection:
    return replace(
        result,
        status=reason.status,
        message=reason.message,
        cases=result.cases if reason.index is None else [result.cases[reason.index]],
        endpoints=list(reason.columns or result.endpoints),
        notes=[*result.notes, *reason.notes],
    )


def _not_run(search: Search, changes: Sequence[Change]) -> list[str]:
    """For each range, why the first revision that hides it could not be run."""
    notes = []
    for change in changes:
        first = change.candidates[0].id
        if was_not_run(probe := search.probes[first]):
            notes.append(f"{short(first)} was skipped: {probe.results[0].detail}")
    return notes


def _hidden_by_failures(search: Search) -> list[str]:
    """A note for each way in which revisions that did run could not be judged."""
    groups: dict[object, list[str]] = {}
    for revision, probe in search.probes.items():
        if search.verdicts[revision] is None and not was_not_run(probe):
            failure = search.criterion.aspect.failure(probe.results[0])
            groups.setdefault(failure, []).append(revision)
    notes = []
    for first, *others in groups.values():
        who = f"{short(first)} and {len(others)} more" if others else short(first)
        how = search.probes[first].results[0].summary
        notes.append(f"{who} could not be judged, for a failure that neither endpoint has ({how})")
    return notes
