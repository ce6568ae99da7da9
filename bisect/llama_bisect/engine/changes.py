"""Describe what a search has found: the changes, the path that led to them, and the verdict."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from llama_bisect.aspects import FAILURE, Number, Weight
from llama_bisect.engine.judging import Judgement
from llama_bisect.engine.measuring import PairedRuns
from llama_bisect.engine.noisy import Found, measure_part
from llama_bisect.engine.sampler import Sampler, Symptom
from llama_bisect.inputs.metadata_diff import summarise
from llama_bisect.observations import NOT_RUN, Job, Observation
from llama_bisect.quoting import counted, listed, short
from llama_bisect.results import Change, Column, Effect, Example, Step, as_confidence, figure
from llama_bisect.search.boundaries import Boundary
from llama_build import Source

_MOST_NAMED = 3


def by_boundary(found: Sequence[Found]) -> dict[Boundary, list[Found]]:
    """The first of each is the one to show."""
    groups = defaultdict(list)
    for each in found:
        groups[each.boundary].append(each)
    return groups


def describe(
    sampler: Sampler, found: Sequence[Found], ends: Judgement, order: Sequence[str]
) -> dict[Boundary, Change]:
    """Oldest first."""
    groups = by_boundary(found)
    boundaries = sorted(groups, key=lambda boundary: order.index(boundary.after))
    return {boundary: _change(sampler, groups[boundary], ends) for boundary in boundaries}


def _change(sampler: Sampler, group: Sequence[Found], ends: Judgement) -> Change:
    first, source = group[0], sampler.observer.source
    boundary, across = first.boundary, first.across
    old, new = boundary.before[0], boundary.after
    candidates = [source.describe(revision) for revision in boundary.candidates]
    firsts = {sampler.cases[each.symptom.case].watch: each for each in reversed(group)}
    change = Change(
        **vars(_example(sampler, first)),
        more_examples=[_example(sampler, each) for each in firsts.values() if each is not first],
        revision=candidates[0] if boundary.proven else None,
        previous=source.describe(old),
        candidates=candidates,
        level=sampler.first[across.new if across else new].level or sampler.first[old].level,
        aspects=list(dict.fromkeys(sampler.name_of(each.symptom) for each in group)),
        weight=min(ends.weight(each.symptom) for each in group),
        is_a_cause=any(each.is_cause for each in group),
        changed_cases=sorted({each.symptom.case for each in group}),
        confidence=first.confidence,
        effects=effects(across, ends) if across else [],
        share=first.share if across else None,
    )
    if sampler.observer.oracle_of(change.case).settings.convert and not first.shortfall:
        _tell_the_side(sampler, first, change)
    return change


def _example(sampler: Sampler, found: Found) -> Example:
    """Where runs vary, each side's shows what that side does more often than the other."""
    case, boundary, runs = found.symptom.case, found.boundary, found.across

    def side(is_after: bool) -> Observation:
        if not runs:
            return sampler.typical(boundary.after if is_after else boundary.before[0], case)
        has_the_event = (runs.size > 0) == is_after
        samples = sampler.samples[runs.new if is_after else runs.old][case]
        values = [runs.quantity.of({case: seen}) for seen in samples]
        fits = [it == has_the_event if runs.quantity.is_rate else it is not None for it in values]
        return samples[fits.index(max(fits))]

    return Example(sampler.cases[case], side(is_after=False), side(is_after=True))


def effects(runs: PairedRuns, ends: Judgement) -> list[Effect]:
    """For a number, the other rows of its table follow, as the same pairs show them."""
    others = [each.quantity for key, each in ends.measured.items() if key != runs.quantity.symptom]
    rows = [replace(runs, quantity=row) for row in others if not row.is_rate]
    return [each.effect for each in [runs, *rows * (not runs.quantity.is_rate)] if each.values]


def has_the_change(sampler: Sampler, found: Found, job: Job) -> bool:
    """Whether a tree that is no revision behaves as the later side of a change does."""
    name, (case, aspect) = f"trial {len(sampler.jobs) + 1}", found.symptom
    sampler.jobs[name] = job
    sampler.add([name], [case])
    seen = sampler.typical(name, case)
    if seen.outcome in NOT_RUN:
        return False
    if found.across:
        runs = measure_part(sampler, found.across.old, name, found.across)
        return runs.is_established and runs.size / found.across.size > 0.5
    example = _example(sampler, found)
    if not seen.agrees(example.before, aspect) or not seen.agrees(example.after, aspect):
        return bool(seen.agrees(example.after, aspect))
    old, own, new = (each.values[aspect] for each in (example.before, seen, example.after))
    return aspect.distance(own, new) < aspect.distance(own, old)


def _tell_the_side(sampler: Sampler, found: Found, change: Change) -> None:
    """Cross each side's library with the other's converter."""
    old, new = found.boundary.before[0], found.boundary.after
    before, after = sampler.first[old].model, sampler.first[new].model
    if before and after:
        if before.key == after.key:
            return
        change.vocabulary_changes = summarise(before.metadata(), after.metadata())
    by_library = has_the_change(sampler, found, Job(new, converter_from=old))
    by_converter = has_the_change(sampler, found, Job(old, converter_from=new))
    if by_library == by_converter:
        change.side = "both"
    elif by_converter:
        change.side = "converter"


