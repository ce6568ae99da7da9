"""Find a good revision for a user who has only a bad one."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace

from llama_bisect.engine.coverage import Coverage
from llama_bisect.engine.endpoints import forgotten_specials
from llama_bisect.engine.judging import Effort, Verdict, judge
from llama_bisect.engine.observer import Observer
from llama_bisect.engine.sampler import Sampler
from llama_bisect.inputs.cases import Case
from llama_bisect.observations import NOT_RUN, Observation, Outcome, Probe
from llama_bisect.quoting import counted, short
from llama_bisect.results import Bisection, Column, Status, Step

logger = logging.getLogger(__name__)

_RIGHT = "what is right"


def _wrong_cases(sampler: Sampler, revision: str, effort: Effort) -> set[int]:
    cases = range(len(sampler.cases))
    verdicts = judge(sampler, _RIGHT, revision, cases, effort).verdicts
    wrong = {symptom.case for symptom, verdict in verdicts.items() if verdict != Verdict.SAME}
    return wrong | {case for case in cases if not sampler.typical(revision, case).was_tried}


def _was_judged(sampler: Sampler, revision: str) -> bool:
    return any(seen.was_tried for seen in sampler.first[revision].results)


def _find(sampler: Sampler, line: Sequence[str], wrong: set[int], effort: Effort) -> str | None:
    """A revision that gets any of the `wrong` cases right. `line` starts at the bad one."""

    def is_good(distance: int) -> bool:
        logger.info("Looking for a good revision: %s", short(line[distance]))
        return not wrong <= _wrong_cases(sampler, line[distance], effort)

    last, judged = len(line) - 1, 0
    distances = [min(2**power, last) for power in range(last.bit_length() + 1)] if last else []
    for distance in dict.fromkeys(distances):
        if is_good(distance):
            return line[distance]
        judged = distance if _was_judged(sampler, line[distance]) else judged
    # The model may be too new for all beyond some point, and was perhaps right at first.
    beyond = min((distance for distance in distances if distance > judged), default=judged)
    while beyond - judged > 1:
        middle = (judged + beyond) // 2
        if is_good(middle):
            return line[middle]
        judged, beyond = (
            (middle, beyond) if _was_judged(sampler, line[middle]) else (judged, middle)
        )
    return None


def step_back(
    observer: Observer,
    bad: str,
    cases: Sequence[Case],
    expected: Sequence[Observation | None],
    repeat: int | None,
) -> str | Bisection:
    """A good revision, or the result that says why there is none."""
    usual, name, sampler = observer.descriptions[0], short(bad), Sampler(observer, cases)
    sampler.state(_RIGHT, [it if it and it.ok else Observation(Outcome.OK) for it in expected])
    effort = Effort(1, repeat or usual.runs, math.inf if repeat else usual.seconds, most_pairs=0)
    wrong = _wrong_cases(sampler, bad, effort)
    coverage = Coverage(sampler, None, bad)
    wrong.intersection_update(coverage.watched)
    case = min(wrong, default=0)
    seen, runs = sampler.samples[bad][case][-1], int(sampler.runs(bad, case))
    if all(each.outcome in NOT_RUN for each in sampler.first[bad].results):
        status, message = Status.UNTESTABLE, f"{name} cannot be tested: {seen.detail}"
    elif not wrong:
        status = Status.NO_CHANGE
        message = f"{name} is right in {counted(runs, 'run')}, so there is nothing to find."
        message += " For a fault that comes and goes, give --repeat N."
    elif hint := forgotten_specials(seen, expected[case]):
        status, message = Status.NEVER_RIGHT, f"{name} is not right, but {hint}."
    else:
        if runs == 1 and not repeat:  # a fault that shows at once needs no repeats
            effort = Effort(1, most_pairs=0)
        line = [bad, *observer.source.earlier(bad)]
        if good := _find(sampler, line, wrong, effort):
            return good
        status = Status.UNTESTABLE
        message = f"No revision that was tried could be judged ({seen.summary})."
        if judged := [it for it in line if it in sampler.first and _was_judged(sampler, it)]:
            status = Status.NEVER_RIGHT
            message = (
                f"It was never right, in {counted(len(judged), 'revision')} from {name} back to"
                f" {short(judged[-1])}, the oldest that could be judged."
            )
    shown = replace(sampler.first[bad], results=(seen,))
    columns = [Column(f"bad ({name})", shown, observer.source.describe(bad))]
    if right := expected[case]:
        columns.append(Column("expected", Probe((right,))))
    result = Bisection(status=status, message=message, cases=[cases[case]], endpoints=columns)
    for revision, probe in list(sampler.first.items())[1:]:
        behaviour, last = 0 if _was_judged(sampler, revision) else None, sampler.samples[revision]
        result.path.append(Step(revision, behaviour, last[case][-1].summary, probe.level))
    result.notes = coverage.gaps if wrong else [coverage.scope, *coverage.gaps]
    result.shown_at, result.proven = observer.clock(), not observer.is_lean
    return result
