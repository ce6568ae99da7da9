"""Do two revisions differ? Judged from pairs of runs, each in a random order.

If they are alike, either is as likely to come out higher, whatever the machine does meanwhile. The
tests are sequential: they hold however often they are consulted while pairs come in.
"""

import math
from collections.abc import Sequence
from itertools import takewhile

RUNS_FOR_A_RARE_FAULT = 135
"""So many runs miss a fault that shows in one run of twenty less than once in a thousand times."""


def log_chance(hits: int, misses: int) -> float:
    """Of one sequence of them, at an unknown rate with Jeffreys' prior, Beta(0.5, 0.5)."""
    beta = math.lgamma(hits + 0.5) + math.lgamma(misses + 0.5) - math.lgamma(hits + misses + 1)
    return beta - math.log(math.pi)


def _log_odds(higher: int, lower: int) -> float:
    return log_chance(higher, lower) - (higher + lower) * math.log(0.5)


def doubt(differences: Sequence[float]) -> float:
    """Two revisions that are alike ever bring this down to `x` with a chance of at most `x`."""
    higher = sum(difference > 0 for difference in differences)
    lower = sum(difference < 0 for difference in differences)
    return math.exp(-_log_odds(higher, lower))


def doubt_if_shuffled(old: Sequence[float], new: Sequence[float]) -> float:
    """The same for a number of runs that was fixed beforehand, all made in one random order.

    If the two are alike, each way of dealing the values out to them is as likely as any other. Only
    two ways keep them wholly apart.
    """
    are_apart = max(old) < min(new) or max(new) < min(old)
    return 2 / math.comb(len(old) + len(new), len(old)) if are_apart else 1


def median_interval(values: Sequence[float], allowed_doubt: float) -> tuple[float, float]:
    """The medians that the same test cannot rule out."""
    ordered, count = sorted(values), len(values)

    def is_ruled_out(below: int) -> bool:
        return _log_odds(below, count - below) >= -math.log(allowed_doubt)

    cut = len(list(takewhile(is_ruled_out, range(count // 2))))
    return (ordered[cut - 1], ordered[-cut]) if cut else (-math.inf, math.inf)
