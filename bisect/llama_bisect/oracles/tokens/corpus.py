"""The audit's corpus: seeded texts of our own, each weighted by how common its kind is."""

import contextlib
import random
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import replace

from llama_bisect.inputs.cases import Case
from llama_bisect.inputs.gguf_metadata import Metadata
from llama_bisect.observations import Job
from llama_bisect.oracles.tokens import samples
from llama_bisect.resources import Resources
from llama_build import Untestable

# Rough chances of meeting such a text, relative to each other. They only order the findings.
EVERYDAY, COMMON, OCCASIONAL, RARE = 1000.0, 100.0, 10.0, 1.0

# Both sides of the sizes that buffers and rules tend to have.
_LENGTHS = sorted(
    {n + d for n in (2, 4, 8, 16, 32, 64, 100, 128, 200, 256, 512, 1024) for d in (-1, 0, 1)}
)
_WORDS_FROM_VOCABULARY = 1200
_ADDED_TOKENS = 48
_MIXTURES = 300


def _in_context(text: str) -> list[str]:
    return [text, f"a{text}b", f"one {text} two", f"{text}{text}", f"end.{text}"]


def _own_texts(rng: random.Random) -> Iterator[tuple[float, str]]:
    for text in samples.ENGLISH:
        yield EVERYDAY, text
    for text in (*samples.CODE, *samples.NUMBERS, *samples.CONTRACTIONS, *samples.EMOJI):
        yield from ((COMMON, variant) for variant in (text, f" {text}", text.upper()))
    for sentence in samples.SCRIPTS:
        yield from ((COMMON, part) for part in (sentence, *re.findall(r" ?\S+", sentence)))
        yield OCCASIONAL, sentence.upper()
        for form in ("NFD", "NFKC", "NFKD"):
            yield OCCASIONAL, unicodedata.normalize(form, sentence)
    for depth in range(1, 18):
        yield COMMON, f"if x:\n{' ' * depth}y = 1\n"
        yield OCCASIONAL, "{\r\n" + "\t" * depth + "y\r\n}"
        yield COMMON, "9081726354" * (depth // 10) + "9081726354"[: depth % 10]
    for odd in samples.MARKS_AND_FORMS:
        yield from ((OCCASIONAL, text) for text in _in_context(odd))
    for odd in samples.SPACES_AND_CONTROLS:
        yield from (
            (OCCASIONAL if odd in "\t\n\r \xa0\u200b\u3000\ufeff" else RARE, t)
            for t in _in_context(odd)
        )
    for near_miss in samples.NEAR_MISSES:
        yield from ((RARE, text) for text in _in_context(near_miss))
    for length in _LENGTHS:
        for unit in ("A", "o", " ", "\n", "7", "=", ".", "é", "字", "🙂"):
            yield OCCASIONAL if length < 40 else RARE, unit * length
        yield RARE, "hell" + "o" * length
        yield RARE, "".join(rng.choices("abcdefghijklmnopqrstuvwxyz", k=length))
        if length < 130:
            yield RARE, f"<|plamo:{'x' * length}|>"
    parts = [
        word
        for text in (*samples.ENGLISH, *samples.SCRIPTS, *samples.CODE)
        for word in text.split()
    ]
    parts += [*samples.EMOJI, *samples.MARKS_AND_FORMS, *samples.NUMBERS]
    for _ in range(_MIXTURES):
        yield (
            RARE,
            "".join(
                rng.choice(parts) + rng.choice(("", " ", "  ", "\n"))
                for _ in range(rng.randint(2, 6))
            ),
        )


def _model_texts(metadata: Metadata, rng: random.Random) -> Iterator[tuple[float, str]]:
    """The model's added tokens, and words that it has one token for."""
    from gguf import TokenType
    from gguf.vocab import bytes_to_unicode

    tokens = [token.decode(errors="replace") for token in metadata.get("tokenizer.ggml.tokens", [])]
    typed = list(zip(tokens, metadata.get("tokenizer.ggml.token_type", []), strict=False))
    added = [
        token
        for token, kind in typed
        if kind in (TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNKNOWN)
    ]
    half = _ADDED_TOKENS // 2
    for token in added[:half] + rng.sample(added[half:], min(half, len(added[half:]))):
        yield from (
            (OCCASIONAL, text) for text in (*_in_context(token), f"{token}\nHi", f"  {token}  ")
        )
        yield from (
            (RARE, text)
            for text in (token[:-1], token[1:], token.swapcase(), f"{token[:1]} {token[1:]}")
        )

    words = [token.replace("\u2581", " ") for token, kind in typed if kind == TokenType.NORMAL]
    if metadata.get("tokenizer.ggml.model") == b"gpt2":
        to_byte = {ord(character): byte for byte, character in bytes_to_unicode().items()}
        words = [
            word.translate(to_byte).encode("latin-1", "replace").decode(errors="replace")
            for word in words
        ]
    for group in (
        [w for w in words if w.isascii()],
        [w for w in words if not w.isascii() and "\ufffd" not in w],
    ):
        yield from (
            (OCCASIONAL, word)
            for word in rng.sample(group, min(len(group), _WORDS_FROM_VOCABULARY // 2))
        )


def make_corpus(metadata: Metadata, seed: int) -> dict[bytes, float]:
    """Texts with their weights, commonest first."""
    rng = random.Random(seed)
    weighted = [
        (weight, text.encode()) for weight, text in (*_own_texts(rng), *_model_texts(metadata, rng))
    ]
    weighted += [(RARE, text) for text in samples.NOT_UTF8]
    corpus: dict[bytes, float] = {}
    for weight, text in sorted(weighted, key=lambda item: -item[0]):
        corpus.setdefault(text, weight)
    return corpus


def corpus_for(resources: Resources, jobs: Sequence[Job], seed: int) -> list[tuple[Case, float]]:
    """The corpus for the model, as the first job's revision that can do so converts it."""
    metadata: Metadata = {}
    for job in jobs:
        with contextlib.suppress(Untestable):  # observing the revision will say why
            metadata = metadata or resources.model_for(job)[0].metadata()
    corpus = make_corpus(metadata, seed)
    # Only two cases get BOS and EOS: if those are wrong, that must not drown all else.
    framed = [(case, EVERYDAY) for case in resources.complete([b"", b"Hello"])]
    bare = replace(framed[0][0], add_special=False)
    return [*((replace(bare, text=text), weight) for text, weight in corpus.items()), *framed]
