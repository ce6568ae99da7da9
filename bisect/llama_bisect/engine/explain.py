"""Narrow a change down to a small input and the hunks that cause it."""

import logging
from dataclasses import replace

from llama_bisect.engine.search import Search
from llama_bisect.inputs.cases import Case, Kind
from llama_bisect.jobs import Job
from llama_bisect.observations import Observation, Outcome
from llama_bisect.results import Change, Explanation
from llama_bisect.search.shrink import shrink_set, shrink_texts
from llama_build import Level, upstream
from llama_build.hunks import Difference, Hunk

logger = logging.getLogger(__name__)


def _sides(change: Change) -> list[str]:
    return [change.previous.id, change.candidates[-1].id]


def smallest_input(search: Search, change: Change) -> tuple[Case, Observation, Observation]:
    """A short text on which the two sides still differ in the same way, and what each does."""
    outcomes = (change.before.outcome, change.after.outcome)
    is_dear = Outcome.TIMEOUT in outcomes or not search.observer.oracle.cases_are_cheap
    if not search.cases or is_dear or change.case.kind != Kind.TEXT:
        return change.case, change.before, change.after
    key, full = search.criterion.aspect.key, change.level == Level.FULL
    seen = {change.case.text: (change.before, change.after)}

    def shows(trials: list[tuple[int, bytes]]) -> list[bool]:
        texts = [text for _, text in trials]
        cases = [replace(change.case, text=text) for text in texts]
        old, new = search.observer.observe_all(Job(side, cases, full) for side in _sides(change))
        pairs = list(zip(old.results, new.results, strict=True))
        seen.update(zip(texts, pairs, strict=True))
        return [(a.outcome, b.outcome) == outcomes and key(a) != key(b) for a, b in pairs]

    [text] = shrink_texts([change.case.text], shows)
    return replace(change.case, text=text, ids=None, origin=()), *seen[text]


def explain(search: Search, change: Change, budget: int) -> Explanation:
    """Try subsets of the culprit's hunks on its parent, at most `budget` of them."""
    observer, key = search.observer, search.criterion.aspect.key
    logger.info("Explaining the change")
    case, before, after = smallest_input(search, change)
    departure = observer.oracle.departure(change)
    if not observer.provider.has_sources:
        return Explanation(case, before, after, [], 0, complete=True, departure=departure)
    difference = Difference(*(observer.provider.tree(Job(side)) for side in _sides(change)))
    suspects, rest = _by_relevance(search, change, difference)
    trials = 0

    def has_the_change(hunks: list[Hunk]) -> bool:
        job = Job(difference.apply([*rest, *hunks]), search.cases, change.level == Level.FULL)
        return key(observer.observe(job).results[0]) == key(change.after)

    def shows(hunks: list[Hunk]) -> bool:
        nonlocal trials
        trials += 1
        if trials > budget:
            return False
        logger.info("Trying %d of %d hunks", len(hunks), len(suspects))
        return has_the_change(hunks)

    if not suspects or (rest and has_the_change([])):  # a script reads what no compiler does
        suspects, rest = difference.hunks, []
    hunks = shrink_set(suspects, shows)
    complete = trials <= budget
    return Explanation(case, before, after, hunks, len(difference.hunks), complete, departure)


def _by_relevance(
    search: Search, change: Change, difference: Difference
) -> tuple[list[Hunk], list[Hunk]]:
    """The hunks that can be the cause, and those that every trial gets: CMake may list them."""
    observer = search.observer
    jobs = [Job(side, search.cases, change.level == Level.FULL) for side in _sides(change)]
    levels = [level for side in _sides(change) if (level := search.probes[side].level)]
    if len(levels) < len(jobs):  # one side does not convert, and so was never built
        return difference.hunks, []
    needs = list(map(observer.needs, jobs))
    sources = [build.sources for build in map(observer.provider.build, jobs, needs, levels)]
    settings = observer.oracle.settings

    def matters(path: str) -> bool:
        if settings.convert and upstream.CONVERTER.match(path):
            return True
        if None in sources or upstream.CMAKE.match(path):
            return upstream.may_be_built(path, settings.backend, bool(needs[0].programs))
        return any(path in each for each in sources if each)

    suspects = [hunk for hunk in difference.hunks if matters(hunk.path)]
    rest = [hunk for hunk in difference.hunks if not matters(hunk.path)]
    return suspects, [hunk for hunk in rest if not difference.removes(hunk)]
