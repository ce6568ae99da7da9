"""Give llama.cpp a batch to compute, in either of the two ways that its `llama.h` has had."""

from collections.abc import Callable, Sequence
from typing import Any

from llama_bindings.library import Library

Entry = tuple[int, int, bool]
"""An id, its sequence, and whether its output is wanted."""
Placed = Sequence[tuple[int, int, bool, int]]
"""Entries, each with its position."""
Bind = Callable[..., Callable[..., Any]]


def _as_a_struct(ffi: Any, bind: Bind, entries: Placed, job: str) -> int:
    count = len(entries)
    tokens, sequences, wanted, positions = map(list, zip(*entries, strict=True))
    batch = ffi.new("struct llama_batch *", {"n_tokens": count})
    owners = ffi.new("llama_seq_id[]", sequences)
    arrays = {  # which must outlive the call
        "token": ffi.new("llama_token[]", tokens),
        "pos": ffi.new("llama_pos[]", positions),
        "logits": ffi.new("int8_t[]", list(map(int, wanted))),
        "seq_id": owners,
    }
    if hasattr(batch, "n_seq_id"):  # a token can be in several sequences
        arrays["n_seq_id"] = ffi.new("int32_t[]", [1] * count)
        arrays["seq_id"] = ffi.new("llama_seq_id *[]", [owners + at for at in range(count)])
    for name, array in arrays.items():
        setattr(batch, name, array)
    return int(bind(job, "batch")(batch[0]))


def _token_by_token(ffi: Any, bind: Bind, entries: Placed, job: str) -> int:
    add = bind("add_token", "batch", "seq_id", "id")
    set_position = bind("set_position", "batch", "idx", "pos")
    set_output = bind("set_output", "batch", "idx", "value")
    kind = ffi.typeof("enum llama_process_type").relements[f"LLAMA_PROCESS_TYPE_{job.upper()}"]
    batch = bind("new_batch")()
    try:
        for token, sequence, is_wanted, position in entries:
            if (index := int(add(batch, sequence, token))) < 0:
                return index
            set_position(batch, index, ffi.new("llama_pos *", position))
            set_output(batch, index, is_wanted)
        return int(bind("process", "type", "batch")(kind, batch))
    finally:
        bind("free_batch", "batch")(batch)


def compute(library: Library, bind: Bind, entries: Placed, job: str) -> int:
    """Return llama.cpp's status. `bind` supplies the context, and `job` is `decode` or `encode`."""
    way = _token_by_token if library.has("process") and not library.has(job) else _as_a_struct
    return way(library.ffi, bind, entries, job)
