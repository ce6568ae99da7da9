"""The one loop: in each aspect, two revisions are the same, different, or not yet known.

While something is not known, more samples are taken. An aspect that gives one answer every time
needs few. A number, or an aspect that was seen to vary, is judged on pairs of runs.
"""

import enum
import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from llama_bisect.aspects import FAILURE, Number, Weight
from llama_bisect.engine.measuring import PairedRuns, Quantity, quantity_for
from llama_bisect.engine.sampler import Pair, Sampler, Symptom
from llama_bisect.quoting import short
from llama_bisect.search.paired import RUNS_FOR_A_RARE_FAULT

logger = logging.getLogger(__name__)

ALLOWED_DOUBT = 0.001
# If two sides are really alike, and give either answer by chance, one more run of each shows them
# apart with a chance of p * (1 - p), which is at most 1 in 4. Six more leave luck 1 in 4,096.
RUNS_AGAINST_LUCK = 7
_PATIENCE = 300  # seconds
_SECONDS_FOR_PRECISION = 60  # until then, a difference that is sure is measured more closely
_OVERTIME = 10  # pairs that lean towards a difference go on for so many times the usual number
_SECONDS_BETWEEN_NEWS = 15


class Verdict(enum.Enum):
    SAME = enum.auto()
    DIFFERENT = enum.auto()
    UNKNOWN = enum.auto()


@dataclass(frozen=True)
class Effort:
    """How many samples to take before a verdict, or before giving up."""

    runs: int = 2
    """Of each side. Two show an answer that is never the same twice."""
    runs_for_same: int = 0
    seconds_for_same: float = math.inf
    """The suspect side runs so often, or for so long, unless a difference shows first."""
    enough: Weight = Weight.FORM
    """Only a difference of at least this weight ends those runs."""
    # 300 pairs show a change of 3% under noise of 5%, or failures in one run of twenty.
    least_pairs: int = 30
    most_pairs: int = 300
    """If that takes no longer than `_PATIENCE`. With 0, what varies stays unknown."""
    allowed_doubt: float = ALLOWED_DOUBT
    negligible: float = 0.0
    """A number is the same once its change is known to be no more than this."""
    trusts_quiet: bool = False
    """A few pairs do for a number that is quiet, since what is found by it will be proven."""


@dataclass
class Judgement:
    verdicts: dict[Symptom, Verdict] = field(default_factory=dict)
    """For each symptom in which the two sides can be compared."""
    measured: dict[Symptom, PairedRuns] = field(default_factory=dict)
    quiet: list[Symptom] = field(default_factory=list)
    """These numbers are taken to differ, on too few pairs to be sure of it."""
    set_aside: list[Symptom] = field(default_factory=list)
    """These have no verdict, since they vary by themselves, as a timing does."""

    def weight(self, symptom: Symptom) -> Weight:
        return self.measured[symptom].weight if symptom in self.measured else symptom.aspect.weight

    def that_are(self, verdict: Verdict) -> list[Symptom]:
        """The heaviest first. Then the earlier case, and of numbers the one that changed most."""

        def rank(symptom: Symptom) -> tuple[Weight, int, float]:
            runs = self.measured.get(symptom)
            return self.weight(symptom), symptom.case, -abs(runs.size) if runs else 0

        return sorted((key for key, its in self.verdicts.items() if its == verdict), key=rank)


