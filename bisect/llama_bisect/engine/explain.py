"""Narrow a change down to a small input, the flags that it needs, and the hunks that cause it."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from llama_bisect.engine.changes import has_the_change
from llama_bisect.engine.noisy import Found
from llama_bisect.engine.sampler import Sampler
from llama_bisect.engine.workarounds import Trials
from llama_bisect.inputs.cases import Kind
from llama_bisect.observations import Job, Outcome
from llama_bisect.results import Change, Example, Explanation
from llama_bisect.search.shrink import shrink_set, shrink_texts
from llama_build import upstream
from llama_build.hunks import Difference, Hunk

logger = logging.getLogger(__name__)


def smallest_input(sampler: Sampler, found: Found, change: Change) -> Example:
    """A short text on which the two sides still differ in the same way, and what each does."""
    observer, outcomes = sampler.observer, (change.before.outcome, change.after.outcome)
    is_dear = Outcome.TIMEOUT in outcomes or not observer.oracle_of(change.case).cases_are_cheap
    if is_dear or found.across or change.case.kind != Kind.TEXT:
        return Example(change.case, change.before, change.after)
    sides, aspect = (found.boundary.before[0], found.boundary.after), found.symptom.aspect
    seen = {change.case.text: (change.before, change.after)}

    def shows(trials: list[tuple[int, bytes]]) -> list[bool]:
        texts = [text for _, text in trials]
        cases = [replace(change.case, text=text) for text in texts]
        old, new = observer.observe_all(Job(side, cases) for side in sides)
        pairs = list(zip(old.results, new.results, strict=True))
        seen.update(zip(texts, pairs, strict=True))
        return [
            (a.outcome, b.outcome) == outcomes and a.agrees(b, aspect) is False for a, b in pairs
        ]

    [text] = shrink_texts([change.case.text], shows)
    return Example(replace(change.case, text=text, ids=None, origin=()), *seen[text])


def explain(causes: Sequence[tuple[Sampler, Found]], change: Change, budget: int) -> Explanation:
    """`causes` is the same change as each kind of build showed it, the cheapest first.

    Hunks are sought on the cheapest builds, and count only once the last kind bears them out.
    """
    (sampler, found), observer = causes[-1], causes[-1][0].observer
    logger.info("Explaining the change")
    oracle, trials = observer.oracle_of(change.case), Trials(sampler, found)
    departure = oracle.departure(change.before, change.after)
    result = Explanation(**vars(smallest_input(sampler, found, change)), departure=departure)
    result.needs, result.cured_by = trials.needed_flags(), trials.cures()
    result.line = "" if result.needs is None else oracle.line_with(result.needs)
    if not observer.provider.has_sources:
        return result
    sides = found.boundary.before[0], found.boundary.after
    difference = Difference(*(observer.provider.tree(Job(side)) for side in sides))
    for cause in causes:
        hunks, rest, complete = _shrink(*cause, difference, budget)
        is_proven = cause is causes[-1] or len(hunks) == len(difference.hunks)
        if is_proven or has_the_change(sampler, found, Job(difference.apply([*rest, *hunks]))):
            break
    return replace(result, hunks=hunks, total_hunks=len(difference.hunks), complete=complete)


def _shrink(
    sampler: Sampler, found: Found, difference: Difference, budget: int
) -> tuple[list[Hunk], list[Hunk], bool]:
    """The hunks that cause it, those that every trial got, and whether the budget sufficed."""
    suspects, rest = _by_relevance(sampler, found, difference)
    trials = 0

    def suffice(hunks: list[Hunk]) -> bool:
        return has_the_change(sampler, found, Job(difference.apply([*rest, *hunks])))

    def suffice_within_the_budget(hunks: list[Hunk]) -> bool:
        nonlocal trials
        trials += 1
        if trials <= budget:
            logger.info("Trying %d of %d hunks", len(hunks), len(suspects))
        return trials <= budget and suffice(hunks)

    if not suspects or (rest and suffice([])):  # a script reads what no compiler does
        suspects, rest = difference.hunks, []
    return shrink_set(suspects, suffice_within_the_budget), rest, trials <= budget


def _by_relevance(
    sampler: Sampler, found: Found, difference: Difference
) -> tuple[list[Hunk], list[Hunk]]:
    """The hunks that can be the cause, and those that every trial gets: CMake may list them."""
    observer, case = sampler.observer, sampler.cases[found.symptom.case]
    jobs = [Job(side, [case]) for side in (found.boundary.before[0], found.boundary.after)]
    if len(builds := list(filter(None, map(observer.build, jobs)))) < len(jobs):
        return difference.hunks, []  # one side does not convert, and so was never built
    sources, oracle = [build.sources for build in builds], observer.oracle_of(case)
    with_programs = bool(oracle.needs(jobs[0]).programs)

    def matters(path: str) -> bool:
        if oracle.settings.convert and upstream.CONVERTER.match(path):
            return True
        if None in sources or upstream.CMAKE.match(path):
            return upstream.may_be_built(path, oracle.settings.backend, with_programs)
        return any(path in each for each in sources if each)

    suspects = [hunk for hunk in difference.hunks if matters(hunk.path)]
    rest = [hunk for hunk in difference.hunks if not matters(hunk.path)]
    return suspects, [hunk for hunk in rest if not difference.removes(hunk)]
