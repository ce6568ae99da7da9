"""What a library makes of a vocabulary, and how two such accounts differ."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from llama_bindings import Tokenizer, UnsupportedError
from llama_bisect.aspects import Aspect, Key, PerToken, Weight
from llama_bisect.quoting import counted, quoted

if TYPE_CHECKING:  # the child imports this module, and must start quickly
    from llama_bisect.observations import Observation

Facts = dict[str, Any]
"""A fact that an era cannot state is absent."""

STOP_TOKENS, SPELLINGS = "stop tokens", "spellings"
PER_TOKEN = ("attributes", "pieces", "special pieces", SPELLINGS)
_OF_SUBSTANCE = (STOP_TOKENS, "adding BOS", "adding EOS")  # they change a model's input or its end
_MOST_GROUPS, _MOST_TOKENS = 4, 8
VOCABULARY_FACTS: Key[Facts] = Key("vocabulary")
_SPECIAL_IDS = {
    "bos": "the BOS id",
    "eos": "the EOS id",
    "eot": "the end-of-turn id",
    "sep": "the separator's id",
    "nl": "the newline's id",
    "pad": "the padding's id",
    "mask": "the mask's id",
}


def read_facts(tokenizer: Tokenizer) -> Facts:
    """Every fact that the library's era can state. This runs in the child."""
    tokens = range(tokenizer.vocab_size)

    @cache
    def named(attributes: frozenset[str]) -> str:
        return " ".join(sorted(attributes - {"undefined"}))

    questions: dict[str, Callable[[], Any]] = {
        STOP_TOKENS: lambda: tuple(sorted(tokenizer.stop_ids)),
        "adding BOS": lambda: tokenizer.adds_bos,
        "adding EOS": lambda: tokenizer.adds_eos,
        **{fact: partial(tokenizer.special_id, name) for name, fact in _SPECIAL_IDS.items()},
        "the type": lambda: tokenizer.vocab_type,
        "the size": lambda: tokenizer.vocab_size,
        "attributes": lambda: tuple(named(tokenizer.token_attributes(token)) for token in tokens),
        SPELLINGS: lambda: tuple(map(tokenizer.token_text, tokens)),
    }
    facts = {}
    for name, ask in questions.items():
        with contextlib.suppress(UnsupportedError):
            facts[name] = ask()

    # Until April 2024 a special token's piece could not be asked for.
    kinds = facts.get("attributes") or ["normal"] * len(tokens)
    is_plain = [bool({"normal", "byte"} & set(kind.split())) for kind in kinds]
    pairs = list(zip(tokenizer.pieces(tokens), is_plain, strict=True))
    facts["pieces"] = tuple(piece if plain else None for piece, plain in pairs)
    if tokenizer.can_render_special:
        facts["special pieces"] = tuple(None if plain else piece for piece, plain in pairs)
    return facts


def as_aspects(facts: Facts) -> dict[Key[Any], Any]:
    def aspect(name: str) -> Aspect[Any]:
        if name in PER_TOKEN:
            return PerToken(f"the vocabulary's {name}", Weight.VALUE)
        return Aspect(name, Weight.SUBSTANCE if name in _OF_SUBSTANCE else Weight.VALUE)

    return {VOCABULARY_FACTS: facts, **{aspect(name): value for name, value in facts.items()}}


def _token(token: int, facts: Facts) -> str:
    spellings = facts.get(SPELLINGS, ())
    return f"{token} {quoted(spellings[token])}" if token < len(spellings) else str(token)


def tokens_of(ids: Iterable[int], facts: Facts) -> str:
    ordered = sorted(ids)
    shown = [_token(token, facts) for token in ordered[:_MOST_TOKENS]]
    if len(ordered) > len(shown):
        shown.append(f"{len(ordered) - len(shown)} more")
    return ", ".join(shown) or "none"


def worded(value: object) -> str:
    if isinstance(value, bytes):
        return quoted(value)
    if isinstance(value, bool):
        return "yes" if value else "no"
    return "none" if value is None or value == "" else str(value)


def _per_token(name: str, old: Facts, new: Facts) -> Iterator[str]:
    groups = defaultdict(list)
    for token, (one, other) in enumerate(zip(old[name], new[name], strict=False)):
        if one != other and None not in (one, other):  # or its attributes have changed too
            groups[(one, other) if name == "attributes" else None].append(token)
    for tokens in sorted(groups.values(), key=len, reverse=True)[:_MOST_GROUPS]:
        first = tokens[0]
        change = f"from {worded(old[name][first])} to {worded(new[name][first])}"
        how_many = counted(len(tokens), "token")
        yield f"the {name} of {how_many} changed, such as {_token(first, new)} {change}"
    if len(groups) > _MOST_GROUPS:
        yield f"the {name} changed in {len(groups) - _MOST_GROUPS} more ways"


def differences(before: "Observation", after: "Observation") -> list[str]:
    """A line for each kind, among the facts that both state."""
    old, new = (seen.get(VOCABULARY_FACTS) or {} for seen in (before, after))
    lines: list[str] = []
    for name in filter(new.__contains__, old):
        if old[name] == new[name]:
            continue
        if name in PER_TOKEN:
            lines += _per_token(name, old, new)
        elif name == STOP_TOKENS:
            for verb, one, other in (("gained", new, old), ("lost", old, new)):
                if changed := set(one[name]) - set(other[name]):
                    lines.append(f"the stop tokens {verb} {tokens_of(changed, new)}")
        else:
            lines.append(f"{name} went from {worded(old[name])} to {worded(new[name])}")
    return lines
