"""What is done with a model besides a short prompt. Most real faults need one of these.

Sequences are short wherever length is not the point: one stray key among ten shows in the logits,
and one among a thousand does not.
"""

import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache

from llama_bisect.oracles.output.steps import Batch, Copy, Ids, Restore, Shift, Step, Truncate

SHORT, LONG = "short", "long"
LONG_IDS = 1100
"""Past two micro-batches of the default size."""
WINDOW = 512
"""A sliding window that is longer is shrunk to this, so that `long` also wraps its cache. In
mid-2025 that cache found no room unless the window was a whole number of micro-batches.
"""

Take = Callable[[int], Ids]


@dataclass(frozen=True)
class Workload:
    about: str
    steps: Callable[[Take, int, bool], list[Step]]
    """From a source of ids, the length that it may have, and whether a tail can be removed."""
    sequences: int = 1


def _long(take: Take, length: int, _: bool) -> list[Step]:
    return [Batch({0: take(length - 2)}, 30), Batch({0: take(1)}, 1), Batch({0: take(1)}, 1)]


def _parallel(take: Take, *_: object) -> list[Step]:
    prompts = Batch({0: take(18), 1: take(11), 2: take(5)}, 8)
    return [prompts, *(Batch({0: take(1), 1: take(1), 2: take(1)}, 1) for _ in range(2))]


def _reuse(take: Take, _: int, can_truncate: bool) -> list[Step]:
    """Where a tail cannot be removed, a server starts the sequence again."""
    return [
        Batch({0: take(12)}),
        Truncate(5 if can_truncate else 0),
        Batch({0: take(10)}, 10),
        Copy(1),
        Batch({0: take(6), 1: take(6)}, 6),
        Batch({0: take(1), 1: take(1)}, 1),
    ]


def _shift(take: Take, *_: object) -> list[Step]:
    return [
        Batch({0: take(24)}),
        Shift(4, 10),
        Batch({0: take(16)}, 16),
        Shift(4, 13),
        Batch({0: take(1)}, 1),
    ]


def _restore(take: Take, *_: object) -> list[Step]:
    return [
        Batch({0: take(10)}),
        Restore(),
        Batch({0: take(6)}, 6),
        Restore(0),
        Batch({0: take(6)}, 6),
        Copy(1, by_saving=True),
        Batch({0: take(4), 1: take(4)}, 4),
    ]


WORKLOADS = {
    LONG: Workload("a prompt past the micro-batch and any sliding window", _long),
    "parallel": Workload("three sequences of different lengths in one batch", _parallel, 3),
    "reuse": Workload("a tail is removed and replaced, and the sequence is copied", _reuse, 2),
    "shift": Workload("ids are dropped from the context, and the later ones move up", _shift),
    "restore": Workload(
        "the state is loaded into a new context, and beside a sequence", _restore, 2
    ),
}
FOR_EMBEDDINGS = (LONG, "parallel")

_WHO = "The harbour master|A tired baker|Our neighbour|The new teacher|Her brother|An old sailor"
_DID = "counted|painted|sold|borrowed|repaired|forgot about|wrote to us about|carried home"
_WHAT = "wooden boats|blue lanterns|maps of the coast|heavy books|copper kettles|winter coats"
_WHEN = "before sunrise|on Monday|during the storm|after the market closed|in 1987|last spring"


def _sentences() -> Iterator[str]:
    draw = random.Random(0).random  # the one method whose results no version of Python changes
    while True:
        who, did, what, when = (
            words[int(draw() * len(words))]
            for words in (it.split("|") for it in (_WHO, _DID, _WHAT, _WHEN))
        )
        yield f"{who} {did} {2 + int(draw() * 90)} {what} {when}."


@cache
def text() -> bytes:
    """Plain prose, since a trained model is far more sensitive to rounding on random ids."""
    return " ".join(itertools.islice(_sentences(), 120)).encode()


def steps_of(name: str, ids: Sequence[int], length: int, can_truncate: bool) -> list[Step]:
    source = itertools.cycle(ids)
    return WORKLOADS[name].steps(
        lambda count: tuple(itertools.islice(source, count)), length, can_truncate
    )
