"""Make a result of what a search under noise has found."""

from collections.abc import Mapping, Sequence
from threading import Lock

from llama_bisect.effects import as_confidence, figure
from llama_bisect.engine.contrast import Contrast
from llama_bisect.engine.drift import without_drift
from llama_bisect.engine.gauges import Gauge, Number
from llama_bisect.engine.regression import Regression, verdict
from llama_bisect.engine.sampler import Sampler
from llama_bisect.engine.steps import Found, Steps
from llama_bisect.observations import Observation
from llama_bisect.quoting import counted, short
from llama_bisect.results import Bisection, Change, Status, Step
from llama_bisect.search.boundaries import descendants


def conclude(
    question: Regression, sampler: Sampler, whole: Contrast, steps: Steps, result: Bisection
) -> None:
    source = sampler.observer.source
    found, culprit = steps.find()
    result.is_fix = whole.new == question.ends[0]

    parents = source.history(whole.old, whole.new).parents
    past = [descendants(parents, step.boundary.after) for step in found]
    stages = {name: sum(name in later for later in past) for name in sampler.first}
    record_path(result, sampler, whole.followed.gauge, stages)
    result.order = [name for name in (whole.old, *parents) if name in sampler.first]

    result.changes = [_describe(sampler, steps, step, whole, result) for step in found]
    result.culprit = result.changes[found.index(culprit)]
    result.status = Status.FOUND if culprit.boundary.proven else Status.RANGE
    if culprit.shortfall:
        role = "fix" if result.is_fix else "cause"
        among = counted(len(culprit.boundary.candidates), "revision")
        place = f"{short(culprit.boundary.before[0])}..{short(culprit.boundary.after)}"
        result.message = f"The {role} is in {place} ({among}): {culprit.shortfall}."
    else:
        result.message = verdict(source, culprit.boundary, result.is_fix)
    result.message += f" The confidence is {as_confidence(culprit.confidence)}."
    if len(found) > 1:
        result.message += f" The difference comes in {len(found)} steps."
    if question.budget is not None:
        result.notes.append("--explain needs answers that do not vary, so no hunk was sought")


def _typical(gauge: Gauge, runs: list[Observation], has_the_event: bool) -> Observation:
    def is_typical(seen: Observation) -> bool:
        value = gauge.value(seen)
        return value == has_the_event if gauge.is_rate else value is not None

    return max(runs, key=is_typical)


def _describe(
    sampler: Sampler, steps: Steps, step: Found, whole: Contrast, result: Bisection
) -> Change:
    observer, boundary, across = sampler.observer, step.boundary, step.contrast
    candidates = [observer.source.describe(revision) for revision in boundary.candidates]
    before, after = sampler.first[across.old], sampler.first[across.new]
    change = Change(
        revision=candidates[0] if boundary.proven else None,
        previous=observer.source.describe(boundary.before[0]),
        candidates=candidates,
        case=result.cases[0],
        before=_typical(across.followed.gauge, sampler.runs[across.old], step.size < 0),
        after=_typical(across.followed.gauge, sampler.runs[across.new], step.size > 0),
        level=after.level,
        changed_cases=[0],
        confidence=step.confidence,
        effects=across.effects,
        share=step.size / whole.followed.size,
    )
    one_at_a_time = Lock()

    def is_new(library: str, converter: str) -> bool:
        with one_at_a_time:
            return steps.is_new(step, sampler.crossed(library, converter))

    observer.oracle.add_details(change, before, after, is_new)
    return change


def record_path(
    result: Bisection, sampler: Sampler, gauge: Gauge, stages: Mapping[str, int]
) -> None:
    """Revisions of one stage have the same steps behind them."""
    behaviours: dict[int, int] = {}
    values: Mapping[str, Sequence[float | None]]
    if isinstance(gauge, Number):
        values = without_drift(sampler, gauge, next(iter(sampler.first)))
    else:
        values = {name: list(map(gauge.value, runs)) for name, runs in sampler.runs.items()}
    for revision, probe in sampler.first.items():
        samples = tuple(value for value in values.get(revision, ()) if value is not None)
        behaviour, summary = None, probe.results[0].summary
        if samples and result.effects and revision not in sampler.skipped:
            behaviour = behaviours.setdefault(stages[revision], len(behaviours))
            quantity, runs = result.effects[0].quantity, counted(len(samples), "run")
            middle = f"{figure(gauge.middle(samples))} {result.effects[0].unit}".strip()
            if gauge.is_rate:
                summary = f"{quantity} in {sum(samples):.0f} of {runs}"
            else:
                summary = f"{quantity}: median {middle} of {runs}"
        else:
            samples = ()
        result.path.append(Step(revision, behaviour, summary, probe.level, samples=samples))
