"""Guess which revision to test next. A guess changes the search's length, never its answer."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from itertools import accumulate, groupby

from llama_bisect.search.boundaries import Verdicts

# How likely a fault is among the likely commits, the related ones, and any commit at all. The
# last share bounds a wrong guess: log2(1 / 0.05) extra steps.
_SHARES = (0.85, 0.10, 0.05)


def touching(touched: Mapping[str, Sequence[str]], patterns: Sequence[re.Pattern[str]]) -> set[str]:
    """The revisions that change a path which one of the patterns matches."""
    return {
        revision
        for revision, paths in touched.items()
        if any(pattern.match(path) for pattern in patterns for path in paths)
    }


def weigh(
    revisions: Collection[str], likely: Collection[str], related: Collection[str]
) -> dict[str, float]:
    """Each revision's chance of being the culprit."""
    weights = dict.fromkeys(revisions, 0.0)
    for share, group in zip(_SHARES, (likely, related, revisions), strict=True):
        for revision in group:
            weights[revision] += share / len(group)
    return weights


def choose(
    gap: Sequence[str],
    verdicts: Verdicts,
    weights: Mapping[str, float],
    built: Collection[str],
    count: int = 1,
) -> list[str]:
    """Up to `count` untested revisions that split the gap's likelihood evenly."""
    # Testing gap[i] tells whether the culprit is among gap[1..i].
    below = [0.0, *accumulate(weights[revision] for revision in gap[1:])]
    stretches = groupby(range(len(gap)), lambda index: gap[index] in verdicts)
    runs = [list(run) for is_tested, run in stretches if not is_tested]
    # Revisions that do not build come in stretches: take the middle of the largest unknown run.
    run = max(runs, key=lambda run: below[run[-1] + 1] - below[run[0] - 1])
    low, high = below[run[0] - 1], below[run[-1] + 1]
    options = [i for i in run if gap[i] in built] or run
    targets = (low + (high - low) * (k + 1) / (count + 1) for k in range(count))
    picks = (min(options, key=lambda i: abs(below[i] - target)) for target in targets)
    return [gap[i] for i in dict.fromkeys(picks)]


def steps_left(gap: Sequence[str], weights: Mapping[str, float]) -> int:
    """Expected tests: the entropy of where the culprit is, or a commit and its parent."""
    total = sum(weights[revision] for revision in gap[1:])
    chances = [weights[revision] / total for revision in gap[1:]]
    entropy = -sum(chance * math.log2(chance) for chance in chances)
    return max(min(2, len(gap) - 2), math.ceil(entropy))
