"""The steps that answer `run` where observations vary: endpoints, search, confirm, conclude."""

import logging
import math
from collections import Counter
from collections.abc import Sequence

from llama_bisect.engine.contrast import Contrast, Effort, Reckoning, contrast
from llama_bisect.engine.errors import NoAnswer
from llama_bisect.engine.findings import conclude, record_path
from llama_bisect.engine.gauges import Failures, Gauge, Number, OtherAnswers, fails
from llama_bisect.engine.locator import ALLOWED_DOUBT
from llama_bisect.engine.pipeline import cannot_be_tested, without_answer
from llama_bisect.engine.regression import Regression
from llama_bisect.engine.sampler import Sampler
from llama_bisect.engine.steps import Steps
from llama_bisect.inputs.cases import Case
from llama_bisect.inputs.metric import Metric
from llama_bisect.jobs import Job
from llama_bisect.observations import Reading
from llama_bisect.quoting import short
from llama_bisect.results import NO_INPUT, Bisection, Status
from llama_build import Level

logger = logging.getLogger(__name__)

# 300 pairs show a change of 3% under noise of 5%, or failures in one run of twenty.
_LEAST_PAIRS, _MOST_PAIRS = 30, 300
_PAIRS_FOR_A_PROOF = 13  # if all go one way
_TRIAL_RUNS = 5


def follow_a_number(question: Regression, metric: Metric) -> Bisection:
    sampler = Sampler(question.observer, Job(None, question.cases, full=True, metric=metric))
    result = _begin(question, sampler, question.cases)
    try:
        gauges = _numbers(question, sampler, metric)
    except NoAnswer as reason:
        return without_answer(result, reason)
    least, most = _LEAST_PAIRS, _MOST_PAIRS
    if question.repeat:
        least = most = max(question.repeat, _PAIRS_FOR_A_PROOF)
    result = _search(question, sampler, gauges, Effort(least, most, ALLOWED_DOUBT), result)
    if result.culprit and metric.is_better(result.effects[0].after, result.effects[0].before):
        result.message += " But by this number, the bad endpoint is the better one."
    result.notes += question.observer.oracle.remarks_on_a_metric()
    return result


def follow_a_rate(question: Regression, unstable: Bisection) -> Bisection:
    """`unstable` shows two answers of one revision. It stands if there is nothing to count."""
    oracle, (first, again) = question.observer.oracle, (end.probe for end in unstable.endpoints)
    aspect, seen = oracle.aspect, [*first.results, *again.results]
    if aspect.key(seen[0]) == aspect.key(seen[1]):
        aspect = oracle.finer_aspect(first, again, 0) or aspect
    logger.info("The answers vary, so runs are counted from here on")
    cases = unstable.cases if question.cases else []
    full = first.level == Level.FULL or any(one.broke for one in seen)
    sampler = Sampler(question.observer, Job(None, cases, full))
    result = _begin(question, sampler, cases)

    trials = [sampler.run(question.ends[0]) for _ in range(_TRIAL_RUNS)]
    answers = Counter(aspect.key(one) for one in trials if not fails(oracle, aspect, one))
    gauges: list[Gauge] = [Failures(oracle, aspect)]
    usual = [key for key, count in answers.items() if count > answers.total() / 2]
    if usual:
        gauges.append(OtherAnswers(oracle, aspect, usual[0]))
    elif not any(fails(oracle, aspect, one) for one in seen + trials):
        return unstable
    pairs = 3 * (question.repeat or 0)  # one failure proves little
    effort = Effort(max(pairs, _LEAST_PAIRS), max(pairs, _MOST_PAIRS), ALLOWED_DOUBT)
    result = _search(question, sampler, gauges, effort, result)
    if result.status == Status.UNSTABLE:
        result.endpoints = unstable.endpoints
    if result.effects and result.effects[0].quantity == OtherAnswers.quantity:
        result.notes.append('"other answers" are any but the good revision\'s usual one')
    return result


def _begin(question: Regression, sampler: Sampler, cases: Sequence[Case]) -> Bisection:
    logger.info("Warming up the endpoints %s and %s", *map(short, question.ends))
    for end in question.ends:
        sampler.warm_up(end)
    columns = question.columns(sampler.first)
    return Bisection(
        status=Status.NO_CHANGE, message="", cases=list(cases) or [NO_INPUT], endpoints=columns
    )


