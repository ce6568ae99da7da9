"""Make small GGUFs out of a model's metadata, which is copied byte for byte."""

import contextlib
from pathlib import Path

from llama_bisect.inputs.gguf_metadata import Entries

_WIDTH = 32
_TEMPLATE = "tokenizer.chat_template"
_LAYOUT_KEYS = ("split.", "general.alignment")


def write_without_tensors(path: Path, entries: Entries) -> None:
    """llama.cpp wants a file to hold all that it lists, even to load only its vocabulary.

    The copy keeps its version, which decides who can load it; gguf writes only the newest.
    """
    kept = [data for key, data in entries.by_key.items() if not key.startswith(_LAYOUT_KEYS)]
    size = 4 if entries.version == 1 else 8
    counts = bytes(size) + len(kept).to_bytes(size, "little")
    data = b"".join([b"GGUF", entries.version.to_bytes(4, "little"), counts, *kept])
    path.write_bytes(data + bytes(-len(data) % 32))


def write_with_tiny_weights(path: Path, entries: Entries, tokens: int, template: str) -> None:
    """A Llama of one layer around the vocabulary, for a program that will not start without one.

    A `template` replaces the model's own.
    """
    import gguf
    import numpy as np

    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(4096)
    writer.add_embedding_length(_WIDTH)
    writer.add_feed_forward_length(_WIDTH)
    writer.add_block_count(1)
    writer.add_head_count(1)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_string(_TEMPLATE, template)
    writer.add_tensor("token_embd.weight", np.zeros((tokens, _WIDTH), np.float32))
    for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"):
        writer.add_tensor(f"{name}.weight", np.zeros(_WIDTH, np.float32))
    for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
        writer.add_tensor(f"blk.0.{name}.weight", np.zeros((_WIDTH, _WIDTH), np.float32))
    # The name can change how a tokenizer behaves.
    keys = [key for key in entries.by_key if key.startswith("tokenizer.") or key == "general.name"]
    keys = [key for key in keys if not (template and key.startswith(_TEMPLATE))]
    # gguf refuses empty arrays and is slow on long ones, so it only counts these entries.
    for key in keys:
        writer.add_bool(key, True)
    with contextlib.closing(writer):
        writer.write_header_to_file()
        assert writer.fout
        for key in keys:
            del writer.kv_data[0][key]
            writer.fout[0].write(entries.by_key[key])
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
