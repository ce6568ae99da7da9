"""For tokenizers that fold case, accents and white space: WordPiece and unigram models.

They have one token for all that they do not know.
"""

import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache

from llama_bindings.errors import UnsupportedError
from llama_bindings.offsets.places import Part, Rewritten, Span, Token, characters

_FRAME = "0"  # every vocabulary has it, and it combines with no other character
_UNKNOWN = b"\xff"  # stands for what has no token; UTF-8 never holds it
_SPACES = re.compile(rb" *")
_A_WORD, _A_RUN_OF_UNKNOWNS = re.compile(rb"[^ ]+"), re.compile(_UNKNOWN + b"+")
_LONGEST_COMPOSITION = 4  # characters
_REMEMBERED = 1 << 16


def _composes(before: str, character: str) -> bool:
    if character.isascii():
        return False
    before = before[-_LONGEST_COMPOSITION:]
    apart = unicodedata.normalize("NFKC", before) + unicodedata.normalize("NFKC", character)
    return unicodedata.normalize("NFKC", before + character) != apart


def _clusters(text: str | bytes) -> Iterator[tuple[str, int, int]]:
    """Single characters, but together those that normalising may compose or reorder."""
    cluster, first = "", 0
    for character, start, _ in characters(text):
        if unicodedata.category(character) == "Cs":
            raise UnsupportedError(f"byte {start} is not UTF-8, so the tokens have no offsets")
        if cluster and not _composes(cluster, character):
            yield cluster, first, start
            cluster, first = "", start
        cluster += character
    if cluster:
        yield cluster, first, len(text)


def _may_be_the_unknown(token: Token) -> bool:
    """Files mark it as a control token too, and some name another control token for it."""
    return not token.special.isdisjoint({"unknown", "control"})


def _end_of_spaces(seen: Rewritten, at: int) -> int:
    spaces = _SPACES.match(seen.data, at)
    return spaces.end() if spaces else at


class Normalised:
    def __init__(self, tokenize: Callable[[str], list[Token]], by_words: bool) -> None:
        """`by_words`: one unknown character makes its whole word unknown, as in WordPiece."""
        self._tokenize, self._by_words = tokenize, by_words
        self._form_of = lru_cache(_REMEMBERED)(self._ask_for_form)

    def spans(self, text: str | bytes, tokens: Sequence[Token], parses: bool) -> list[Span]:
        """`parses` says that a control token may have been written out in the text."""
        parts = list(self._parts(text))
        seen = Rewritten(parts, len(text))
        blanks = {start for form, start, _ in parts if form.isspace()}
        spans: list[Span] = []
        at = 0
        for token in tokens:
            may_be_written = token.special and (parses or not _may_be_the_unknown(token))
            if may_be_written and (span := _written_out(token, text, seen, at)):
                spans.append(span)
                at = seen.first_from(span[1])
                continue
            start = _end_of_spaces(seen, at)
            end = self._end_of(token, seen, start)
            spaces = [index for index in range(at, start) if seen.origin(index) in blanks]
            if not spaces or not token.spelling.startswith(b" "):
                spans.append(seen.span(start, end))
            else:  # its own space stands for the last of them
                spans.append(seen.span(spaces[-1], end if end > start else spaces[-1] + 1))
            at = end
        if _end_of_spaces(seen, at) != len(seen.data):
            raise seen.refusal(at)
        return spans

    def _end_of(self, token: Token, seen: Rewritten, start: int) -> int:
        if _may_be_the_unknown(token):
            pattern = _A_WORD if self._by_words else _A_RUN_OF_UNKNOWNS
            if unknown := pattern.match(seen.data, start):
                return unknown.end()
        elif seen.data.startswith(content := token.spelling.lstrip(b" "), start):
            return start + len(content)
        raise seen.refusal(start)

    def _parts(self, text: str | bytes) -> Iterator[Part]:
        form, first, last = b"", 0, 0
        for cluster, start, end in _clusters(text):
            following = self._form_of(cluster)
            is_a_dropped_mark = not following and unicodedata.category(cluster[0])[0] == "M"
            if not is_a_dropped_mark:  # which stays with its letter
                yield form, first, last
                form, first = following, start
            last = end
        yield form, first, last

    def _ask_for_form(self, cluster: str) -> bytes:
        """What it becomes in the middle of a word, with a space wherever it ends that word."""
        unknown = b" " + _UNKNOWN if self._by_words else _UNKNOWN
        tokens = self._tokenize(_FRAME + cluster + _FRAME)
        spelt = b"".join(unknown if _may_be_the_unknown(one) else one.spelling for one in tokens)
        return spelt.lstrip(b" ").removeprefix(_FRAME.encode()).removesuffix(_FRAME.encode())


def _written_out(token: Token, text: str | bytes, seen: Rewritten, at: int) -> Span | None:
    """Where a special token stands in the text itself, if it comes next but for spaces."""
    word = token.spelling if isinstance(text, bytes) else token.spelling.decode(errors="replace")
    for origin in map(seen.origin, range(at, _end_of_spaces(seen, at) + 1)):
        if text[origin : origin + len(word)] == word:
            return origin, origin + len(word)
    return None
