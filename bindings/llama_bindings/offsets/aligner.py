"""What one tokenizer adds to a text, and which kind of rewriting it does."""

from functools import cache
from typing import Protocol

from llama_bindings.errors import UnsupportedError
from llama_bindings.offsets.normalised import Normalised
from llama_bindings.offsets.places import Span, Token
from llama_bindings.offsets.verbatim import Verbatim

_SPECIAL = ("control", "user_defined", "unknown")


class Tokenizing(Protocol):
    """What an aligner asks of the tokenizer that owns it."""

    @property
    def vocab_type(self) -> str | None: ...
    @property
    def can_parse_special(self) -> bool: ...
    def encode(
        self, text: str, *, add_special: bool = ..., parse_special: bool | None = ...
    ) -> list[int]: ...
    def piece(self, token: int, /) -> bytes: ...
    def token_text(self, token: int, /) -> bytes: ...
    def token_attributes(self, token: int, /) -> frozenset[str]: ...


class Aligner:
    def __init__(self, tokenizer: Tokenizing) -> None:
        self._tokenizer = tokenizer
        self._token = cache(self._read_token)
        bare, framed = tokenizer.encode("0", add_special=False), tokenizer.encode("0")
        self._added_before = framed.index(bare[0])
        self._added_after = len(framed) - len(bare) - self._added_before
        self._rewriting: Normalised | Verbatim
        if (kind := tokenizer.vocab_type) in ("wpm", "ugm"):
            self._rewriting = Normalised(self._plain_tokens, by_words=kind == "wpm")
        else:
            self._rewriting = Verbatim(self._plain_tokens)

    def spans(self, text: str | bytes, ids: list[int], added: bool, parsed: bool) -> list[Span]:
        """`added` and `parsed` say what was done about special tokens in making the ids."""
        if not text:
            return [(0, 0)] * len(ids)
        before, after = (self._added_before, self._added_after) if added else (0, 0)
        tokens = list(map(self._token, ids[before : len(ids) - after]))
        spans = self._rewriting.spans(text, tokens, parsed)
        return [(0, 0)] * before + spans + [(len(text), len(text))] * after

    def _plain_tokens(self, text: str) -> list[Token]:
        ids = self._tokenizer.encode(text, add_special=False, parse_special=False)
        return list(map(self._token, ids))

    def _read_token(self, token: int) -> Token:
        tokenizer = self._tokenizer
        try:
            attributes = tokenizer.token_attributes(token)
        except UnsupportedError:  # before GGUF, when no token was special
            attributes = frozenset()
        if tokenizer.can_parse_special and not attributes.isdisjoint(_SPECIAL):
            return Token(tokenizer.token_text(token), attributes)
        return Token(tokenizer.piece(token))
