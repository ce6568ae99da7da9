"""Line up several tokenizations of one text, in time linear in its length."""

import re
from array import array
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from llama_bisect.observations import Observation

Token = tuple[int, bytes | None]
"""An id and its piece, which is unknown for an expected id that no revision gave."""

# After a token that is not in the text (unknown, or normalised), how far to look for the next.
_LOOKAHEAD = 256
_KEPT = re.compile(rb"[!-~]")  # tokenizers drop white space, controls and marks, but not these


@dataclass(frozen=True, slots=True)
class Row:
    """Each column's tokens for the same stretch of text."""

    cells: tuple[tuple[Token, ...], ...]

    @property
    def differs(self) -> bool:
        return any(cell != self.cells[0] for cell in self.cells)


def _ends(text: bytes, pieces: Sequence[bytes | None]) -> Sequence[int]:
    """Give twice the offset at which each token ends, plus one if it is not in the text."""
    folded, at, lost, ends = text.lower(), 0, False, array("q")
    unknown = 0  # tokens that end wherever the next known piece starts
    for index, piece in enumerate(pieces):
        if piece is None or (unknown and not piece):
            unknown += 1
            continue
        if unknown:
            at = max(at, text.find(piece, at + 1, at + unknown * _LOOKAHEAD + len(piece)))
            ends.extend([2 * at] * unknown)
            unknown = 0
        start = at
        if text.startswith(piece, at):
            at += len(piece)
        elif core := piece.strip().lower():
            window = folded[at : at + _LOOKAHEAD + len(core)]
            offset = window.find(core)
            if offset >= 0 and (lost or not _KEPT.search(window, 0, offset)):
                at += offset + len(core)
        else:  # white space, part of which the tokenizer put there itself
            stretch = text[at : at + len(piece)]
            at += len(stretch) - len(stretch.lstrip())
        lost = at == start and index > 0  # the first token is usually BOS
        ends.append(2 * at + lost)
    ends.extend([2 * len(text) + lost] * unknown)
    return ends


class Alignment:
    """Rows, cut wherever every column has a boundary at the same place in the text.

    Only the cuts are kept, since a report shows few of a long text's millions of rows.
    """

    def __init__(self, text: bytes, columns: Sequence[Observation]) -> None:
        self._ids = [seen.ids for seen in columns]
        self._pieces: list[Sequence[bytes | None]] = [seen.pieces for seen in columns]
        for i, seen in enumerate(columns):
            if not seen.pieces:  # expected ids come without text: borrow it
                known = {
                    t: p for other in columns for t, p in zip(other.ids, other.pieces, strict=False)
                }
                self._pieces[i] = [known.get(token) for token in seen.ids]
        ends = [_ends(text, pieces) for pieces in self._pieces]
        shared = bytearray(2 * len(text) + 2)  # how many columns have a boundary at each place
        for count, column in enumerate(ends):
            for end in column:
                shared[end] += shared[end] == count
        shared[0] = shared[-1] = len(columns)
        self._cuts = [array("q", [0]) for _ in columns]
        offset = -1
        while (offset := shared.find(len(columns), offset + 1)) >= 0:
            stops = [
                bisect_right(column, offset, cuts[-1])
                for column, cuts in zip(ends, self._cuts, strict=True)
            ]
            if any(stop > cuts[-1] for stop, cuts in zip(stops, self._cuts, strict=True)):
                for stop, cuts in zip(stops, self._cuts, strict=True):
                    cuts.append(stop)

    def __len__(self) -> int:
        return len(self._cuts[0]) - 1

    def __getitem__(self, index: int) -> Row:
        parts = (slice(cuts[index], cuts[index + 1]) for cuts in self._cuts)
        columns = zip(self._ids, self._pieces, parts, strict=True)
        return Row(
            tuple(tuple(zip(ids[part], pieces[part], strict=True)) for ids, pieces, part in columns)
        )

    def __iter__(self) -> Iterator[Row]:
        return map(self.__getitem__, range(len(self)))

    def excerpt(self, most: int, context: int = 2) -> list[Row | int]:
        """Choose about `most` rows, favouring differences. A number stands for rows left out."""
        keep: set[int] = set()
        if len(self) > most:
            for index, row in enumerate(self):
                if len(keep) >= most:
                    break
                if row.differs:
                    keep.update(range(max(0, index - context), min(len(self), index + context + 1)))
        shown: list[Row | int] = []
        at = 0
        for index in sorted(keep) or range(min(len(self), most)):
            shown += [index - at, self[index]] if index > at else [self[index]]
            at = index + 1
        if at < len(self):
            shown.append(len(self) - at)
        return shown
