"""Ask a loaded vocabulary for every fact that its era can state. This runs in the child."""

import contextlib
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from llama_bindings import Tokenizer, UnsupportedError
from llama_bisect.facts import SPELLINGS, STOP_TOKENS, Facts

_SPECIAL_IDS = {
    "bos": "the BOS id",
    "eos": "the EOS id",
    "eot": "the end-of-turn id",
    "sep": "the separator's id",
    "nl": "the newline's id",
    "pad": "the padding's id",
    "mask": "the mask's id",
}


def state_facts(tokenizer: Tokenizer) -> Facts:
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
    return tuple(facts.items())
