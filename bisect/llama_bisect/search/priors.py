"""Guess which revision to test next. A guess changes the search's length, never its answer."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from itertools import accumulate, groupby

from llama_bisect.search.boundaries import Verdicts

TOKENIZER = re.compile(r"(src/)?(llama-vocab|unicode)[\w-]*\.|^llama\.cpp$")
CONVERTER = re.compile(r"convert[\w-]*\.py$|conversion/|gguf-py/gguf/")
_LIBRARY = re.compile(
    r"(src|include)/[^/]*$|ggml/(include|src)/(ggml|gguf)\.|(llama|ggml)[\w-]*\.(h|c|cpp)$"
)
_COMPILED = re.compile(r".*(\.(c|cc|cpp|cu|cuh|h|hpp|cmake|in)|CMakeLists\.txt)$")

# How likely a fault is among the commits that touch the tokenizer, the rest of the library,
# and any commit at all. The last share bounds a wrong guess: log2(1 / 0.05) extra steps.
_SHARES = (0.85, 0.10, 0.05)


def suspects(touched: Mapping[str, Sequence[str]], converting: bool) -> list[str]:
    """The revisions that touch the tokenizer's files."""
    return [
        revision
        for revision, paths in touched.items()
        if any(TOKENIZER.match(path) or (converting and CONVERTER.match(path)) for path in paths)
    ]


def weigh(
    revisions: Collection[str],
    touched: Mapping[str, Sequence[str]],
    likely: Collection[str],
    command: bool = False,
) -> dict[str, float]:
    """Each revision's chance of being the culprit, given the `likely` ones."""
    pattern = _COMPILED if command else _LIBRARY
    related = [revision for revision, paths in touched.items() if any(map(pattern.match, paths))]
    groups = (likely, related, revisions)
    weights: dict[str, float] = {}
    for share, group in zip(_SHARES, groups, strict=True):
        for revision in group:
            weights[revision] = weights.get(revision, 0) + share / len(group)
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
    runs = [
        list(run)
        for tested, run in groupby(range(len(gap)), lambda i: gap[i] in verdicts)
        if not tested
    ]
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
    return max(
        min(2, len(gap) - 2), math.ceil(-sum(chance * math.log2(chance) for chance in chances))
    )
