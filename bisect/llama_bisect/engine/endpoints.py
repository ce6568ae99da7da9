"""Judge the good and the bad endpoint: list the symptoms, or say why there is nothing to find."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from llama_bisect.aspects import BLIND, CAVEAT, FAILURE, Number, Weight
from llama_bisect.engine.coverage import Coverage, scope
from llama_bisect.engine.judging import Judgement, Verdict
from llama_bisect.engine.measuring import PairedRuns
from llama_bisect.engine.sampler import Sampler, Symptom
from llama_bisect.observations import NOT_RUN, Observation, Outcome
from llama_bisect.quoting import short
from llama_bisect.results import Scale, Status

_CHANCE_TO_MISS = 0.05


@dataclass(frozen=True)
class Reason:
    """Why no commit can be named. `case` is the one to show."""

    status: Status
    message: str
    case: int = 0
    notes: Sequence[str] = ()
    runs: PairedRuns | None = None


def is_right(seen: Observation, expected: Observation) -> bool:
    return seen.ok and seen.ids == expected.ids


def forgotten_specials(seen: Observation, expected: Observation | None) -> str | None:
    """A note for ids that a user gave, if they seem to have been copied without BOS or EOS."""
    given = expected.ids if expected and not expected.pieces else ()
    if given and given in (seen.ids[1:], seen.ids[1:-1]):
        return (
            "the expected ids lack only the first token; if that is BOS, add it or use"
            " --no-add-special"
        )
    return None


def cannot_be_tested(sampler: Sampler, name: str, role: str) -> Reason | None:
    results = sampler.first[name].results
    if not all(seen.outcome in NOT_RUN for seen in results):
        return None
    message = f"The {role} {short(name)} cannot be tested: {results[0].detail}"
    return Reason(Status.UNTESTABLE, message)


def shows_nothing(sampler: Sampler, one: str, other: str) -> Reason | None:
    """For two sides that agree, why that is no all-clear, if it is not."""
    sides = [sampler.typical(name, 0) for name in (other, one)]
    # One run may only seem to use the build, since another program read it meanwhile.
    for seen in sampler.samples[other][0]:
        if seen.failure == sides[0].failure and (why := seen.get(BLIND)):
            return Reason(Status.UNTESTABLE, f"The two sides agree, but that shows nothing: {why}.")
    if len(sampler.cases) == 1 and all(seen.was_tried and not seen.ok for seen in sides):
        return Reason(Status.UNTESTABLE, f"Both sides fail alike ({sides[0].summary}).")
    return None


def varies(sampler: Sampler, symptom: Symptom) -> Reason:
    name = short(min(sampler.varying[symptom], key=list(sampler.first).index))
    message = f"{name} answers differently when asked again, so no commit can be blamed."
    advice = [each.if_unstable for each in sampler.observer.descriptions if each.if_unstable]
    return Reason(Status.UNSTABLE, " ".join([message, *advice]), symptom.case)


@dataclass(frozen=True)
class Endpoints:
    sampler: Sampler
    good: str
    bad: str
    good_is_older: bool
    expected: Sequence[Observation | None]
    judgement: Judgement

    def _sides(self, case: int) -> tuple[Observation, Observation]:
        return self.sampler.typical(self.good, case), self.sampler.typical(self.bad, case)

    @property
    def _coverage(self) -> Coverage:
        return Coverage(self.sampler, self.good, self.bad)

    @property
    def caveat(self) -> str:
        for case in range(len(self.sampler.cases)):
            usual, caveat = (seen.get(CAVEAT) for seen in self._sides(case))
            if caveat and caveat != usual:
                return caveat
        return ""

    def loses(self, symptom: Symptom) -> bool:
        return symptom.aspect.loses(
            *(seen.get(symptom.aspect) for seen in self._sides(symptom.case))
        )

    def symptoms(self) -> list[Symptom]:
        """The heaviest first. Where the right ids are known, nothing lighter than they counts."""
        if self._unsettled_failure():
            return []
        return [
            symptom
            for symptom in self.judgement.that_are(Verdict.DIFFERENT)
            if not self._objection(symptom.case)
            and (symptom.aspect.weight <= Weight.SUBSTANCE or not self.expected[symptom.case])
        ]

    def _unsettled_failure(self) -> Symptom | None:
        """One that only the bad endpoint had, too seldom to search. Nothing may outweigh it."""
        if any(it.aspect == FAILURE for it in self.judgement.that_are(Verdict.DIFFERENT)):
            return None
        for symptom in self.judgement.that_are(Verdict.UNKNOWN):
            if symptom.aspect == FAILURE and self.good not in self.sampler.varying[symptom]:
                return symptom
        return None

    def _objection(self, case: int) -> Reason | None:
        """What keeps the good endpoint from saying what is right for a case."""
        (good, bad), right = self._sides(case), self.expected[case]
        failures = self.judgement.measured.get(Symptom(case, FAILURE))
        if not good.ok or (good.failure and good.aspects == [FAILURE]):
            return self._good_fails(case)
        if failures and failures.is_established and failures.is_a_gain:
            message = "The good revision is the worse: to find where that changed, swap them."
            return Reason(Status.GOOD_FAILS, f"{message} {_course(failures)}", case, runs=failures)
        if not right or not right.ok or is_right(good, right):
            return None
        if is_right(bad, right):
            message = "Only the bad revision gives the expected ids: swap --good and --bad."
            return Reason(Status.SWAPPED, message, case)
        message = "Neither endpoint gives the expected ids"
        if hint := forgotten_specials(good, right):
            return Reason(Status.NEVER_RIGHT, f"{message}, but for the good one {hint}.", case)
        message += ", so this is not a regression in this range."
        if (good.ids, good.failure) != (bad.ids, bad.failure):
            message += " They differ from each other: leave out the expectation to find that."
        return Reason(Status.NEVER_RIGHT, message, case)

    def _good_fails(self, case: int) -> Reason:
        (good, bad), name = self._sides(case), f"good revision {short(self.good)}"
        refuses_the_model = good.outcome == Outcome.LOAD_ERROR and self.good_is_older
        if refuses_the_model and (bad.ok or "unknown" in good.detail):
            message = (
                f"The model is too new for the {name} ({good.detail}). Choose a later good"
                " revision, a file of that time, or --convert."
            )
            return Reason(Status.MODEL_TOO_NEW, message, case)
        cause = f"{good.summary}: {good.detail}" if good.ok and good.detail else good.summary
        message = f"The {name} fails ({cause})."
        if bad.ok and not bad.failure:
            message += " The bad one does not: to find where that changed, swap them."
        return Reason(Status.GOOD_FAILS, message, case)

    def reason(self) -> Reason:
        """Say why endpoints without a symptom leave nothing to find."""
        objections = filter(None, map(self._objection, self._coverage.watched))
        order = [Status.SWAPPED, Status.NEVER_RIGHT, Status.MODEL_TOO_NEW, Status.GOOD_FAILS]
        if objection := min(objections, key=lambda it: order.index(it.status), default=None):
            return objection
        measured, unknown = self.judgement.measured, self.judgement.that_are(Verdict.UNKNOWN)
        numbers = [runs for runs in measured.values() if not runs.quantity.is_rate and runs.values]
        if not unknown and (reason := shows_nothing(self.sampler, self.good, self.bad)):
            return replace(reason, message=f"{reason.message} {self.caveat}".strip())
        if numbers and not self._unsettled_failure():
            return self._same_number(max(numbers, key=lambda runs: abs(runs.size)))
        if unknown and (runs := measured.get(unknown[0])) and runs.values:
            message = (
                f"The answers vary, but the endpoints were not seen to differ. {_course(runs)}"
            )
            notes = ["--repeat N makes more runs"]
            return Reason(Status.UNSTABLE, message, unknown[0].case, notes, runs)
        if self.sampler.observer.is_timed:
            return self._no_number()
        return varies(self.sampler, unknown[0]) if unknown else self._agreement()

    def _no_number(self) -> Reason:
        for role, name in (("good", self.good), ("bad", self.bad)):
            seen = self.sampler.typical(name, 0)
            if not any(isinstance(aspect, Number) for aspect in seen.aspects):
                message = f"The {role} revision {short(name)} cannot be measured ({seen.summary})."
                return Reason(Status.GOOD_FAILS if role == "good" else Status.UNTESTABLE, message)
        return Reason(Status.UNTESTABLE, "The endpoints' runs have no number in common.")

    def _same_number(self, runs: PairedRuns) -> Reason:
        least, notes = runs.quantity.least_change, [scope(self.sampler.observer)]
        message = f"The endpoints were not seen to differ. {_course(runs)} {_what_would_show(runs)}"
        if runs.doubt <= runs.allowed_doubt and least:
            message = f"The endpoints differ by under {least:.0%}, which counts as none."
            message += f" {_course(runs)}"
        if not runs.is_within(0):  # otherwise the runs stopped because they had settled it
            notes.append("a larger --repeat N makes more pairs of runs")
        return Reason(Status.NO_CHANGE, message, notes=notes, runs=runs)

    def _agreement(self) -> Reason:
        observer, coverage = self.sampler.observer, self._coverage
        shown = coverage.watched[0]
        runs = self.sampler.runs(self.bad, shown)
        notes = [coverage.scope]
        if 1 < runs < math.inf:
            once_in = round(1 / (1 - _CHANCE_TO_MISS ** (1 / runs)))
            notes[0] += (
                f". The bad revision ran {runs} times, so a fault that shows less than"
                f" once in {max(once_in, 2)} runs needs --repeat N"
            )
        notes += [each.advice for each in observer.descriptions if each.advice][:1]
        for case, aspect in self.judgement.that_are(Verdict.SAME):
            if apart := aspect.rounding(*(seen.get(aspect) for seen in self._sides(case))):
                message = f"The endpoints differ only by rounding: {apart}."
                return Reason(Status.ROUNDING, message, case, notes)
        message = f"Both endpoints behave the same on {self.sampler.first[self.good].level} builds."
        return Reason(Status.NO_CHANGE, f"{message} {self.caveat}".strip(), shown, notes)


def _course(runs: PairedRuns) -> str:
    return f"From good to bad, {runs.effect.quantity} went {runs.effect.summary}."


def _what_would_show(runs: PairedRuns) -> str:
    """A change as large as the interval is wide passes the test nearly always."""
    size, is_ratio = max(runs.width, runs.quantity.least_change), runs.quantity.scale == Scale.RATIO
    if size == math.inf or (is_ratio and size > math.log(2)):
        return "The runs vary too much to tell: make them longer, or make more."
    if not size:
        return "Any change would have been seen."
    amount = f"{math.expm1(size):.1%}" if is_ratio else f"{size:.3g}"
    return f"A change of more than {amount} would have been seen."