def _readings(sampler: Sampler, revision: str, role: str) -> dict[str, Reading]:
    name, seen = f"The {role} revision {short(revision)}", sampler.warm_up(revision)
    if reason := cannot_be_tested([name], [sampler.first[revision]]):
        raise reason
    for _ in range(_TRIAL_RUNS):
        if not seen.readings and (seen.status or not seen.ok) and seen.was_tried:  # by chance?
            seen = sampler.run(revision)
    if not seen.readings:
        cause = f"{seen.summary}: {seen.detail}" if seen.ok and seen.detail else seen.summary
        status = Status.GOOD_FAILS if role == "good" else Status.UNTESTABLE
        raise NoAnswer(status, f"{name} cannot be measured ({cause}).")
    return {reading.name: reading for reading in seen.readings}


def _numbers(question: Regression, sampler: Sampler, metric: Metric) -> list[Gauge]:
    good = _readings(sampler, question.ends[0], "good")
    bad = _readings(sampler, question.ends[1], "bad")
    gauges: list[Gauge] = [
        Number(bad[name], min(good[name].value, bad[name].value) > 0, metric.least_change)
        for name in bad
        if name in good
    ]
    if not gauges:
        raise NoAnswer(Status.UNTESTABLE, "The endpoints' tables have no test in common.")
    return gauges


def _search(
    question: Regression,
    sampler: Sampler,
    gauges: Sequence[Gauge],
    effort: Effort,
    result: Bisection,
) -> Bisection:
    ends = contrast(sampler, *question.ends, gauges, effort)
    result.effects = ends.effects
    try:
        _require_a_difference(ends.followed)
        logger.info("%s: %s", result.effects[0].quantity, result.effects[0].summary)
        whole = _from_the_base(question, sampler, ends, effort)
    except NoAnswer as reason:
        record_path(result, sampler, ends.followed.gauge, dict.fromkeys(sampler.first, 0))
        return without_answer(result, reason)
    conclude(question, sampler, whole, Steps(sampler, whole, question.most_runs), result)
    return result


def _require_a_difference(ends: Reckoning) -> None:
    if not ends.values:
        raise NoAnswer(Status.UNTESTABLE, "No pair of the endpoints' runs could be compared.")
    effect = ends.effect
    seen = f"From good to bad, {effect.quantity} went {effect.summary}."
    if ends.gauge.is_rate:
        if not ends.is_established:
            message = f"The answers vary, but the endpoints were not seen to differ. {seen}"
            raise NoAnswer(Status.UNSTABLE, message, notes=["--repeat N makes more runs"])
        if ends.size < 0:
            message = (
                f"The good revision is the worse: to find where that changed, swap them. {seen}"
            )
            raise NoAnswer(Status.GOOD_FAILS, message)
    elif not ends.is_established:
        message = f"The endpoints were not seen to differ. {seen} {_what_would_show(ends)}"
        if ends.doubt <= ends.allowed_doubt and ends.gauge.least_change:
            least = f"{ends.gauge.least_change:.0%}"
            message = f"The endpoints differ by under {least}, which counts as none. {seen}"
        scope = (
            "watched: the median of that number; not watched: what the runs answer, rare slow or"
            " failing runs, and other inputs"
        )
        if not ends.is_within(0):  # otherwise the runs stopped because they had settled it
            scope += "; a larger --repeat N makes more pairs of runs"
        raise NoAnswer(Status.NO_CHANGE, message, notes=[scope])


def _what_would_show(ends: Reckoning) -> str:
    """A change as large as the interval is wide passes the test nearly always."""
    size = max(ends.interval[1] - ends.interval[0], ends.gauge.least_change)
    if size == math.inf:
        return "So few runs could not have shown any change."
    if not size:
        return "Any change would have been seen."
    is_ratio = isinstance(ends.gauge, Number) and ends.gauge.is_positive
    if is_ratio and size > math.log(2):
        return "The runs vary too much to tell: make them longer, or make more."
    amount = f"{math.expm1(size):.1%}" if is_ratio else f"{size:.3g}"
    return f"A change of more than {amount} would have been seen."


def _from_the_base(
    question: Regression, sampler: Sampler, ends: Contrast, effort: Effort
) -> Contrast:
    """The difference to search, from an ancestor to a descendant."""
    (good, bad), base = question.ends, question.base
    if base in (good, bad):
        return ends if base == good else ends.reversed()
    sampler.warm_up(base)
    if reason := cannot_be_tested([f"The merge base {short(base)}"], [sampler.first[base]]):
        raise reason
    for tip, way in ((bad, ends.followed.size), (good, -ends.followed.size)):
        side = contrast(sampler, base, tip, [ends.followed.gauge], effort)
        if side.followed.is_established and side.followed.size / way > 1 / 3:
            return side.with_rows_of(ends)
    raise NoAnswer(
        Status.UNTESTABLE,
        f"The endpoints have diverged, and their merge base {short(base)} could not be placed on"
        " either side.",
    )
