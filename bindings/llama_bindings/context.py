"""A model's weights with a context: the sequences that it holds, and edits of them."""

import os
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from llama_bindings.batches import Entry, compute
from llama_bindings.devices import LISTS
from llama_bindings.errors import LlamaError, ParameterError, UnsupportedError
from llama_bindings.library import open_library
from llama_bindings.loaded import Loaded
from llama_bindings.loading import Overrides, complaints_of, free, load, refusal
from llama_bindings.parameters import Parameters, set_parameters
from llama_bindings.tensors import Hook, Tensor

_CELLS_ALWAYS_READ = 32


@dataclass(frozen=True)
class State:
    """What `save` gives. It suits a model of the same file, library and parameters."""

    data: bytes
    positions: tuple[int, ...]
    is_of_one_sequence: bool


class Context(Loaded):
    """Calls from several threads take turns.

    `params` sets fields of `llama_model_params` and `llama_context_params`, and `lora` and
    `lora_scale`; all others keep the library's defaults.
    `hook` is called with each tensor once it is computed, or with those that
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
        sequences: int = 1,
        hook: Callable[[Tensor], object] | None = None,
        hook_filter: Callable[[Tensor], bool] | None = None,
    ) -> None:
        lib = open_library(Path(library), Path(header) if header else None)
        if not lib.has("logits"):
            raise UnsupportedError("a Model needs llama.cpp of 28 September 2023 or later")
        if type(sequences) is not int or not 0 < sequences < 1 << 16:
            raise ParameterError(f"sequences takes a whole number from 1 up, not {sequences!r}")
        model_params, self._params = lib.bind("params")(), lib.bind("context_params")()
        plain = dict(params or {})
        lora, self._lora_scale = plain.pop("lora", None), plain.pop("lora_scale", 1.0)
        if isinstance(self._lora_scale, bool | str):
            raise ParameterError(f"lora_scale takes a number, not {self._lora_scale!r}")
        self._lists = []  # which must outlive the model
        for name in [name for name in LISTS if name in plain and hasattr(model_params, name)]:
            self._lists.append(LISTS[name](lib, str(plain.pop(name))))
            setattr(model_params, name, self._lists[-1][0])
        set_parameters(lib.ffi, [model_params, self._params], plain)
        if hasattr(self._params, "n_seq_max"):
            self._params.n_seq_max = max(sequences, self._params.n_seq_max)
        if self._params.n_batch < 1:
            raise ParameterError("n_batch takes a number from 1 up")
        self._batch_size: int = self._params.n_batch
        if lib.has("clear_cells"):
            self._params.n_batch = max(self._batch_size, _CELLS_ALWAYS_READ)
        self._hook = Hook(lib, self._params, hook, hook_filter) if hook else None
        super().__init__(lib, load(lib, Path(model), model_params, overrides or {}), "model")
        self._turn = threading.RLock()
        self._positions = [0] * sequences
        try:
            self._lora = None if lora is None else self._load_lora(str(lora))
            self._new_context()
        except LlamaError:
            self.close()
            raise
        self.vocab_size = self._bind("size")()
        self.context_size: int = self._bind("context_size")()
        if lib.has("batch_size"):  # llama.cpp lowers it to n_ctx, and aborts on a larger batch
            self._batch_size = min(self._batch_size, self._bind("batch_size")())
        self.graph_size = self._batch_size
        """The most ids that llama.cpp computes at once."""
        if lib.has("graph_size"):
            self.graph_size = min(self.graph_size, self._bind("graph_size")())

    @property
    def positions(self) -> tuple[int, ...]:
        """How many ids each sequence holds."""
        return tuple(self._positions)

    @property
    def position(self) -> int:
        return self._positions[0]

    def reset(self) -> None:
        """Forget all sequences."""
        with self._turn, self._gate:
            if self._is_used or not self._handles["context"]:
                self._new_context()  # the one way that every era and architecture has

    def truncate(self, length: int, *, sequence: int = 0) -> None:
        """Keep only the first ids. A recurrent state can be kept only whole, or not at all."""
        with self._turn, self._gate:
            self._require_span(sequence, length, 0)
            self._remove(sequence, length, self._end)
            self._positions[sequence] = length

    def copy(self, source: int, target: int) -> None:
        """Replace one sequence with a copy of another."""
        with self._turn, self._gate:
            self._require_span(source, 0, 0)
            if source != target:
                self.truncate(0, sequence=target)
                copy = self._on_memory("copy", "seq_id_src", "seq_id_dst", "p0", "p1")
                copy(source, target, 0, self._end)
                self._positions[target] = self._positions[source]

    def shift(self, start: int, count: int, *, sequence: int = 0) -> None:
        """Drop `count` ids from `start` on, and move the later ones up without evaluating them."""
        with self._turn, self._gate:
            self._require_span(sequence, start, count)
            if self._library.has("can_shift") and not self._on_memory("can_shift")():
                raise UnsupportedError("this model's cache cannot be shifted")
            self._remove(sequence, start, start + count)
            move = self._on_memory("move", "seq_id", "p0", "p1", "delta")
            move(sequence, start + count, self._positions[sequence], -count)
            self._positions[sequence] -= count

    def save(self, sequence: int | None = None) -> State:
        """The state of all sequences, or of one."""
        kind, ffi = "state" if sequence is None else "sequence_state", self._library.ffi
        with self._turn, self._gate:
            self._require_span(sequence or 0, 0, 0)
            data = np.empty(self._bind(f"{kind}_size", "seq_id")(sequence), np.uint8)
            write = self._bind(f"get_{kind}", "dst", "size", "seq_id")
            if not (size := write(ffi.from_buffer("uint8_t[]", data), data.size, sequence)):
                raise LlamaError("llama.cpp could not save the state")
            positions = self.positions if sequence is None else (self._positions[sequence],)
            return State(data[:size].tobytes(), positions, sequence is not None)

    def restore(self, state: State, *, sequence: int = 0) -> None:
        """Replace all sequences. The state of a single one replaces `sequence` alone."""
        kind = "sequence_state" if state.is_of_one_sequence else "state"
        with self._turn, self._gate:
            if state.is_of_one_sequence:
                self.truncate(0, sequence=sequence)
                replaced = slice(sequence, sequence + 1)
            elif len(state.positions) == len(self._positions):
                self.reset()
                replaced = slice(None)
            else:
                raise ParameterError(f"the state needs sequences={len(state.positions)}")
            self._is_used = True
            read = self._bind(f"set_{kind}", "src", "size", "dest_seq_id")
            data = self._library.ffi.from_buffer("uint8_t[]", state.data)
            if not read(data, len(state.data), sequence):
                raise LlamaError("llama.cpp could not restore the state")
            self._positions[replaced] = state.positions

    @property
    def _end(self) -> int:
        """The position that stands for any sequence's end. The first libraries lacked -1."""
        return 1 << 30 if self._library.has("clear_cells") else -1

    def _on_memory(self, job: str, *offered: str) -> Callable[..., Any]:
        """Until June 2025 these functions took the context, and since then its memory."""
        memory = self._bind("memory")() if self._library.takes(job, "mem") else None
        function = self._bind(job, "mem", *offered)
        return lambda *values: function(memory, *values)

    def _remove(self, sequence: int, start: int, end: int) -> None:
        remove = self._on_memory("remove", "seq_id", "p0", "p1")
        if remove(sequence, start, end) is False:  # old libraries return nothing
            raise UnsupportedError("this model's cache cannot drop a part of a sequence")

    def _require_span(self, sequence: int, start: int, count: int) -> None:
        if not self._handles["context"]:
            raise LlamaError("the last reset failed, so the model has no context")
        if not 0 <= sequence < len(self._positions):
            raise ParameterError(
                f"there is no sequence {sequence}: the model has sequences={len(self._positions)}"
            )
        if min(start, count) < 0 or start + count > self._positions[sequence]:
            raise ParameterError(f"sequence {sequence} holds {self._positions[sequence]} ids")

    def _require_room(self, counts: Mapping[int, int]) -> None:
        for sequence, count in counts.items():
            self._require_span(sequence, 0, 0)
            if (length := self._positions[sequence] + count) > self.context_size:
                raise UnsupportedError(
                    f"{length} ids do not fit a context of {self.context_size}:"
                    " raise the parameter n_ctx"
                )

    def _load_lora(self, path: str) -> Any:
        with complaints_of(self._library) as complaints:
            adapter = self._bind("load_lora", "path_lora")(os.fsencode(path))
        if not adapter:
            raise refusal(complaints, f"llama.cpp could not load {path}")
        return adapter

    def _new_context(self) -> None:
        free(self._library, {"context": self._handles.pop("context", None)})
        with complaints_of(self._library) as complaints:
            self._handles["context"] = self._bind("new_context", "params")(self._params)
        if not self._handles["context"]:
            raise refusal(complaints[::-1], "llama.cpp could not make a context")
        if self._lora:
            use = self._bind("use_lora", "adapter", "scale", "adapters", "n_adapters", "scales")
            if use(self._lora, self._lora_scale, [self._lora], 1, [self._lora_scale]):
                raise LlamaError("llama.cpp could not apply the LoRA")
        self._positions = [0] * len(self._positions)
        if self._library.has("clear_cells"):
            self._overwrite_first_cells()
        self._is_used = self._is_encoded = False

    def _overwrite_first_cells(self) -> None:
        """Until October 2023 the KV cache started as it came from malloc, and its first cells were
        read even while unused. A NaN there passes through the mask.
        """
        count = min(_CELLS_ALWAYS_READ, self._bind("context_size")())
        self._process([(0, 0, index == 0) for index in range(count)], "decode")
        self._bind("clear_cells", "c0", "c1")(-1, -1)
        self._positions[0] = 0

    def _process(self, entries: Sequence[Entry], job: str) -> None:
        placed = []
        for token, sequence, is_wanted in entries:
            placed.append((token, sequence, is_wanted, self._positions[sequence]))
            self._positions[sequence] += 1
        self._is_used = True
        status = compute(self._library, self._bind, placed, job)
        if self._hook:
            self._hook.check()
        if status:
            raise LlamaError(f"llama_{job} failed with {status}")