def naming(source: Source, cause: Found, others: int) -> str:
    boundary, role = cause.boundary, "fix" if cause.is_fix else "first bad revision"
    old, new, count = boundary.before[0], boundary.after, len(boundary.candidates)
    if cause.shortfall:
        among = counted(count, "revision")
        message = f"The {role} is in {short(old)}..{short(new)} ({among}): {cause.shortfall}."
    elif boundary.proven:
        message = f"The {role} is {short(new)}."
    elif count > 1:
        message = f"The {role} is one of {count}: revisions that cannot be judged hide which."
    else:
        message = (
            f"The change arrives with {short(new)}, but not all of its parents were seen with the"
            " old behaviour, so it may not be to blame."
        )
    commits = source.commits_between(old, new)
    if commits and commits > 1:
        message += f" The cause is among the {commits} commits after {old}."
    elif commits is None and source.describe(new).upstream:
        message += f" The cause is among the llama.cpp commits after {old}."
    if cause.across:
        message += f" The confidence is {as_confidence(cause.confidence)}."
    return f"{message} The search met {counted(others, 'other change')}." if others else message


def naming_several(sampler: Sampler, causes: Sequence[Found]) -> str:
    places = defaultdict(list)
    for cause in causes:
        place = "at" if cause.boundary.proven else "at or before"
        places[f"{place} {short(cause.boundary.after)}"].append(sampler.name_of(cause.symptom))
    each = [
        f"{listed([*dict.fromkeys(names)], _MOST_NAMED)} changed {place}"
        for place, names in places.items()
    ]
    return f"There is more than one cause: {'; '.join(each)}."


def skipped_for_failing(path: Sequence[Step]) -> list[str]:
    """A note for each way in which revisions could not be judged."""
    groups = defaultdict(list)
    for step in path:
        if step.behaviour is None and step.seen:
            groups[step.seen.failure].append(step)
    notes = []
    for failure, (first, *others) in groups.items():
        who = short(first.revision) + (f" and {len(others)} more" if others else "")
        why = ", for a failure that neither endpoint has" if failure else ""
        advice = f"; to find where that began, give --bad {short(first.revision)}" * bool(failure)
        notes.append(f"{who} could not be judged{why} ({first.summary}){advice}")
    return notes


def hidden_by_a_failure(sampler: Sampler, cause: Found, good: str) -> list[str]:
    """A note if the last revision that works is not like the good one. Nothing else shows that."""
    (case, aspect), last = cause.symptom, cause.boundary.before[0]
    if aspect != FAILURE or cause.is_fix or cause.shortfall:
        return []
    first, later = sampler.typical(good, case), sampler.typical(last, case)
    names = [
        it.name
        for it in first.aspects
        if it.weight == Weight.SUBSTANCE and not isinstance(it, Number)
        if Symptom(case, it) not in sampler.varying and first.agrees(later, it) is False
    ]
    if not names or later.failure:
        return []
    return [
        f"{short(last)} does not fail, but it differs from {short(good)} in"
        f" {listed(names, _MOST_NAMED)}; to find where that began, give --bad {short(last)}"
    ]


def two_answers(sampler: Sampler, case: int) -> list[Column]:
    """Of the first revision that has answered a case differently twice."""
    for symptom, names in sampler.varying.items():
        for name in filter(names.__contains__, sampler.first if symptom.case == case else ()):
            usual = sampler.typical(name, case)
            samples = sampler.samples[name][case]
            other = next(seen for seen in samples if usual.agrees(seen, symptom.aspect) is False)
            return [
                Column(f"{short(name)}, {when}", replace(sampler.first[name], results=(seen,)))
                for when, seen in (("once", usual), ("again", other))
            ]
    return []


def path_of_runs(
    sampler: Sampler, ends: PairedRuns, steps_behind: Mapping[str, int | None]
) -> list[Step]:
    """Revisions with as many steps behind them behave alike. None is one that was skipped."""
    quantity, case, effect = ends.quantity, ends.quantity.symptom.case, ends.effect
    numbers = {} if quantity.is_rate else _without_drift(sampler, ends)
    behaviours: dict[int, int] = {}
    path = []
    for name, steps in steps_behind.items():
        first, *repeats = sampler.samples[name].get(case) or sampler.first[name].results[:1]
        events = (quantity.of({case: seen}) for seen in repeats if quantity.is_rate)
        samples = tuple(value for value in numbers.get(name, events) if value is not None)
        behaviour, summary, runs = None, first.summary, counted(len(samples), "run")
        if steps is not None:
            behaviour = behaviours.setdefault(steps, len(behaviours))
        if steps is None or not samples:
            samples = ()
        elif quantity.is_rate:
            summary = f"{effect.quantity} in {sum(samples):.0f} of {runs}"
        else:
            middle = f"{figure(quantity.middle(samples))} {effect.unit}".strip()
            summary = f"{effect.quantity}: median {middle} of {runs}"
        path.append(Step(name, behaviour, summary, sampler.first[name].level, samples=samples))
    return path


def _without_drift(sampler: Sampler, ends: PairedRuns) -> dict[str, list[float]]:
    """Each run's number as it would have been, had its partner run been a typical one."""
    quantity = ends.quantity
    links = [PairedRuns(*names, quantity, pairs, 0) for names, pairs in sampler.pairs.items()]
    links = sorted((link for link in links if link.values), key=lambda link: -len(link.values))
    typical = {ends.old: ends.effect.before}
    while link := next((it for it in links if (it.old in typical) != (it.new in typical)), None):
        if link.old in typical:
            typical[link.new] = quantity.moved(typical[link.old], link.size)
        else:
            typical[link.old] = quantity.moved(typical[link.new], -link.size)
    samples = defaultdict(list)
    for link in links:
        for difference in link.differences if link.old in typical else ():
            samples[link.new].append(quantity.moved(typical[link.old], difference))
            samples[link.old].append(quantity.moved(typical[link.new], -difference))
    return samples
