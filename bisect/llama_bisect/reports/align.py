"""Line up several tokenizations of one text, in time linear in its length."""

from collections.abc import Sequence
from dataclasses import dataclass

from llama_bisect.probing.observation import Observation

Token = tuple[int, bytes]

# After a token that is not in the text (unknown, or normalised), how far to look for the next.
_LOOKAHEAD = 256


@dataclass(frozen=True, slots=True)
class Row:
    """Each column's tokens for the same stretch of text."""

    cells: tuple[tuple[Token, ...], ...]

    @property
    def differs(self) -> bool:
        return any(cell != self.cells[0] for cell in self.cells)


def _ends(text: bytes, pieces: Sequence[bytes]) -> list[int]:
    """Where in the text each token ends. One that is not there, such as BOS, has no width."""
    folded, at, lost, ends = text.lower(), 0, False, []
    for index, piece in enumerate(pieces):
        if text.startswith(piece, at):
            at, lost = at + len(piece), lost and not piece
        elif core := piece.strip().lower():
            window = folded[at : at + _LOOKAHEAD + len(core)]
            offset = window.find(core)
            found = offset >= 0 and (lost or not window[:offset].strip())
            at, lost = (at + offset + len(core), False) if found else (at, index > 0)
        else:  # white space, part of which the tokenizer put there itself
            stretch = text[at : at + len(piece)]
            at += len(stretch) - len(stretch.lstrip())
        ends.append(at)
    return ends


def align(text: bytes, columns: Sequence[Observation]) -> list[Row]:
    """Cut wherever every column has a boundary at the same place in the text."""
    tokens = [
        list(zip(seen.ids, seen.pieces or [b""] * len(seen.ids), strict=True)) for seen in columns
    ]
    known = dict(
        token
        for seen, column in zip(columns, tokens, strict=True)
        if seen.pieces
        for token in column
    )
    for i, seen in enumerate(columns):
        if not seen.pieces:  # expected ids come without text: borrow it
            tokens[i] = [(token, known.get(token, b"")) for token in seen.ids]
    ends = [_ends(text, [piece for _, piece in column]) for column in tokens]
    cuts = sorted(set.intersection(*map(set, ends)) | {0, len(text)}) if ends else []
    rows, done = [], [0] * len(columns)
    for cut in cuts:
        cells = []
        for i, column in enumerate(tokens):
            start = done[i]
            while done[i] < len(column) and ends[i][done[i]] <= cut:
                done[i] += 1
            cells.append(tuple(column[start : done[i]]))
        if any(cells):
            rows.append(Row(tuple(cells)))
    return rows
