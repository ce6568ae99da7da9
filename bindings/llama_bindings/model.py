"""A model with its weights."""

import os
import threading
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llama_bindings.errors import LlamaError, UnsupportedError
from llama_bindings.library import open_library
from llama_bindings.loaded import Loaded
from llama_bindings.loading import Overrides, complaints_of, free, load, refusal
from llama_bindings.parameters import Parameters, set_parameters
from llama_bindings.tensors import Hook, Tensor

Floats = NDArray[np.float32]

_CELLS_ALWAYS_READ = 32


class Model(Loaded):
    """Weights, and a context for one sequence. Calls from several threads take turns.

    `params` sets fields of `llama_model_params` and `llama_context_params`; all others keep the
    library's defaults. `hook` is called with each tensor once it is computed, or with those that
    `hook_filter` accepts. `header` and `overrides` are as for a `Tokenizer`.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        library: str | os.PathLike[str],
        *,
        header: str | os.PathLike[str] | None = None,
        overrides: Overrides | None = None,
        params: Parameters | None = None,
        hook: Callable[[Tensor], object] | None = None,
        hook_filter: Callable[[Tensor], bool] | None = None,
    ) -> None:
        lib = open_library(Path(library), Path(header) if header else None)
        if not lib.has("logits"):
            raise UnsupportedError("a Model needs llama.cpp of 28 September 2023 or later")
        model_params, self._params = lib.bind("params")(), lib.bind("context_params")()
        set_parameters(lib.ffi, [model_params, self._params], params or {})
        self._batch_size: int = max(1, self._params.n_batch)
        if lib.has("clear_cells"):
            self._params.n_batch = max(self._batch_size, _CELLS_ALWAYS_READ)
        self._hook = Hook(lib, self._params, hook, hook_filter) if hook else None
        super().__init__(lib, load(lib, Path(model), model_params, overrides or {}), "model")
        self._turn = threading.RLock()
        self.position = 0
        """How many ids have been evaluated since the last `reset`."""
        try:
            self._new_context()
        except LlamaError:
            self.close()
            raise
        self.vocab_size = self._bind("size")()
        self.context_size: int = self._bind("context_size")()
        self.graph_size: int = min(
            self._batch_size, getattr(self._params, "n_ubatch", 0) or 1 << 30
        )
        """The most ids that llama.cpp computes at once."""
        self.is_encoder_decoder = self._has("encoder") and self._has("decoder")

    def encode(self, ids: Iterable[int]) -> int:
        """Start a new sequence from a prompt for the encoder. Return the first id to `evaluate`."""
        tokens = list(map(self._checked, ids))
        if not self.is_encoder_decoder:
            raise UnsupportedError("encode is for an encoder with a decoder, as T5 has")
        with self._turn, self._gate:
            self._start_with(tokens, "encode")
            self.position, self._is_encoded = 0, True
            start: int = self._bind("decoder_start")()
            return start if start >= 0 else int(self._bind("bos")())

    def evaluate(self, ids: Iterable[int], *, last: int | None = None) -> Floats:
        """Append ids to the sequence. Return a row of logits for each, or for the `last` few."""
        tokens = list(map(self._checked, ids))
        first_wanted = 0 if last is None else len(tokens) - min(max(last, 0), len(tokens))
        logits = np.empty((len(tokens) - first_wanted, self.vocab_size), np.float32)
        size = self._batch_size
        with self._turn, self._gate:
            if self._makes_embeddings:
                raise UnsupportedError("with the parameter embeddings there are no logits")
            if self.is_encoder_decoder and not self._is_encoded:
                raise UnsupportedError("this model has an encoder: call encode first")
            self._require_room(len(tokens))
            read = self._bind("logits", "i")
            for start in range(0, len(tokens), size):
                batch = tokens[start : start + size]
                wanted = range(max(0, first_wanted - start), len(batch))
                self._process(batch, wanted, "decode" if self.is_encoder_decoder else self._job)
                for index in wanted:
                    logits[start + index - first_wanted] = self._row(read(index), self.vocab_size)
        return logits

    def embed(self, ids: Iterable[int]) -> Floats:
        """Start a new sequence. Return its vector or, without pooling, a row for each id."""
        tokens = list(map(self._checked, ids))
        if not self._makes_embeddings:
            raise UnsupportedError('to embed, pass params={"embeddings": True}')
        with self._turn, self._gate:
            self._start_with(tokens, self._job)
            width = self._bind("width")()
            if not self._library.has("pooled_embedding"):
                return self._row(self._bind("only_embedding")(), width)
            if pooled := self._bind("pooled_embedding", "seq_id")(0):
                return self._row(pooled, self._scores() or width)
            read = self._bind("token_embedding", "i")
            return np.stack([self._row(read(index), width) for index in range(len(tokens))])

    def reset(self) -> None:
        """Forget the sequence."""
        with self._turn, self._gate:
            if self.position or self._is_encoded or not self._handles["context"]:
                self._new_context()  # the one way that every era and architecture has

    def _start_with(self, tokens: list[int], job: str) -> None:
        if not 0 < len(tokens) <= self.graph_size:
            raise UnsupportedError(
                f"this takes from one id to {self.graph_size}, as n_batch and n_ubatch allow"
            )
        self.reset()
        self._require_room(len(tokens))
        self._process(tokens, range(len(tokens)), job)

    @property
    def _job(self) -> str:
        return "encode" if self._has("encoder") else "decode"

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

    def _new_context(self) -> None:
        free(self._library, {"context": self._handles.pop("context", None)})
        with complaints_of(self._library) as complaints:
            self._handles["context"] = self._bind("new_context", "params")(self._params)
        self.position, self._is_encoded = 0, False
        if not self._handles["context"]:
            raise refusal(complaints[::-1], "llama.cpp could not make a context")
        if self._library.has("clear_cells"):
            self._overwrite_first_cells()

    def _overwrite_first_cells(self) -> None:
        """Until October 2023 the KV cache started as it came from malloc, and its first cells were
        read even while unused. A NaN there passes through the mask.
        """
        self._process(
            [0] * min(_CELLS_ALWAYS_READ, self._bind("context_size")()), range(1), "decode"
        )
        self._bind("clear_cells", "c0", "c1")(-1, -1)
        self.position = 0

    def _require_room(self, count: int) -> None:
        if not self._handles["context"]:
            raise LlamaError("the last reset failed, so the model has no context")
        if self.position + count > self.context_size:
            raise UnsupportedError(
                f"{self.position + count} ids do not fit a context of {self.context_size}:"
                " raise the parameter n_ctx"
            )

    def _process(self, tokens: list[int], wanted: range, job: str) -> None:
        ffi, count = self._library.ffi, len(tokens)
        batch = ffi.new("struct llama_batch *", {"n_tokens": count})
        sequence = ffi.new("llama_seq_id[]", count)
        arrays = {  # which must outlive the call
            "token": ffi.new("llama_token[]", tokens),
            "pos": ffi.new("llama_pos[]", list(range(self.position, self.position + count))),
            "logits": ffi.new("int8_t[]", [int(index in wanted) for index in range(count)]),
            "seq_id": sequence,
        }
        if hasattr(batch, "n_seq_id"):  # a token can be in several sequences
            arrays["n_seq_id"] = ffi.new("int32_t[]", [1] * count)
            arrays["seq_id"] = ffi.new("llama_seq_id *[]", [sequence] * count)
        for name, array in arrays.items():
            setattr(batch, name, array)
        status = self._bind(job, "batch")(batch[0])
        self.position += count
        if self._hook:
            self._hook.check()
        if status:
            raise LlamaError(f"llama_{job} failed with {status}")

    def _row(self, pointer: Any, length: int) -> Floats:
        if not pointer:
            raise LlamaError("llama.cpp gave no output")
        return np.frombuffer(self._library.ffi.buffer(pointer, 4 * length), np.float32).copy()
