"""What can be watched of a run: how each aspect is compared, and how much a change of it weighs."""

import difflib
import enum
import re
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, Generic, TypeVar

T = TypeVar("T")
S = TypeVar("S", bound=Sequence[Hashable])

_MOST_ALIGNED = 1000  # items; difflib takes quadratic time


class Weight(enum.IntEnum):
    """The heaviest symptom has the lowest number, and gives the culprit."""

    FAILURE = 1
    SUBSTANCE = 2
    VALUE = 3
    FORM = 4


@dataclass(frozen=True, eq=False)
class Key(Generic[T]):
    """The name of a value in an observation. Under a plain key it is shown, and never compared."""

    name: str

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Key) and self.name == other.name

    def __hash__(self) -> int:
        return hash(self.name)


@dataclass(frozen=True, eq=False)
class Aspect(Key[T]):
    """A value that is compared exactly. A subclass may compare it within rounding."""

    weight: Weight = Weight.SUBSTANCE
    given: "Aspect[Any] | None" = None
    """Two runs can be compared in this aspect only if they agree in that one."""
    may_vary: bool = False
    """If it varies between runs of the good revision, it is set aside and the rest is compared."""
    each_step_counts: bool = False
    """Every lasting change of it is a cause, and not only the first."""

    def is_same(self, one: T, other: T) -> bool:
        return one == other

    def distance(self, one: T, other: T) -> float:
        """A value that is the same as two others goes with the nearer."""
        return 0

    def is_slight(self, one: T, other: T) -> bool:
        """Whether two neighbours are too close for a change to lie between them."""
        return False

    def rounding(self, one: T, other: T) -> str:
        """For values that are the same but not identical, words for how far apart they are."""
        return ""

    def lacks_the_fault(self, value: T, good: T, bad: T) -> bool:
        """Whether a third value is free of what makes the bad one differ from the good one."""
        return False

    def loses(self, good: T, bad: T) -> bool:
        """For a change of form: whether it takes something away, and so can break a client."""
        return False


class _Failure(Aspect[str]):
    def lacks_the_fault(self, value: str, good: str, bad: str) -> bool:
        return bool(bad) and value != bad


def shared_start(old: Iterable[object], new: Iterable[object]) -> int:
    """Count the items with which both begin."""
    return len(list(takewhile(lambda pair: pair[0] == pair[1], zip(old, new, strict=False))))


def _edited_places(old: Sequence[Hashable], new: Sequence[Hashable]) -> set[int]:
    """The boundaries between items of `old` at which, or between which, `new` differs."""
    start = shared_start(old, new)
    kept = shared_start(reversed(old[start:]), reversed(new[start:]))
    old, new = old[start : len(old) - kept], new[start : len(new) - kept]
    spans = [(0, len(old))]
    if max(len(old), len(new)) <= _MOST_ALIGNED:
        edits = difflib.SequenceMatcher(None, old, new, autojunk=False).get_opcodes()
        spans = [(first, last) for kind, first, last, _, _ in edits if kind != "equal"]
    return {start + place for first, last in spans for place in range(first, last + 1)}


class Items(Aspect[S]):
    """A sequence. A change in places where the endpoints agree is undone, and so not the fault."""

    def lacks_the_fault(self, value: S, good: S, bad: S) -> bool:
        return _edited_places(good, value).isdisjoint(_edited_places(good, bad))


class Lines(Aspect[bytes]):
    """A text, whose items are its lines."""

    def lacks_the_fault(self, value: bytes, good: bytes, bad: bytes) -> bool:
        seen, right, wrong = (text.split(b"\n") for text in (value, good, bad))
        return _edited_places(right, seen).isdisjoint(_edited_places(right, wrong))


class PerToken(Items[tuple[Any, ...]]):
    """An item for each token. None stands for one that an era cannot state, and matches any."""

    def is_same(self, one: tuple[Any, ...], other: tuple[Any, ...]) -> bool:
        if one == other or len(one) != len(other):
            return one == other
        return all(a == b or None in (a, b) for a, b in zip(one, other, strict=True))


@dataclass(frozen=True, eq=False)
class Number(Aspect[float]):
    """A number that varies from run to run. It has its weight only if it gets worse."""

    unit: str = ""
    about: str = ""
    better: int = 0
    """1 if more is better, -1 if less is, and 0 if that is not known."""
    least_change: float = 0.0
    """A smaller relative change is none, however sure."""


FAILURE = _Failure("failure", Weight.FAILURE)
"""How a run failed, in words that are equal for equal failures. Empty if it did not."""
IDS: Items[tuple[int, ...]] = Items("ids")
PIECES = PerToken("pieces", Weight.VALUE, given=IDS)
DECODED = Lines("decoded text", Weight.VALUE, given=IDS)
PROMPT = Lines("prompt", Weight.FORM)

OUTPUT: Key[bytes] = Key("output")
EXIT_STATUS: Key[int] = Key("exit status")
DECODE_FAILURE: Key[str] = Key("decode failure")
"""The ids came back, but turning them into text ended like this."""
SERVER_LOG: Key[str] = Key("log")
OWN_LOG: Key[str] = Key("llama.cpp's log")
"""Its start and its end, for upstream's bug form."""
AN_ERROR = re.compile(r"\b(error|failed)\b")
"""It is found in the lines of a log that tell of an error."""
CAVEAT: Key[str] = Key("caveat")
"""A sentence for an all-clear, if the bad side has it and the good one has not."""
BLIND: Key[str] = Key("blind")
"""Why two runs like this one would agree whatever their builds do."""
