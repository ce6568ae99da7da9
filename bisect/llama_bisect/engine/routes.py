"""Answer the question of `run` by the exact search, or where observations vary by the other."""

from dataclasses import replace
from functools import partial

from llama_bisect.engine import noisy
from llama_bisect.engine.confirm import unstable
from llama_bisect.engine.errors import Interrupted
from llama_bisect.engine.gauges import fails
from llama_bisect.engine.pipeline import answer, without_answer
from llama_bisect.engine.regression import Regression
from llama_bisect.inputs.cases import Case
from llama_bisect.jobs import Job
from llama_bisect.observations import Observation
from llama_bisect.quoting import counted
from llama_bisect.results import Bisection, Status
from llama_build import Level

_MAY_BE_LUCK = (Status.NO_CHANGE, Status.ROUNDING, Status.GOOD_FAILS)
_CHANCE_TO_MISS = 0.05


def bisect(question: Regression) -> Bisection:
    together = question.observer.provider.together  # rates and timings are one machine's
    try:
        if question.metric:
            return together(partial(noisy.follow_a_number, question, question.metric))
        result = answer(question)
        # Whoever asks for repeats is after a rare fault, and not a steady difference beside it.
        if result.status in _MAY_BE_LUCK or (result.culprit and question.repeat):
            result = _look_again(question, result)
        if result.status == Status.UNSTABLE:
            return together(partial(noisy.follow_a_rate, question, result))
        if result.status == Status.NO_CHANGE:
            result.notes[:0] = question.observer.oracle.second_opinion(partial(_at_ends, question))
    except Interrupted:
        raise
    except KeyboardInterrupt:
        raise Interrupted([question.ends]) from None
    return result


def _at_ends(question: Regression, case: Case) -> list[Observation]:
    probes = question.observer.observe_all(Job(end, [case]) for end in question.ends)
    return [probe.results[0] for probe in probes]


def _look_again(question: Regression, result: Bisection) -> Bisection:
    """Repeat the good endpoint if it failed, and otherwise the bad one, which did not."""
    observer, oracle = question.observer, question.observer.oracle
    good = result.endpoints[0].probe.results[0]
    if not good.was_tried:
        return result
    side = 0 if fails(oracle, oracle.aspect, good) else 1
    first = result.endpoints[side].probe
    job = Job(question.ends[side], question.cases, first.level == Level.FULL)
    if len(question.cases) > 1:
        first = observer.observe(job)
    runs, (wanted, seconds) = 1 + oracle.endpoint_rounds, oracle.second_look
    deadline = float("inf") if question.repeat else observer.clock() + seconds
    while runs < (question.repeat or wanted) and observer.clock() < deadline:
        again = observer.observe(replace(job, attempt=runs))
        for index, pair in enumerate(zip(first.results, again.results, strict=True)):
            if len(set(map(oracle.aspect.key, pair))) > 1:
                sides = first.only([index]), again.only([index])
                reason = unstable(oracle, question.ends[side], index, *sides)
                cases = list(question.cases) or result.cases
                return without_answer(
                    Bisection(status=reason.status, message="", cases=cases, endpoints=[]), reason
                )
        runs += 1
    if result.status in (Status.NO_CHANGE, Status.ROUNDING) and wanted > 1:
        rate = 1 - _CHANCE_TO_MISS ** (1 / runs)
        result.notes.append(
            f"this rests on {counted(runs, 'run')} of the {('good', 'bad')[side]} revision, which"
            f" can miss a fault that shows in under {rate:.1%} of runs; --repeat N makes more"
        )
    return result
