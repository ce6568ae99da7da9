"""A rewritten text that remembers where each of its bytes came from."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from llama_bindings.errors import UnsupportedError

Span = tuple[int, int]
Part = tuple[bytes, int, int]
"""What a stretch of the original has become, and that stretch's start and end."""


class Token(NamedTuple):
    spelling: bytes
    special: frozenset[str] = frozenset()
    """Its attributes, if it is cut out of a text as it stands before the rest is tokenized."""


class Rewritten:
    def __init__(self, parts: Iterable[Part], length: int) -> None:
        """`length` is the original's."""
        forms: list[bytes] = []
        self._starts: list[int] = []
        self._ends: list[int] = []
        for form, start, end in parts:
            forms.append(form)
            self._starts += [start] * len(form)
            self._ends += [end] * len(form)
        self._starts.append(length)
        self.data = b"".join(forms)

    def origin(self, at: int) -> int:
        return self._starts[at]

    def first_from(self, origin: int) -> int:
        """The first byte that comes from this place in the original, or from a later one."""
        return bisect_left(self._starts, origin)

    def span(self, start: int, end: int) -> Span:
        """Where these bytes came from."""
        first = self._starts[start]
        return first, self._ends[end - 1] if end > start else first

    def refusal(self, at: int) -> UnsupportedError:
        return UnsupportedError(
            f"the tokens do not spell the text from position {self._starts[at]} on, so they have"
            " no offsets: the tokenizer drops or replaces something there"
        )


def characters(text: str | bytes) -> Iterator[tuple[str, int, int]]:
    """With their starts and ends. A byte that is not UTF-8 is a surrogate."""
    if isinstance(text, str):
        yield from ((character, at, at + 1) for at, character in enumerate(text))
        return
    at = 0
    for character in text.decode(errors="surrogateescape"):
        size = len(character.encode(errors="surrogateescape"))
        yield character, at, at + size
        at += size
