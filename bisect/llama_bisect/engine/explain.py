"""Narrow a change down to a small input and the hunks that cause it."""

import logging
from collections.abc import Callable, Hashable
from dataclasses import replace

from llama_bisect.engine.verdicts import Judge, behaviour
from llama_bisect.inputs.cases import Case
from llama_bisect.lab import Lab
from llama_bisect.observations import Observation, Outcome
from llama_bisect.results import Change, Explanation
from llama_bisect.search.shrink import shrink_set, shrink_texts
from llama_build import Level
from llama_build.hunks import Difference, Hunk

logger = logging.getLogger(__name__)


def _key_for(change: Change) -> Callable[[Observation], Hashable]:
    """The coarsest way of comparing that tells the two sides apart."""
    keys = [behaviour, Judge(aspect="pieces").key, Judge(aspect="decoded").key]
    return next((key for key in keys if key(change.before) != key(change.after)), behaviour)


def smallest_input(lab: Lab, change: Change) -> tuple[Case, Observation, Observation]:
    """A short text on which the two sides still differ in the same way, and what each does."""
    outcomes = (change.before.outcome, change.after.outcome)
    if lab.command or Outcome.TIMEOUT in outcomes:  # each trial would wait for the time-out
        return change.case, change.before, change.after
    key, sides = _key_for(change), [change.previous.id, change.candidates[-1].id]
    seen = {change.case.text: (change.before, change.after)}

    def shows(trials: list[tuple[int, bytes]]) -> list[bool]:
        cases = [replace(change.case, text=text) for _, text in trials]
        old, new = lab.host.each(
            lambda side: lab.probe(side, cases, full=change.level == Level.FULL), sides
        )
        pairs = list(zip(old.results, new.results, strict=True))
        seen.update(zip((text for _, text in trials), pairs, strict=True))
        return [(a.outcome, b.outcome) == outcomes and key(a) != key(b) for a, b in pairs]

    [text] = shrink_texts([change.case.text], shows)
    return replace(change.case, text=text, ids=None, origin=()), *seen[text]


def explain_change(lab: Lab, change: Change, budget: int) -> Explanation:
    """Try subsets of the culprit's hunks on its parent, at most `budget` of them."""
    logger.info("Shrinking the input")
    case, before, after = smallest_input(lab, change)
    difference = Difference(lab.tree(change.previous.id), lab.tree(change.candidates[-1].id))
    key, trials = _key_for(change), 0

    def shows(hunks: list[Hunk]) -> bool:
        nonlocal trials
        trials += 1
        if trials > budget:
            return False
        logger.info("Trying %d of %d hunks", len(hunks), len(difference.hunks))
        probe = lab.probe(difference.apply(hunks), [change.case], full=change.level == Level.FULL)
        return key(probe.results[0]) == key(change.after)

    hunks = shrink_set(difference.hunks, shows)
    return Explanation(case, before, after, hunks, len(difference.hunks), complete=trials <= budget)
