"""Make an input, or a set of changes, as small as it can be while it still shows something."""

from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")

_ROUNDS = 24
_CUTS_PER_SIZE = 32
_ROUND_BYTES = 100_000  # what one text may add to a round, unless it is itself longer


def _smaller(text: bytes) -> list[bytes]:
    """Pieces of the text and the text without them, at every scale, coarsest first."""
    characters = text.decode(errors="surrogateescape")
    found = {"": None}
    budget, size = max(_ROUND_BYTES, 3 * len(text)), len(characters)
    while size > 1 and budget > 0:
        size = (size + 1) // 2
        starts = range(0, len(characters), size)
        for start in (*starts[:: len(starts) // _CUTS_PER_SIZE + 1], len(characters) - size):
            for cut in (
                characters[start : start + size],
                characters[:start] + characters[start + size :],
            ):
                if cut not in found and budget > 0:
                    found[cut] = None
                    budget -= len(cut)
    return [cut.encode(errors="surrogateescape") for cut in found]


def shrink_texts(
    texts: Sequence[bytes], shows: Callable[[list[tuple[int, bytes]]], Sequence[bool]]
) -> list[bytes]:
    """Shrink all texts in step, since one probe of many cases costs little more than of one.

    `shows` is given `(index of the text, candidate)` pairs.
    """
    best = list(texts)
    active = set(range(len(texts)))
    for _ in range(_ROUNDS):
        trials = [
            (index, cut) for index in sorted(active) if best[index] for cut in _smaller(best[index])
        ]
        if not trials:
            break
        active = set()
        for (index, cut), shown in zip(trials, shows(trials), strict=True):
            if shown and len(cut) < len(best[index]):
                best[index] = cut
                active.add(index)
    return best


def shrink_set(items: list[T], shows: Callable[[list[T]], bool], kept: Sequence[T] = ()) -> list[T]:
    """A part of `items` that shows the effect together with `kept`, given that all of them do."""
    if len(items) < 2:
        return items
    left, right = items[: len(items) // 2], items[len(items) // 2 :]
    for half in (left, right):
        if shows([*kept, *half]):
            return shrink_set(half, shows, kept)
    left = shrink_set(left, shows, [*kept, *right])
    return left + shrink_set(right, shows, [*kept, *left])
