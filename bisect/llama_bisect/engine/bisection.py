"""Search a range on one kind of build: judge the endpoints, place each symptom, and confirm."""

import logging
import math
from collections.abc import Callable, Collection, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, ClassVar

from llama_bisect.aspects import FAILURE, Aspect, Weight
from llama_bisect.engine import changes
from llama_bisect.engine.behaviours import Behaviours
from llama_bisect.engine.clues import follow_the_clue
from llama_bisect.engine.coverage import Coverage, set_aside
from llama_bisect.engine.endpoints import Endpoints, Reason, cannot_be_tested
from llama_bisect.engine.guides import CheaperSearch
from llama_bisect.engine.judging import RUNS_AGAINST_LUCK, Effort, Judgement, Verdict, judge
from llama_bisect.engine.measuring import PairedRuns
from llama_bisect.engine.noisy import Found, NoisySearch, measure
from llama_bisect.engine.quiet import QuietSearch
from llama_bisect.engine.sampler import Sampler, Symptom
from llama_bisect.engine.search import Search, SoFar
from llama_bisect.inputs.cases import Case
from llama_bisect.observations import NOT_RUN, Observation, Probe
from llama_bisect.quoting import listed, short
from llama_bisect.results import Bisection, Column, Status, Step
from llama_bisect.search.boundaries import Verdicts, descendants, find_culprit

logger = logging.getLogger(__name__)

MOST_RUNS = 10_000
TAKEN_FOR_ROUNDING = "taken for rounding"
_PAIRS_FOR_A_PROOF = 13  # if all go one way
_MOST_LISTED = 6
_ONLY_FORM = "The endpoints differ only in form."


@dataclass(frozen=True)
class Question:
    ends: tuple[str, str]
    """The good revision and the bad one. For a timeline, the older and the newer."""
    cases: Sequence[Case]
    expected: Callable[[Sequence[Case]], list[Observation | None]]
    repeat: int | None = None
    """How often the user wants a revision observed before it is believed to be well."""
    most_runs: int = MOST_RUNS
    budget: int | None = None
    """With one, the culprit is explained in at most so many trials."""
    exhaustive: bool = False
    ignored: Collection[tuple[Case, Aspect[Any]]] = ()
    """A difference in one of these is no symptom."""
    downstream: Collection[str] = ()
    """What is watched here follows from the rest, so a change is shown by the rest if it can be."""
    known: Sampler | None = None
    """Runs of the endpoints' real builds that have been made already."""


