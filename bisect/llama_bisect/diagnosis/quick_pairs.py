"""A first look at the endpoints' speed and memory, to tell whether they are worth a search."""

import math

from llama_bisect.aspects import Number
from llama_bisect.diagnosis.costs import LEAST_CHANGE
from llama_bisect.engine.measuring import LEAST_SHARE, PairedRuns, quantity_for
from llama_bisect.engine.sampler import Sampler, Symptom
from llama_bisect.results import figure

_MOST_PAIRS = 4


def quick_pairs(sampler: Sampler, good: str, bad: str, case: int, only: str) -> list[PairedRuns]:
    """For each number, or `only` one. The pairs end with the first in which nothing is worse."""
    old, new = sampler.typical(good, case), sampler.typical(bad, case)
    numbers = [it for it in old.aspects if isinstance(it, Number) and it in new.values]
    numbers = [it for it in numbers if not only or it.name == only]
    pairs = [({case: old}, {case: new})]
    while True:
        pairs = [*pairs, sampler.pair(good, bad, [case])]
        quantities = (quantity_for(sampler, Symptom(case, it), good, bad) for it in numbers)
        every = [PairedRuns(good, bad, quantity, pairs, 1) for quantity in quantities if quantity]
        if len(pairs) == _MOST_PAIRS or all(it.is_a_gain or not it.is_large for it in every):
            return every


def standing_of(runs: PairedRuns) -> str:
    if not runs.is_large:
        return "same"
    if runs.is_a_gain:  # it gets only two pairs, so one slow run must not be enough
        least = min(it / runs.size for it in runs.differences) * abs(runs.size)
        return "better" if least > runs.quantity.least_change else "same"
    return "differs" if all(it / runs.size > 0 for it in runs.differences) else "same"


def outgrows(runs: PairedRuns, other: PairedRuns) -> bool:
    """Whether it shows a growth of which a search of the other would miss a part."""
    growth, others = (it.effect.after - it.effect.before for it in (runs, other))
    if standing_of(other) != "differs":
        return standing_of(runs) == "differs" or growth > others
    return standing_of(runs) == "differs" and growth > others * (1 + LEAST_SHARE)


def in_words(runs: PairedRuns) -> str:
    """A loss that does not count comes with the reason."""
    effect, quantity = runs.effect, runs.quantity
    words = f"{effect.quantity} {figure(effect.before)} → {figure(effect.after)} {effect.unit}"
    if standing_of(runs) != "same" or runs.is_a_gain or abs(runs.size) <= LEAST_CHANGE:
        return words
    if runs.is_large:
        return f"{words}, but not in every pair of runs"
    limit = quantity.moved(effect.before, math.copysign(quantity.least_change, runs.size))
    return f"{words}, and only beyond {figure(limit)} does it count"
