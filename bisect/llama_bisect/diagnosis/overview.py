"""Compare the endpoints in every stage, and choose what is worth a search."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from llama_bisect.aspects import BLIND, CAVEAT, FAILURE, Aspect, Number, Weight
from llama_bisect.diagnosis.costs import MEASURED, MEMORY
from llama_bisect.diagnosis.plan import BY_A_SERVER, Plan
from llama_bisect.diagnosis.quick_pairs import in_words, outgrows, quick_pairs, standing_of
from llama_bisect.engine.bisection import TAKEN_FOR_ROUNDING
from llama_bisect.engine.judging import Effort, Verdict, judge
from llama_bisect.engine.measuring import PairedRuns
from llama_bisect.engine.sampler import Sampler, Symptom
from llama_bisect.inputs.cases import Case
from llama_bisect.observations import Observation
from llama_bisect.oracles.command.parts import ReliedOn, Said
from llama_bisect.oracles.tokens.facts import differences
from llama_bisect.quoting import listed, short
from llama_bisect.results import STAGES, Bisection, Change, Stage, Status
from llama_build import InputError

_MOST_NAMED, _LONGEST_VALUE, _LONGEST_DETAIL = 3, 24, 110
_REPLIES = Effort(2, runs_for_same=5, seconds_for_same=10, most_pairs=0)
_STANDINGS = ("differs", "varies", "form", "rounding", "better", "same", "not watched")


def stage_of(case: Case, aspect: str) -> str:
    if case.watch == "settings" and aspect == FAILURE.name:
        return "start"
    if case.watch in MEASURED and aspect in (MEMORY, FAILURE.name):
        return "memory" if aspect == MEMORY else "reply"
    return case.watch


def _names_that_differ(old: object, new: object) -> list[str]:
    """For the fields of two replies, those that one of them lacks."""
    one, other = (it.value if isinstance(it, Said) else None for it in (old, new))
    if not (isinstance(one, frozenset) and isinstance(other, frozenset)):
        return []
    return [f"no {it}" for it in sorted(one - other)] + [f"new {it}" for it in sorted(other - one)]


def _worded(aspect: Aspect[object], good: Observation, bad: Observation) -> str:
    if aspect == FAILURE:
        return bad.summary
    values = [seen.get(aspect) for seen in (good, bad)]
    if names := _names_that_differ(*values):
        return listed(names, 1)
    if all(isinstance(value, int | float | str) for value in values):
        old, new = (json.dumps(value, ensure_ascii=False).strip('"') for value in values)
        if max(len(old), len(new)) <= _LONGEST_VALUE:
            return f"{aspect.name} {old} → {new}"
    return aspect.name


@dataclass
class Overview:
    """`sampler` has every case of a plan. Those of `speed` and `memory` are measured."""

    sampler: Sampler
    good: str
    bad: str
    plan: Plan
    ignored: list[tuple[Case, Aspect[Any]]] = field(default_factory=list)
    """The differences that are only listed."""
    _findings: list[Stage] = field(default_factory=list)
    _weights: dict[int, Weight] = field(default_factory=dict)
    """For each case that is worth a search, the weight of its heaviest symptom."""
    _has_those_samplers: bool = False
    """A change in the sampling of a stand-in was seen to change the line's own reply."""
    blocked: int | None = None
    """The essential case, if the endpoints cannot be compared in it."""
    _costs: dict[str, PairedRuns] = field(default_factory=dict)

    def _sides(self, case: int) -> tuple[Observation, Observation]:
        return self.sampler.typical(self.good, case), self.sampler.typical(self.bad, case)

    def _note(self, case: int, aspect: str, standing: str, words: str = "") -> None:
        words = words if len(words) <= _LONGEST_DETAIL else f"{words[:_LONGEST_DETAIL]}…"
        self._findings.append(Stage(stage_of(self.sampler.cases[case], aspect), standing, words))

    def _worth(self, case: int, weight: Weight) -> None:
        self._weights[case] = min(weight, self._weights.get(case, weight))

    def _obstacle(self, case: int) -> str:
        """Why the endpoints cannot be compared in a case, if they cannot."""
        self.sampler.add([self.good, self.bad], [case])
        good, bad = self._sides(case)
        if not good.ok or (not bad.was_tried and not bad.failure):
            name, seen = (self.bad, bad) if good.ok else (self.good, good)
            return f"{short(name)}: {seen.detail or seen.summary}"
        if good.failure and not bad.failure:
            return f"{short(self.good)}: {good.summary}"
        return (good.get(BLIND) and bad.get(BLIND)) or ""

    def compare_all(self, runs: int | None) -> None:
        """It ends at an obstacle in the plan's essential stage."""
        cases, essential = self.sampler.cases, self.plan.essential
        main = next(at for at, case in enumerate(cases) if case.watch == essential)
        if self._obstacle(main):
            self.blocked = main
            self._worth(main, Weight.FAILURE)
            return
        for at, case in enumerate(cases):
            try:
                why = self._obstacle(at)
            except InputError as error:  # the program takes what the library alone does not
                self._note(at, "", "not watched", str(error))
                continue
            bad = self._sides(at)[1]
            if case.watch == "memory" and bad.failure:  # the reply tells of it
                continue
            if case.watch in BY_A_SERVER and not bad.ok and not self._has_failed("reply"):
                why = why or f"{short(self.bad)}, in a way that the line does not: {bad.summary}"
            if case.watch in MEASURED and case.watch != essential and bad.failure:
                why = why or f"{short(self.bad)}: {bad.summary}"
            if why:
                for aspect in ("", MEMORY):
                    self._note(at, aspect, "not watched", why)
            else:
                self._compare(at, runs)
        self._note_costs()

    def _has_failed(self, watch: str) -> bool:
        """Whether the bad revision fails in a stage. One that is not there counts as failed."""
        cases = [at for at, case in enumerate(self.sampler.cases) if case.watch == watch]
        self.sampler.add([self.good, self.bad] if cases else (), cases)
        return all(self._sides(at)[1].failure for at in cases)

    def _compare(self, case: int, runs: int | None) -> None:
        """`runs` is how often the user wants the reply asked for, before it counts as the same."""
        watch, effort = self.sampler.cases[case].watch, Effort(0, most_pairs=0)
        if watch == "reply":
            effort = Effort(2, runs, most_pairs=0) if runs else _REPLIES
        judgement = judge(self.sampler, self.good, self.bad, [case], effort)
        good, bad = self._sides(case)
        for symptom, verdict in judgement.verdicts.items():
            if not isinstance(symptom.aspect, Number):
                self._compare_in(symptom, verdict, good, bad)
        if watch in MEASURED and not (good.failure or bad.failure):
            self._compare_costs(case)

    def _compare_in(
        self, symptom: Symptom, verdict: Verdict, good: Observation, bad: Observation
    ) -> None:
        case, aspect = symptom
        old, new, watch = good.get(aspect), bad.get(aspect), self.sampler.cases[case].watch
        is_lesser = aspect.weight > Weight.SUBSTANCE and not isinstance(aspect, ReliedOn)
        is_ours = watch == "reply" and not self.plan.is_own and is_lesser
        if verdict == Verdict.UNKNOWN:
            self._note(case, aspect.name, "varies", aspect.name)
            self._worth(case, aspect.weight)
        elif verdict == Verdict.SAME:
            if watch not in MEASURED:
                self._note(case, aspect.name, "rounding" if aspect.rounding(old, new) else "same")
        elif watch == "reply" and aspect.is_slight(old, new):
            if words := aspect.rounding(old, new):
                self._note(case, aspect.name, "rounding", words)
                self._worth(case, Weight.VALUE)  # a fault may hide behind a tie
        elif is_ours or (aspect.weight == Weight.FORM and not aspect.loses(old, new)):
            self.ignored.append((self.sampler.cases[case], aspect))
            self._note(case, aspect.name, "form", _worded(aspect, good, bad))
        else:
            self._worth(case, aspect.weight)
            for words in self._details(watch, aspect, good, bad):
                self._note(case, aspect.name, "differs", words)

    def _details(
        self, watch: str, aspect: Aspect[object], good: Observation, bad: Observation
    ) -> Iterator[str]:
        if aspect != FAILURE and watch in ("prompt", "tokens") and good.summary != bad.summary:
            yield f"{len(good.ids)} → {bad.summary}"
        if aspect != FAILURE and watch == "vocabulary":
            yield differences(good, bad)[0]
        elif watch == "computation":
            yield bad.summary
        else:
            yield _worded(aspect, good, bad)

    def _compare_costs(self, case: int) -> None:
        """Memory is searched over the user's requests only if the timed one shows less of it."""
        only = MEMORY if self.sampler.cases[case].watch == "memory" else ""
        for runs in quick_pairs(self.sampler, self.good, self.bad, case, only):
            known = self._costs.get(runs.effect.quantity)
            if not known or outgrows(runs, known):
                self._costs[runs.effect.quantity] = runs

    def _note_costs(self) -> None:
        for name, runs in self._costs.items():
            case = runs.quantity.symptom.case
            self._note(case, name, standing_of(runs), in_words(runs))
            if standing_of(runs) == "differs":
                self._worth(case, Weight.SUBSTANCE)

    def costs_in(self, watch: str) -> list[str]:
        """The names of the numbers that got worse there."""
        worse = (it for it in self._costs.values() if standing_of(it) == "differs")
        symptoms = (it.quantity.symptom for it in worse)
        return [it.aspect.name for it in symptoms if self.sampler.cases[it.case].watch == watch]

    @property
    def _of_the_stand_in(self) -> list[str]:
        """The stages that count only through the line's own reply."""
        names = ("start", *BY_A_SERVER) if self.plan.has_a_stand_in else ()
        return [name for name in names if name != "sampling" or not self._has_those_samplers]

    def _as_the_lines(self, finding: Stage) -> Stage:
        """What only a stand-in server does wrong is not the line's fault."""
        is_a_stand_ins = finding.name in self._of_the_stand_in
        has_an_effect = any(
            it.name == "reply" and it.standing == "differs" for it in self._findings
        )
        may_count = has_an_effect and finding.name != "sampling"
        if is_a_stand_ins and finding.standing == "differs" and not may_count:
            return Stage(
                finding.name, "form", f"only in a server with these flags: {finding.detail}"
            )
        return finding

    @property
    def doubtful_sampling(self) -> list[Case]:
        """A stand-in's, if it differs: other samplers can part a text at what looks like a tie."""
        worth = [self.sampler.cases[at] for at in self._weights]
        may_count = self.plan.has_a_stand_in and any(it.watch == "reply" for it in worth)
        return [case for case in worth if case.watch == "sampling" and may_count]

    def weigh_sampling(self, changes: Sequence[Change]) -> None:
        """It counts if the line's own reply changes in the same step, be it only at a tie."""
        cases = [at for at, case in enumerate(self.sampler.cases) if case.watch == "reply"]
        for change in (it for it in changes if it.is_a_cause):
            sides = change.previous.id, change.candidates[-1].id
            judgement = judge(self.sampler, *sides, cases, Effort(0, most_pairs=0))
            weights = (it.aspect.weight for it in judgement.that_are(Verdict.DIFFERENT))
            if min(weights, default=Weight.FORM) <= Weight.SUBSTANCE:
                self._has_those_samplers = True

    def settle(self, result: Bisection) -> None:
        """Correct the rows of differences that the search has not borne out."""
        if not result.changes and result.status not in (Status.NO_CHANGE, Status.ROUNDING):
            return
        examples = (it for change in result.changes for it in (change, *change.more_examples))
        unplaced = {it.watch for it in self.to_search()} - {it.case.watch for it in examples}
        placed = [name for change in result.changes for name in change.aspects]
        has_rounding = result.status == Status.ROUNDING or any(
            note.startswith(TAKEN_FOR_ROUNDING) for note in result.notes
        )
        for at, it in enumerate(self._findings):
            if it.standing != "differs":
                continue
            if it.name in MEASURED and not any(map(it.detail.startswith, placed)):
                detail = f"{it.detail}, which further runs did not confirm"
                self._findings[at] = Stage(it.name, "varies", detail)
            elif has_rounding and it.name in unplaced & {"computation", "reply"}:
                self._findings[at] = Stage(it.name, "rounding", it.detail)

    def stage_at(self, change: Change) -> str:
        """A program's reply is in the first stage in which its stand-in changes there too."""
        own = stage_of(change.case, change.aspects[0])
        old, new = change.previous.id, change.candidates[-1].id
        for at in sorted(self._weights) if self.plan.has_a_stand_in and own == "reply" else ():
            if self.sampler.cases[at].watch in ("settings", "prompt"):  # sampling is searched
                judgement = judge(self.sampler, old, new, [at], Effort(0, most_pairs=0))
                for _, aspect in judgement.that_are(Verdict.DIFFERENT):
                    if aspect.weight <= Weight.VALUE:
                        return stage_of(self.sampler.cases[at], aspect.name)
        return own

    def stages(self) -> list[Stage]:
        """A row for each stage that the line has, with what speaks most against it."""
        findings = [self._as_the_lines(it) for it in self._findings]
        findings += [Stage(it, "not watched", why) for it, why in self.plan.unwatched.items()]
        rows = []
        for name in STAGES:
            if own := [it for it in findings if it.name == name]:
                standing = min((it.standing for it in own), key=_STANDINGS.index)
                words = [it.detail for it in own if it.standing == standing and it.detail]
                rows.append(Stage(name, standing, listed([*dict.fromkeys(words)], _MOST_NAMED)))
        return rows

    @property
    def what_was_adjusted(self) -> str:
        """How the bad revision was spared the line as that is written, if it was."""
        if any(each.preface for each in self.sampler.observer.descriptions):
            return "llama-cli became a chat in this range, so llama-completion ran in its place"
        for at, good in self.sampler.samples[self.good].items():
            bad = self.sampler.typical(self.bad, at)
            is_refused = at == self.blocked and "refuses the line" in bad.detail
            if good[0].ok and (is_refused or bad.get(CAVEAT) not in (None, good[0].get(CAVEAT))):
                return "the bad revision refuses a flag of the line"
        return ""

    @property
    def gaps(self) -> list[str]:
        """Notes on cases that were passed over, in stages that have others."""
        watched = {it.name for it in self._findings if it.standing != "not watched"}
        gaps = [it for it in self._findings if it.standing == "not watched" and it.name in watched]
        return [
            *dict.fromkeys(f"not all of the {it.name} was watched ({it.detail})" for it in gaps)
        ]

    def to_search(self) -> Sequence[Case]:
        """Beside a stage that differs in substance, a lighter one is not worth its builds."""
        cases = self.sampler.cases
        stand_ins = self._of_the_stand_in
        weights = {at: it for at, it in self._weights.items() if cases[at].watch not in stand_ins}
        own = [weight for at, weight in weights.items() if cases[at].watch != "reply"]
        lightest = (
            Weight.SUBSTANCE if min(own, default=Weight.FORM) <= Weight.SUBSTANCE else Weight.FORM
        )
        chosen = [at for at, weight in sorted(weights.items()) if weight <= lightest]
        return [cases[at] for at in chosen]