@dataclass
class RangeSearch:
    """A search that `is_a_guide` leaves the repeats against luck to the one that follows it."""

    question: Question
    sampler: Sampler
    cheaper: CheaperSearch
    so_far: SoFar
    is_a_guide: bool = False
    findings: list[Verdicts] = field(default_factory=list)
    """How it sorted the revisions, for each symptom."""
    causes: list[Found] = field(default_factory=list)
    """What shows the culprit, or each of several."""
    roles: ClassVar[tuple[str, str]] = "good", "bad"

    def __post_init__(self) -> None:
        self.observer, self.ends = self.sampler.observer, self.question.ends
        self.base = self.observer.source.merge_base(*self.ends)
        self.history = cache(lambda tip: self.observer.source.history(self.base, tip))
        self.judgement = Judgement()
        """How the endpoints compare."""
        self.path: list[Step] = []
        self.notes: list[str] = []
        self._unplaced: list[Symptom] = []
        """The merge base cannot be judged in these."""
        self._slight_steps: list[str] = []
        self._may_be_quiet = self.base in self.ends and not self.question.repeat

    def run(self) -> Bisection:
        """It starts again whenever an aspect turns out to vary, since that needs counting."""
        sampler = self.sampler
        logger.info("Testing the endpoints %s and %s", *map(short, self.ends))
        sampler.add(self.ends, range(len(sampler.cases)))
        for note in dict.fromkeys(note for end in self.ends for note in sampler.first[end].notes):
            logger.info("Note: %s", note)
        for end, role in zip(self.ends, self.roles, strict=True):
            if reason := cannot_be_tested(sampler, end, f"{role} revision"):
                return self.without_answer(reason)
        while True:
            self.findings, self.path, self.notes, self._unplaced = [], [], [], []
            self._slight_steps = []
            is_noisy = self.observer.is_timed or bool(sampler.varying)
            with self.observer.provider.one_machine() if is_noisy else nullcontext():
                if answer := self.attempt(is_noisy):
                    return self.without_answer(answer) if isinstance(answer, Reason) else answer
            logger.info("The answers vary, so runs are counted from here on")

    def attempt(self, is_noisy: bool) -> Bisection | Reason | None:
        sampler, cases = self.sampler, range(len(self.sampler.cases))
        effort = self._effort() if is_noisy else replace(self._effort(), most_pairs=0)
        effort = replace(effort, trusts_quiet=self._may_be_quiet and not sampler.varying)
        judgement = self.judgement = judge(sampler, *self.ends, cases, effort)
        if sampler.varying and not is_noisy:
            return None
        expected, varying = self.question.expected(sampler.cases), len(sampler.varying)
        ends = Endpoints(sampler, *self.ends, self.base == self.ends[0], expected, judgement)
        ignored = self.question.ignored
        symptoms = [
            it for it in ends.symptoms() if (sampler.cases[it.case], it.aspect) not in ignored
        ]
        if not symptoms:
            return ends.reason()
        sampler.add([self.base], sorted({symptom.case for symptom in symptoms}))
        sure = [it for it, runs in judgement.measured.items() if runs.is_established]
        sure += judgement.quiet
        steady = [it for it in symptoms if it not in sure]
        of_form = [it for it in steady if it.aspect.weight == Weight.FORM]
        found = self._find_steady([it for it in steady if it not in of_form])
        for symptom in filter(sure.__contains__, symptoms):
            if len(sampler.varying) == varying:
                steps = self._find_noisy(symptom, found, symptom == symptoms[0])
                if self._is_quiet(symptom) and not steps:
                    self._may_be_quiet = False
                    return None
                found += steps
        has_a_cause = any(it.is_cause for it in found)
        if of_form and has_a_cause:  # to place each would cost a search
            names = listed([*dict.fromkeys(map(sampler.name_of, of_form))], _MOST_LISTED)
            self.notes.append(f"the endpoints also differ in form, which timeline places: {names}")
        elif len(sampler.varying) == varying:
            found += self._find_steady(of_form)
        if len(sampler.varying) > varying:
            return None

        rank = {symptom: at for at, symptom in enumerate(symptoms)}
        found.sort(key=lambda it: rank[it.symptom])
        unplaced = min(self._unplaced, key=rank.__getitem__, default=None)
        if unplaced and judgement.weight(unplaced) == judgement.weight(symptoms[0]):
            seen = sampler.typical(self.base, unplaced.case)
            message = (
                f"The endpoints have diverged, and their merge base {short(self.base)} cannot be"
                f" placed on either side ({seen.summary})."
            )
            return Reason(Status.UNTESTABLE, message, unplaced.case)
        if not any(it.is_cause for it in found):
            message = f"{self.only_rounding} {ends.caveat}".strip()
            return Reason(Status.ROUNDING, message, symptoms[0].case)
        result = self._conclude(found)
        if not has_a_cause and not any(map(ends.loses, of_form)):
            if self._slight_steps:
                message = f"{self.only_rounding} Apart from that, only the form changes."
                return self._blaming_none(result, Status.ROUNDING, f"{message} {ends.caveat}")
            if ends.caveat:
                return self._blaming_none(result, Status.UNTESTABLE, f"{_ONLY_FORM} {ends.caveat}")
        result.notes += [f"{TAKEN_FOR_ROUNDING}: {words}" for words in self._slight_steps[:1]]
        is_light = min(change.weight for change in result.changes) > Weight.SUBSTANCE
        sentences = [_ONLY_FORM * (not has_a_cause), result.message, ends.caveat * is_light]
        result.message = " ".join(filter(None, sentences))
        return result

    def _blaming_none(self, result: Bisection, status: Status, message: str) -> Bisection:
        """A harmless change of form is no culprit where the user may mean something else."""
        self.causes = []
        return replace(result, status=status, message=message.strip(), culprit=None)

    @property
    def only_rounding(self) -> str:
        steps = "; ".join([*dict.fromkeys(self._slight_steps)][:_MOST_LISTED])
        advice = [each.if_rounding for each in self.observer.descriptions if each.if_rounding]
        return " ".join([f"No step between the endpoints is more than rounding: {steps}.", *advice])

    def _effort(self) -> Effort:
        descriptions, repeat = self.observer.descriptions, self.question.repeat
        if self.is_a_guide:
            return Effort()
        if not repeat:
            usual = max(descriptions, key=lambda each: (each.runs, each.seconds))
            return Effort(2, usual.runs, usual.seconds)
        # Whoever asks for repeats is after a rare failure, and not a steady difference beside it.
        effort = Effort(2, repeat, math.inf, enough=Weight.FAILURE)
        if self.observer.is_timed:
            pairs = max(repeat, _PAIRS_FOR_A_PROOF)
            return replace(effort, least_pairs=pairs, most_pairs=pairs)
        least, most = (max(3 * repeat, pairs) for pairs in (effort.least_pairs, effort.most_pairs))
        return replace(effort, least_pairs=least, most_pairs=most)

    def _find_steady(self, symptoms: Sequence[Symptom]) -> list[Found]:
        (good, bad), base, sorted_by = self.ends, self.base, []
        for symptom in symptoms:
            behaviours = Behaviours(self.sampler, [symptom], self.ends)
            behaviours.record(base)
            if behaviours.verdicts[base] is None:
                self._unplaced.append(symptom)
            else:
                sorted_by.append(behaviours)
        if not sorted_by:
            return []
        cheaper = self.cheaper
        if not cheaper.findings and base in self.ends:
            new = bad if base == good else good
            cheaper = follow_the_clue(sorted_by[0], self.history(new), (base, new), self.so_far)
        search = Search(sorted_by, cheaper, self.so_far)
        sides = {
            tip: search.narrow(self.history(tip), base, tip) for tip in self.ends if tip != base
        }
        found = []
        for behaviours in sorted_by:
            [symptom], verdicts, cause = behaviours.symptoms, behaviours.verdicts, None
            is_good = behaviours.goodness()
            is_fix = not is_good[base]
            if verdicts[good] != verdicts[bad]:  # or else slight steps have joined them
                tip = good if is_fix else bad
                is_past = {name: its == is_fix for name, its in is_good.items()}
                parents = self.history(tip).parents
                cause = find_culprit(sides[tip][behaviours], parents, verdicts, is_past, tip)
            for tip, side in sides.items():
                for boundary in side[behaviours]:
                    is_cause = boundary == cause
                    if cause and symptom.aspect.each_step_counts:
                        later = descendants(self.history(tip).parents, boundary.after)
                        is_cause |= behaviours.lasts(boundary, later)
                    found.append(Found(symptom, boundary, is_cause, is_fix))
        self.keep(search)
        self.confirm(found)
        return found

    def keep(self, search: Search) -> None:
        distinct = {tuple(it.verdicts.items()): it.verdicts for it in search.behaviours}
        self.findings += distinct.values()
        self.path = search.path
        self._slight_steps += [words for it in search.behaviours for words in it.slight_steps]
        self.notes += changes.skipped_for_failing(self.path)

    def confirm(self, found: Sequence[Found]) -> None:
        """Run both sides of each boundary again. The sampler notes if one answers differently."""
        effort = Effort(max(RUNS_AGAINST_LUCK, self.question.repeat or 0), most_pairs=0)
        varying, sides = len(self.sampler.varying), dict[tuple[str, str], int]()
        for boundary, (first, *_) in changes.by_boundary(found).items():
            sides |= {(before, boundary.after): first.symptom.case for before in boundary.before}
            if first.is_cause and first.symptom.aspect == FAILURE:  # two runs can fail by chance
                sides[self.ends] = first.symptom.case
        for (old, new), case in sides.items():
            is_final = self.sampler.runs(new, case) == math.inf
            if not (self.is_a_guide or is_final) and len(self.sampler.varying) == varying:
                logger.info("Repeating %s and %s", short(old), short(new))
                with self.observer.provider.one_machine():  # two machines can differ too
                    judge(self.sampler, old, new, [case], effort)

    def _is_quiet(self, symptom: Symptom) -> bool:
        """A number can be quiet although another beside it has needed many pairs."""
        may_be = self._may_be_quiet and not self.sampler.varying
        return bool(self.judgement.quiet) or (may_be and self.judgement.measured[symptom].is_quiet)

    def _find_noisy(
        self, symptom: Symptom, known: Sequence[Found], is_heaviest: bool
    ) -> list[Found]:
        runs, sampler = self.judgement.measured[symptom], self.sampler
        logger.info("%s: %s", runs.effect.quantity, runs.effect.summary)
        if not (whole := self._from_the_base(runs)):
            self._unplaced.append(symptom)
            return []
        last_run = sampler.repeats + self.question.most_runs
        kind = QuietSearch if self._is_quiet(symptom) else NoisySearch
        search = kind(sampler, whole, self.cheaper, self.so_far, last_run)
        # If the bad endpoint is the better one, the change that the user calls a fix is a loss.
        is_fix = (whole.new == self.ends[0]) != runs.is_a_gain
        found = [replace(step, is_fix=is_fix) for step in search.find(known)]
        parents = self.history(whole.new).parents
        past = [descendants(parents, step.boundary.after) for step in found]
        names = [it for it in sampler.first if it in (self.base, *self.ends) or it in parents]
        steps_behind: dict[str, int | None] = {it: sum(it in its for its in past) for it in names}
        steps_behind |= dict.fromkeys(search.skipped)
        self.findings.append(steps_behind)
        if is_heaviest:
            self.path = changes.path_of_runs(sampler, runs, steps_behind)
        return found

    def _from_the_base(self, ends: PairedRuns) -> PairedRuns | None:
        """The difference to search, from an ancestor to a descendant."""
        (good, bad), base = self.ends, self.base
        if base in self.ends:
            return ends if base == good else ends.reversed()
        if self.sampler.typical(base, ends.quantity.symptom.case).outcome in NOT_RUN:
            return None
        for tip, way in ((bad, ends.size), (good, -ends.size)):
            side = measure(self.sampler, base, tip, ends, replace(self._effort(), runs_for_same=0))
            if side.is_established and side.size / way > 1 / 3:
                return side
        return None

    def _is_upstream(self, found: Found) -> bool:
        downstream, watch = self.question.downstream, self.sampler.cases[found.symptom.case].watch
        is_heavy = self.judgement.weight(found.symptom) <= Weight.SUBSTANCE
        return bool(downstream) and watch not in downstream and found.is_cause and is_heavy

    def _conclude(self, found: Sequence[Found]) -> Bisection:
        """`found` starts with the heaviest symptom's."""
        judgement, causes = self.judgement, [it for it in found if it.is_cause]
        weight = judgement.weight(causes[0].symptom)
        causes = [it for it in causes if judgement.weight(it.symptom) == weight]
        cause = min(causes, key=lambda it: len(it.boundary.candidates))
        rivals = [it for it in causes if cause.boundary.after not in it.boundary.candidates]
        upstream = list(filter(self._is_upstream, found))
        shown = {it.boundary: it for it in reversed([*upstream, cause, *rivals])}
        self.causes = [shown[boundary] for boundary in changes.by_boundary([cause, *rivals])]
        cause = self.causes[0]
        runs = judgement.measured.get(cause.symptom) if cause.across else None
        result = self.result(Status.SEVERAL, "", cause.symptom.case, runs)
        described = changes.describe(
            self.sampler, [*self.causes, *upstream, *found], judgement, self.order
        )
        result.changes = list(described.values())
        for change in result.changes:
            [change.expected] = self.question.expected([change.case])
        if unknown := judgement.that_are(Verdict.UNKNOWN):
            names = ", ".join(dict.fromkeys(map(self.sampler.name_of, unknown)))
            result.notes.append(f"not compared, since it varies at an endpoint: {names}")
        own = {at for at, it in enumerate(self.sampler.cases) if it.watch == result.cases[0].watch}
        if len(own) > 1 and not any(self.sampler.cases[at].is_optional for at in own):
            differing = own.intersection(it.symptom.case for it in found)
            result.notes.append(f"{len(differing)} of {len(own)} cases differ")
        if rivals:
            result.message = changes.naming_several(self.sampler, [cause, *rivals])
            return result
        result.culprit = described[cause.boundary]
        result.status = Status.FOUND if cause.boundary.proven else Status.RANGE
        result.is_fix = cause.is_fix
        result.notes += changes.hidden_by_a_failure(self.sampler, cause, self.ends[0])
        result.message = changes.naming(self.observer.source, cause, len(described) - 1)
        if runs and runs.is_a_gain:
            result.message += " But by this number, the bad endpoint is the better one."
        return result

    @property
    def coverage(self) -> Coverage:
        return Coverage(self.sampler, *self.ends)

    @property
    def order(self) -> list[str]:
        """All revisions of the range, oldest first."""
        tips = [end for end in self.ends if end != self.base]
        return [self.base, *(name for tip in tips for name in self.history(tip).parents)]

    def result(
        self, status: Status, message: str, case: int, runs: PairedRuns | None = None
    ) -> Bisection:
        sampler, describe = self.sampler, self.observer.source.describe
        columns = [
            Column(f"{role} ({short(end)})", sampler.probe(end, [case]), describe(end))
            for role, end in zip(self.roles, self.ends, strict=True)
        ]
        if expected := self.question.expected([sampler.cases[case]])[0]:
            columns.append(Column("expected", Probe((expected,))))
        return Bisection(
            status=status,
            message=message,
            cases=[sampler.cases[case]],
            endpoints=columns,
            path=self.path,
            order=self.order if len(self.path) > 2 else [],
            effects=changes.effects(runs, self.judgement) if runs else [],
            notes=self.notes + set_aside(sampler, self.judgement.set_aside) + self.coverage.gaps,
        )

    def without_answer(self, reason: Reason) -> Bisection:
        sampler, are_alike = self.sampler, reason.status in (Status.NO_CHANGE, Status.ROUNDING)
        if reason.runs:
            self.path = changes.path_of_runs(sampler, reason.runs, dict.fromkeys(self.ends, 0))
        for number, end in () if self.path else enumerate(self.ends):
            seen = sampler.typical(end, reason.case)
            behaviour = None if seen.outcome in NOT_RUN else 0 if are_alike else number
            self.path.append(Step(end, behaviour, seen.summary, sampler.first[end].level, seen))
        self.notes += reason.notes
        result = self.result(reason.status, reason.message, reason.case, reason.runs)
        if reason.status == Status.UNSTABLE:
            result.endpoints = changes.two_answers(sampler, reason.case) or result.endpoints
        return result
