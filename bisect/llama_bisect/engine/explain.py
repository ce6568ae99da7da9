"""Narrow a change down to a small input and the hunks that cause it."""

import logging
from dataclasses import replace

from llama_bisect.engine.search import Search
from llama_bisect.inputs.cases import Case
from llama_bisect.jobs import Job
from llama_bisect.observations import Observation, Outcome
from llama_bisect.results import Change, Explanation
from llama_bisect.search.shrink import shrink_set, shrink_texts
from llama_build import Level
from llama_build.hunks import Difference, Hunk

logger = logging.getLogger(__name__)


def _sides(change: Change) -> list[str]:
    return [change.previous.id, change.candidates[-1].id]


def smallest_input(search: Search, change: Change) -> tuple[Case, Observation, Observation]:
    """A short text on which the two sides still differ in the same way, and what each does."""
    outcomes = (change.before.outcome, change.after.outcome)
    is_dear = Outcome.TIMEOUT in outcomes or not search.observer.oracle.cases_are_cheap
    if not search.cases or is_dear:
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
    trials = 0

    def shows(hunks: list[Hunk]) -> bool:
        nonlocal trials
        trials += 1
        if trials > budget:
            return False
        logger.info("Trying %d of %d hunks", len(hunks), len(difference.hunks))
        job = Job(difference.apply(hunks), search.cases, change.level == Level.FULL)
        return key(observer.observe(job).results[0]) == key(change.after)

    hunks = shrink_set(difference.hunks, shows)
    complete = trials <= budget
    return Explanation(case, before, after, hunks, len(difference.hunks), complete, departure)
