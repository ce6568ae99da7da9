"""What a model computes: logits and embeddings."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llama_bindings.context import Context
from llama_bindings.errors import LlamaError, UnsupportedError

Floats = NDArray[np.float32]


class Model(Context):
    """Weights, and a context for a number of `sequences`. `Context` describes the arguments."""

    @cached_property
    def is_encoder_decoder(self) -> bool:
        with self._gate:
            return self._has("encoder") and self._has("decoder")

    @cached_property
    def keeps_a_cache(self) -> bool:
        """False where a batch does not follow on from the one before, as in a diffusion model."""
        with self._gate:
            has_memory = not self._library.has("memory") or bool(self._bind("memory")())
            return has_memory and not self._is_diffusion and not self._only_embeds

    def encode(self, ids: Iterable[int]) -> int:
        """Start a new sequence from a prompt for the encoder. Return the first id to `evaluate`."""
        tokens = self._ids(ids)
        if not self.is_encoder_decoder:
            raise UnsupportedError("encode is for an encoder with a decoder, as T5 has")
        with self._turn, self._gate:
            self._start_with([tokens], "encode")
            self._positions[0], self._is_encoded = 0, True
            start: int = self._bind("decoder_start")()
            return start if start >= 0 else int(self._bind("bos")())

    def evaluate(self, ids: Iterable[int], *, last: int | None = None, sequence: int = 0) -> Floats:
        """Append ids to a sequence. Return a row of logits for each, or for the `last` few."""
        return self.evaluate_batch({sequence: ids}, last=last)[sequence]

    def evaluate_batch(
        self, ids: Mapping[int, Iterable[int]], *, last: int | None = None
    ) -> dict[int, Floats]:
        """Do as `evaluate` does for several sequences, by their numbers, in one batch."""
        tokens = {sequence: self._ids(its) for sequence, its in ids.items()}
        entries = [
            (token, sequence, last is None or len(its) - index <= last)
            for sequence, its in tokens.items()
            for index, token in enumerate(its)
        ]
        owners = np.array([sequence for _, sequence, is_wanted in entries if is_wanted])
        logits, filled = np.empty((len(owners), self.vocab_size), np.float32), 0
        with self._turn, self._gate:
            if self._makes_embeddings:
                raise UnsupportedError("with the parameter embeddings there are no logits")
            if self._only_embeds:
                raise UnsupportedError("this is an embedding model, which has no logits")
            if self.is_encoder_decoder and not self._is_encoded:
                raise UnsupportedError("this model has an encoder: call encode first")
            self._require_room({sequence: len(its) for sequence, its in tokens.items()})
            read = self._bind("logits", "i")
            for start in range(0, len(entries), self._batch_size):
                batch = entries[start : start + self._batch_size]
                self._process(batch, "decode" if self.is_encoder_decoder else self._job)
                for index, (_, _, is_wanted) in enumerate(batch):
                    if is_wanted:
                        logits[filled] = self._row(read(index), self.vocab_size)
                        filled += 1
        ends = np.cumsum([np.count_nonzero(owners == sequence) for sequence in tokens], dtype=int)
        return dict(zip(tokens, np.split(logits, ends), strict=False))

    def embed(self, ids: Iterable[int]) -> Floats:
        """Start a new sequence. Return its vector or, without pooling, a row for each id."""
        return self.embed_batch([ids])[0]

    def embed_batch(self, texts: Iterable[Iterable[int]]) -> list[Floats]:
        """Do as `embed` does for the ids of several texts, each a sequence, in one batch."""
        tokens = list(map(self._ids, texts))
        if not self._makes_embeddings:
            raise UnsupportedError('to embed, pass params={"embeddings": True}')
        if len(tokens) > 1 and not self._library.has("pooled_embedding"):
            raise UnsupportedError("before March 2024, llama.cpp embeds one text at a time")
        with self._turn, self._gate:
            self._start_with(tokens, self._job)
            starts = np.cumsum([0, *map(len, tokens)]).tolist()
            return [self._embedding(at, range(*starts[at : at + 2])) for at in range(len(tokens))]

    def _ids(self, ids: Iterable[int]) -> list[int]:
        if isinstance(ids, bytes | str):
            raise TypeError("a Model takes ids: a Tokenizer makes them of a text")
        return list(map(self._checked, ids))

    def _embedding(self, sequence: int, indexes: range) -> Floats:
        width = self._bind("width")()
        if not self._library.has("pooled_embedding"):
            return self._row(self._bind("only_embedding")(), width)
        if pooled := self._bind("pooled_embedding", "seq_id")(sequence):
            return self._row(pooled, self._scores() or width)
        read = self._bind("token_embedding", "i")
        return np.stack([self._row(read(index), width) for index in indexes])

    def _start_with(self, texts: list[list[int]], job: str) -> None:
        entries = [(token, at, True) for at, tokens in enumerate(texts) for token in tokens]
        if not all(texts) or not 0 < len(entries) <= self.graph_size:
            raise UnsupportedError(
                f"this takes from one id to {self.graph_size}, as n_batch and n_ubatch allow"
            )
        if self._only_embeds and not self._metadata("rope.freq_base"):  # it has a table of them
            longest = int(self._metadata("context_length") or self.graph_size)
            if max(map(len, texts)) > longest:
                raise UnsupportedError(f"this model knows only {longest} positions")
        self.reset()
        self._require_room(dict(enumerate(map(len, texts))))
        self._process(entries, job)

    @property
    def _job(self) -> str:
        return "encode" if self._has("encoder") else "decode"

    @cached_property
    def _only_embeds(self) -> bool:
        if self._has("encoder"):
            return not self._has("decoder")
        return self._metadata("attention.causal") == "false" and not self._is_diffusion

    @property
    def _is_diffusion(self) -> bool:
        return self._library.has("is_diffusion") and bool(self._bind("is_diffusion")())

    def _metadata(self, key: str) -> str:
        """The value of one of the architecture's own keys. It is empty if there is none."""
        if not self._library.has("metadata"):
            return ""
        ffi, read = self._library.ffi, self._bind("metadata", "key", "buf", "buf_size")
        text = ffi.new("char[256]")
        read(b"general.architecture", text, len(text))
        is_there = read(ffi.string(text) + f".{key}".encode(), text, len(text)) >= 0
        return str(ffi.string(text).decode(errors="replace")) if is_there else ""

    def _has(self, part: str) -> bool:
        return self._library.has(f"has_{part}") and bool(self._bind(f"has_{part}")())

    @property
    def _makes_embeddings(self) -> bool:
        return any(getattr(self._params, name, False) for name in ("embeddings", "embedding"))

    def _scores(self) -> int:
        """How many numbers a reranker gives in place of a vector. 0 for any other model."""
        lib = self._library
        if not lib.has("pooling") or lib.result_names("pooling")[self._bind("pooling")()] != "rank":
            return 0
        return int(self._bind("classes")()) if lib.has("classes") else 1

    def _row(self, pointer: Any, length: int) -> Floats:
        if not pointer:
            raise LlamaError("llama.cpp gave no output")
        return np.frombuffer(self._library.ffi.buffer(pointer, 4 * length), np.float32).copy()