def judge(
    sampler: Sampler,
    old: str,
    new: str,
    cases: Sequence[int],
    effort: Effort,
    quantity: Quantity | None = None,
) -> Judgement:
    """Judge every aspect of the cases, or only a `quantity`.

    Pairs are always new ones, so that no run which led us here is counted as proof.
    """
    sampler.add([old, new], cases)
    clock, pairs = sampler.observer.clock, list[Pair]()
    quantities: dict[Symptom, Quantity | None] = {quantity.symptom: quantity} if quantity else {}
    start = told = clock()
    while True:
        judgement = Judgement()
        for symptom in [quantity.symptom] if quantity else _shared(sampler, old, new, cases):
            is_noisy = isinstance(symptom.aspect, Number) or symptom in sampler.varying
            is_noisy &= not (symptom.aspect.may_vary and symptom.aspect.weight == Weight.FORM)
            if is_noisy and effort.most_pairs and symptom not in quantities:
                quantities[symptom] = quantity_for(sampler, symptom, old, new)
            if its := quantities.get(symptom):
                doubt = effort.allowed_doubt / len(quantities)
                judgement.measured[symptom] = PairedRuns(old, new, its, pairs, doubt)
            judgement.verdicts[symptom] = _verdict(sampler, old, new, symptom, judgement)
        _set_aside(sampler, old, judgement)

        if not effort.most_pairs and Verdict.UNKNOWN in judgement.verdicts.values():
            return judgement
        if effort.trusts_quiet and (quiet := _quiet_changes(judgement)):
            judgement.quiet = quiet
            judgement.verdicts |= dict.fromkeys(quiet, Verdict.DIFFERENT)
            return judgement
        if _wants_pairs(judgement, effort, clock() - start):
            if not pairs or clock() - told > _SECONDS_BETWEEN_NEWS:
                logger.info("Running %s and %s in turns (%d)", short(old), short(new), len(pairs))
                told = clock()
            noisy = sorted({symptom.case for symptom in judgement.measured})
            batch = max(1, len(pairs) // 16)  # each look goes over all pairs
            pairs = pairs + [sampler.pair(old, new, noisy) for _ in range(batch)]
        elif not _repeat(sampler, old, new, judgement, effort, clock() - start):
            return judgement


def _shared(sampler: Sampler, old: str, new: str, cases: Sequence[int]) -> list[Symptom]:
    symptoms = []
    for case in cases:
        one, other = sampler.typical(old, case), sampler.typical(new, case)
        for aspect in one.aspects:
            if aspect in other.values and (not aspect.given or one.agrees(other, aspect.given)):
                symptoms.append(Symptom(case, aspect))
    return symptoms


def _verdict(sampler: Sampler, old: str, new: str, symptom: Symptom, so_far: Judgement) -> Verdict:
    runs = so_far.measured.get(symptom)
    if runs and runs.is_established:
        return Verdict.DIFFERENT
    if not sampler.varying.get(symptom, set()).isdisjoint((old, new)):
        return Verdict.UNKNOWN
    if runs and not runs.quantity.is_rate:
        return Verdict.SAME if runs.values else Verdict.UNKNOWN
    one, other = (sampler.typical(name, symptom.case) for name in (old, new))
    return Verdict.SAME if one.agrees(other, symptom.aspect) else Verdict.DIFFERENT


def _set_aside(sampler: Sampler, old: str, judgement: Judgement) -> None:
    """Unless that would leave nothing of the answer to compare."""
    varying = [
        symptom
        for symptom in judgement.that_are(Verdict.UNKNOWN)
        if symptom.aspect.may_vary
        and (old in sampler.varying.get(symptom, ()) or symptom.aspect.weight == Weight.FORM)
    ]
    rest = (it for it in judgement.verdicts if it not in varying and it.aspect != FAILURE)
    is_only_form = all(it.aspect.weight == Weight.FORM for it in varying)
    if is_only_form or any(sampler.typical(old, it.case).get(it.aspect) for it in rest):
        judgement.set_aside = varying
        for symptom in varying:
            del judgement.verdicts[symptom]


def _quiet_changes(judgement: Judgement) -> list[Symptom]:
    """The numbers that are quiet, if one is a loss and no other may be about to show a change."""
    quiet = {symptom: runs for symptom, runs in judgement.measured.items() if runs.is_quiet}
    others = (runs for symptom, runs in judgement.measured.items() if symptom not in quiet)
    if any(runs.quantity.is_rate or runs.goes_one_way for runs in others):
        return []
    return [] if all(runs.is_a_gain for runs in quiet.values()) else list(quiet)


def _wants_pairs(judgement: Judgement, effort: Effort, seconds: float) -> bool:
    measured = judgement.measured.values()
    sure = [runs for runs in measured if runs.is_established]
    heaviest = min((runs.weight for runs in sure), default=math.inf)
    steady = min(map(judgement.weight, judgement.that_are(Verdict.DIFFERENT)), default=math.inf)
    is_vague = any(runs.width > abs(runs.size) for runs in sure if runs.weight == heaviest)
    unknown = [
        runs
        for runs in measured
        if runs.quantity.symptom.aspect.weight < heaviest
        and not (runs.quantity.symptom.aspect.may_vary and runs.weight > steady)
        and not (runs.is_established or runs.is_within(effort.negligible))
    ]
    if not unknown and not (is_vague and seconds <= _SECONDS_FOR_PRECISION):
        return False
    count = max(len(runs.pairs) for runs in measured)
    if count < effort.least_pairs or (count < effort.most_pairs and seconds < _PATIENCE):
        return True
    # An event that was seen once is given the runs that a rare one needs to show again.
    is_unseen = any(runs.quantity.is_rate and not any(map(any, runs.values)) for runs in unknown)
    if is_unseen and count < min(RUNS_FOR_A_RARE_FAULT, effort.most_pairs):
        return True
    return count < _OVERTIME * effort.most_pairs and any(runs.is_promising for runs in unknown)


def _repeat(
    sampler: Sampler, old: str, new: str, judgement: Judgement, effort: Effort, seconds: float
) -> bool:
    """Take one more sample of whatever has too few. False if nothing has."""
    cases = sorted({symptom.case for symptom in judgement.verdicts})
    may_be_a_timing = any(it.aspect.may_vary for it in judgement.that_are(Verdict.DIFFERENT))
    wanted = dict.fromkeys((old, new), max(effort.runs, 2 * may_be_a_timing))
    differing = [
        symptom
        for symptom in judgement.that_are(Verdict.DIFFERENT)
        if judgement.weight(symptom) <= effort.enough
        and not sampler.typical(old, symptom.case).failure
    ]
    if not differing and seconds < effort.seconds_for_same:
        # A good side that fails may have been unlucky, and a bad side that works, lucky.
        suspect = old if all(sampler.typical(old, case).failure for case in cases) else new
        wanted[suspect] = max(wanted[suspect], effort.runs_for_same)
    lacking = {
        name: [case for case in cases if sampler.runs(name, case) < runs]
        for name, runs in wanted.items()
    }
    if names := [name for name, its_cases in lacking.items() if its_cases]:
        sampler.repeat(names, sorted({*lacking[old], *lacking[new]}))
    return bool(names)
