"""Guess the culprit cheaply, by grafting candidates' tokenizer files onto a tree that is built.

A graft recompiles one or two units instead of twenty. It is not a revision, so what it does is
only ever a hint about which revisions to build.
"""

import logging
import re
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

from llama_bisect.lab import Lab
from llama_build import Tree, Untestable
from llama_build.convert.converter import CONVERTER_FILES

logger = logging.getLogger(__name__)

_GRAFTED = re.compile(r"src/(llama-vocab|unicode)[\w-]*\.")
_WORTHWHILE = 4  # with fewer suspects, building them is as quick
_MOST_AT_ONCE = 7


@dataclass(frozen=True)
class Hint:
    culprit: str | None
    """None if the tokenizer's files do not seem to be the cause."""


def guess(
    lab: Lab, gap: Sequence[str], suspects: Sequence[str], judge: Callable[[Tree], Hashable | None]
) -> Hint | None:
    """Bisect the gap's `suspects` by grafts onto its start. None if grafts cannot tell."""
    if len(suspects) < _WORTHWHILE:
        return None

    def is_grafted(path: str) -> object:
        return _GRAFTED.match(path) or (lab.convert and CONVERTER_FILES.match(path))

    stock = lab.tree(gap[0])
    if not lab.convert and not any(map(_GRAFTED.match, stock.files)):
        return None  # all was in one file then

    def verdict(revision: str) -> Hashable | None:
        try:
            scion = lab.tree(revision)
        except Untestable:
            return None
        paths = filter(is_grafted, stock.differences(scion))
        return judge(stock.changed({path: scion.files.get(path) for path in paths}))

    logger.info("Guessing among %d likely commits, by grafts", len(suspects))
    old, last = lab.host.each(verdict, [gap[0], suspects[-1]])
    if last is None:
        return None
    if last == old:
        return Hint(None)
    low, high = -1, len(suspects) - 1
    while high - low > 1:
        parts = min(lab.host.jobs, _MOST_AT_ONCE) + 1
        picks = sorted({low + (high - low) * k // parts for k in range(1, parts)} - {low})
        for index, found in zip(
            picks, lab.host.each(verdict, [suspects[i] for i in picks]), strict=True
        ):
            if found is None:
                return None
            if found != old:
                high = index
                break
            low = index
    return Hint(suspects[high])
