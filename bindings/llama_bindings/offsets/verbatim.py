"""For tokenizers that keep every byte, such as BPE and SentencePiece with byte fall-back.

They may add a space to each stretch of ordinary text, and strip those beside a special token.
"""

from collections.abc import Callable, Iterator, Sequence

from llama_bindings.offsets.places import Part, Rewritten, Span, Token, characters

_SPACE_MARK = "\u2581"  # how SentencePiece writes a space


class Verbatim:
    def __init__(self, tokenize: Callable[[str], list[Token]]) -> None:
        spelt = b"".join(token.spelling for token in tokenize(f"0{_SPACE_MARK}0"))
        self._adds_a_space = spelt.startswith(b" ")
        self._mark_is_a_space = spelt.endswith(b"0 0")

    def spans(self, text: str | bytes, tokens: Sequence[Token], parses: bool) -> list[Span]:
        seen = Rewritten(self._parts(text), len(text))
        data = seen.data
        spans: list[Span] = []
        pieces: list[bytes] = []
        at = 0
        for token in tokens:
            spelling = self._unmarked(token.spelling)
            if not token.special:
                pieces.append(spelling)
                continue
            if (start := data.find(spelling, at)) < 0:
                raise seen.refusal(at)
            end = at + len(data[at:start].rstrip()) if "lstrip" in token.special else start
            spans += self._of_ordinary(pieces, seen, at, end)
            at, pieces = start + len(spelling), []
            spans.append(seen.span(start, at))
            while "rstrip" in token.special and data[at : at + 1].isspace():
                at += 1
        return spans + self._of_ordinary(pieces, seen, at, len(data))

    def _unmarked(self, data: bytes) -> bytes:
        return data.replace(_SPACE_MARK.encode(), b" ") if self._mark_is_a_space else data

    def _parts(self, text: str | bytes) -> Iterator[Part]:
        for character, start, end in characters(text):
            form = self._unmarked(character.encode(errors="surrogateescape"))
            if isinstance(text, bytes) and len(form) > 1:  # a token can be a part of it
                yield from ((text[at : at + 1], at, at + 1) for at in range(start, end))
            else:
                yield form, start, end

    def _of_ordinary(self, pieces: list[bytes], seen: Rewritten, at: int, end: int) -> list[Span]:
        """The spans of tokens that must spell all that lies between two special ones."""
        if self._adds_a_space and b"".join(pieces) == b" " + seen.data[at:end]:
            pieces = [pieces[0][1:], *pieces[1:]]
        spans = []
        for piece in pieces:
            if not seen.data.startswith(piece, at, end):
                raise seen.refusal(at)
            spans.append(seen.span(at, at + len(piece)))
            at += len(piece)
        if at != end:
            raise seen.refusal(at)
        return spans
