"""Tell whether two generated texts part by chance, from the probabilities of their tokens.

Rounding moves every probability a little, so where two tokens are nearly tied either can win.
From there on the texts have nothing in common, although neither build is wrong.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from llama_bisect.aspects import Aspect, Key, Weight

# The share of probability that may move at one token. docs/command-lines.md has the measurement.
_MOST_MOVED, _MOST_MOVED_IF_SAMPLED = 0.25, 0.3
_LEAST_OF_A_TIE = 0.5  # of the likeliest token's probability


@dataclass(frozen=True)
class Token:
    id: int
    candidates: Mapping[int, float]
    """The probabilities of the likeliest ids at this step, if the server tells them."""
    pieces: Mapping[int, str] = field(default_factory=dict, compare=False)
    is_listed: bool = True
    """False for one that ends inside a character, which a reply leaves out."""


@dataclass(frozen=True)
class Generation:
    tokens: Sequence[Token] = ()
    is_greedy: bool = True
    """If not, its probabilities are those that the samplers left."""
    prompt_tokens: int | None = None
    length: int = 0
    """It can be more than the `tokens`, if the server did not list them all."""
    was_cut: bool = False
    """A limit on its length ended it."""
    reply: object = None
    """What the server made of the tokens."""
    prompt: Mapping[Key[Any], Any] = field(default_factory=dict)
    """The aspects of a chat's rendered prompt."""
    is_a_variant: bool = False
    """The run did not generate this. It may show a fault that an early tie has hidden."""
    is_a_start: bool = False
    """Beside other requests, the run took its last token at a near tie. The rest is not known."""


class Generations:
    """All that one run generated. To learn its probabilities takes another, so that is put off."""

    def __init__(self, replay: Callable[[], Sequence[Generation]]) -> None:
        self._replay = replay

    @cached_property
    def each(self) -> Sequence[Generation]:
        return self._replay()


def moved(one: Token, other: Token) -> float:
    """The total variation distance of two steps."""
    ids = one.candidates.keys() | other.candidates.keys()
    return sum(abs(one.candidates.get(it, 0) - other.candidates.get(it, 0)) for it in ids) / 2


def up_to_a_tie(alone: Generation, own_text: str, text: str) -> Generation:
    """What is known of a run's `text`, if the same request gives `own_text` when it is alone.

    Requests that overlap share batches, which rounds otherwise.
    """
    whole = "".join(token.pieces.get(token.id, "") for token in alone.tokens)
    if not own_text or own_text not in whole:
        return Generation()
    rest = whole[: whole.index(own_text)] + text
    for at, token in enumerate(alone.tokens):
        piece, chances = token.pieces.get(token.id, ""), token.candidates
        if not rest.startswith(piece):
            least = _LEAST_OF_A_TIE * chances.get(token.id, 1) if alone.is_greedy else 0
            fitting = [
                it for it in chances if token.pieces[it] and rest.startswith(token.pieces[it])
            ]
            if not (tied := [it for it in fitting if chances[it] > least]):
                break
            tokens = [*alone.tokens[:at], replace(token, id=max(tied, key=chances.__getitem__))]
            return replace(alone, tokens=tokens, was_cut=False, is_a_start=True)
        rest = rest.removeprefix(piece)
    return Generation()


def _in_step(one: Generation, other: Generation) -> list[Sequence[Token]]:
    """Their tokens. If one is known only by its listed ones, only those of the other can match."""
    sides = one, other
    if all(len(side.tokens) == side.length or side.is_a_start for side in sides):
        return [side.tokens for side in sides]
    return [[token for token in side.tokens if token.is_listed] for side in sides]


def _parting(one: Generation, other: Generation) -> str | None:
    """Words for a parting by chance, nothing for no parting, and None for one with a cause."""
    shorter, longer = sorted((one, other), key=lambda it: it.length)
    if one.prompt_tokens != other.prompt_tokens:
        return None
    is_partly_known = one.is_a_start or other.is_a_start
    if shorter.was_cut and longer.length > shorter.length and not is_partly_known:
        return None
    largest, most = 0.0, _MOST_MOVED if one.is_greedy else _MOST_MOVED_IF_SAMPLED
    olds, news = _in_step(one, other)
    for number, (old, new) in enumerate(zip(olds, news, strict=False), 1):
        is_told = bool(old.candidates and new.candidates)
        largest = max(largest, moved(old, new) * is_told)
        is_the_last = is_partly_known and number == min(len(olds), len(news))
        if old.id == new.id and not is_the_last:
            continue
        if (
            not is_told
            or largest > most
            or ((one.is_greedy or is_partly_known) and not moved(old, new))
        ):
            return None
        if not largest:
            return f"token {number} is another draw from the same probabilities"
        return (
            f"the text parts at a near tie, at token {number}, and no more than {largest:.1%} of"
            " the probability has moved"
        )
    return "" if one.reply == other.reply and len(olds) == len(news) else None


def is_reworded(one: Generations | None, other: Generations | None) -> bool:
    """Whether two runs generated from other prompts that have the same content."""
    if not one or not other or len(one.each) != len(other.each):
        return False
    weights = [
        key.weight
        for old, new in zip(one.each, other.each, strict=True)
        for key in old.prompt.keys() & new.prompt.keys()
        if isinstance(key, Aspect) and old.prompt[key] != new.prompt[key]
    ]
    return min(weights, default=Weight.SUBSTANCE) > Weight.SUBSTANCE


def by_chance(one: Generations | None, other: Generations | None) -> str:
    """Words for how two runs' texts part, if some do and all of those do so by chance."""
    if not one or not other or len(one.each) != len(other.each):
        return ""
    partings = [_parting(old, new) for old, new in zip(one.each, other.each, strict=True)]
    if None in partings:
        return ""
    own = (words for words, it in zip(partings, one.each, strict=True) if not it.is_a_variant)
    return next(filter(None, own), "")
