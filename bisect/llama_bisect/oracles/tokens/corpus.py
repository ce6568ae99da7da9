"""The audit's corpus: seeded texts of our own, each weighted by how common its kind is."""

import contextlib
import random
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from string import ascii_lowercase

from llama_bisect.inputs.cases import Case
from llama_bisect.inputs.gguf_metadata import Metadata
from llama_bisect.observations import Job
from llama_bisect.oracles.tokens import samples
from llama_bisect.resources import Resources
from llama_build import Untestable

# Rough chances of meeting such a text, relative to each other. They only order the findings.
EVERYDAY, COMMON, OCCASIONAL, RARE = 1000.0, 100.0, 10.0, 1.0

# Both sides of the sizes that buffers and rules tend to have.
_SIZES = (2, 4, 8, 16, 32, 64, 100, 128, 200, 256, 512, 1024)
_LENGTHS = sorted({size + off for size in _SIZES for off in (-1, 0, 1)})
_WORDS_FROM_VOCABULARY = 1200
_ADDED_TOKENS = 48
_MIXTURES = 300
_USUAL_SPACES = "\t\n\r \xa0\u200b\u3000\ufeff"

Groups = Iterator[tuple[float, Iterable[str]]]
"""Texts, in groups of one weight."""


def _in_context(text: str) -> list[str]:
    return [text, f"a{text}b", f"one {text} two", f"{text}{text}", f"end.{text}"]


def _own_texts(rng: random.Random) -> Groups:
    yield EVERYDAY, samples.ENGLISH
    for text in (*samples.CODE, *samples.NUMBERS, *samples.CONTRACTIONS, *samples.EMOJI):
        yield COMMON, [text, f" {text}", text.upper()]
    for sentence in samples.SCRIPTS:
        yield COMMON, [sentence, *re.findall(r" ?\S+", sentence)]
        yield OCCASIONAL, [sentence.upper()]
        yield OCCASIONAL, [unicodedata.normalize(it, sentence) for it in ("NFD", "NFKC", "NFKD")]
    for depth in range(1, 18):
        yield COMMON, [f"if x:\n{' ' * depth}y = 1\n", ("9081726354" * 2)[:depth]]
        yield OCCASIONAL, ["{\r\n" + "\t" * depth + "y\r\n}"]
    for odd in samples.MARKS_AND_FORMS:
        yield OCCASIONAL, _in_context(odd)
    for odd in samples.SPACES_AND_CONTROLS:
        yield OCCASIONAL if odd in _USUAL_SPACES else RARE, _in_context(odd)
    for near_miss in samples.NEAR_MISSES:
        yield RARE, _in_context(near_miss)
    for length in _LENGTHS:
        yield OCCASIONAL if length < 40 else RARE, [unit * length for unit in "Ao \n7=.é字🙂"]
        yield RARE, ["hell" + "o" * length, "".join(rng.choices(ascii_lowercase, k=length))]
        if length < 130:
            yield RARE, [f"<|plamo:{'x' * length}|>"]
    parts = " ".join([*samples.ENGLISH, *samples.SCRIPTS, *samples.CODE]).split()
    parts += [*samples.EMOJI, *samples.MARKS_AND_FORMS, *samples.NUMBERS]
    for _ in range(_MIXTURES):
        count, gaps = rng.randint(2, 6), ("", " ", "  ", "\n")
        yield RARE, ["".join(rng.choice(parts) + rng.choice(gaps) for _ in range(count))]


def _model_texts(metadata: Metadata, rng: random.Random) -> Groups:
    """The model's added tokens, and words that it has one token for."""
    from gguf import TokenType
    from gguf.vocab import bytes_to_unicode

    tokens = [token.decode(errors="replace") for token in metadata.get("tokenizer.ggml.tokens", [])]
    typed = list(zip(tokens, metadata.get("tokenizer.ggml.token_type", []), strict=False))
    special = TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNKNOWN
    added, half = [token for token, kind in typed if kind in special], _ADDED_TOKENS // 2
    for token in added[:half] + rng.sample(added[half:], min(half, len(added[half:]))):
        yield OCCASIONAL, [*_in_context(token), f"{token}\nHi", f"  {token}  "]
        yield RARE, [token[:-1], token[1:], token.swapcase(), f"{token[:1]} {token[1:]}"]

    words = [token.replace("\u2581", " ") for token, kind in typed if kind == TokenType.NORMAL]
    if metadata.get("tokenizer.ggml.model") == b"gpt2":
        to_byte = {ord(character): byte for byte, character in bytes_to_unicode().items()}
        as_bytes = (word.translate(to_byte).encode("latin-1", "replace") for word in words)
        words = [word.decode(errors="replace") for word in as_bytes]
    foreign = [word for word in words if not word.isascii() and "\ufffd" not in word]
    for group in (list(filter(str.isascii, words)), foreign):
        yield OCCASIONAL, rng.sample(group, min(len(group), _WORDS_FROM_VOCABULARY // 2))


def make_corpus(metadata: Metadata, seed: int) -> dict[bytes, float]:
    """Texts with their weights, commonest first."""
    rng = random.Random(seed)
    groups = [*_own_texts(rng), *_model_texts(metadata, rng)]
    weighted = [(weight, text.encode()) for weight, texts in groups for text in texts]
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
