"""Put a vocabulary into a model that costs nothing to run, and whose logits never change.

All of its weights are zero, so its logits are its output's bias, whatever the kernels do.
"""

import contextlib
import re
import zlib
from collections.abc import Sequence
from pathlib import Path

from llama_bisect.inputs.gguf_metadata import TEMPLATE_KEY, Entries, read_entries
from llama_bisect.inputs.model import ModelFile
from llama_build import Host, InputError
from llama_build.cache import digest

_ARCHITECTURE = "phi2"  # the oldest whose output has a bias
_WIDTH, _CONTEXT = 32, 32768
_A_WORD = re.compile("(?:▁|Ġ)?[a-z]+".encode())
_STEEPNESS, _BELOW_THE_WORDS = 1.2, 20


def by_likelihood(tokens: Sequence[bytes]) -> tuple[list[int], int]:
    """All ids, the likeliest first, and how many plain words they start with.

    Bytes and special tokens come last: a server can refuse a text that is made of those.
    """
    is_a_word = [bool(_A_WORD.fullmatch(token)) for token in tokens]
    order = sorted(range(len(tokens)), key=lambda at: (not is_a_word[at], zlib.crc32(tokens[at])))
    return order, sum(is_a_word)


def write_with_tiny_weights(
    path: Path, entries: Entries, tokens: Sequence[bytes], template: str
) -> None:
    """A `template` replaces the model's own."""
    import gguf
    import numpy as np

    writer = gguf.GGUFWriter(path, _ARCHITECTURE)
    writer.add_context_length(_CONTEXT)
    writer.add_embedding_length(_WIDTH)
    writer.add_feed_forward_length(_WIDTH)
    writer.add_block_count(1)
    writer.add_head_count(1)
    writer.add_layer_norm_eps(1e-5)
    writer.add_string(TEMPLATE_KEY, template)
    for name in ("token_embd", "output"):
        writer.add_tensor(f"{name}.weight", np.zeros((len(tokens), _WIDTH), np.float16))
    (order, words), ranks = by_likelihood(tokens), np.arange(len(tokens))
    logits = np.empty(len(tokens), np.float32)
    logits[order] = -_STEEPNESS * np.log1p(ranks) - _BELOW_THE_WORDS * (ranks >= words)
    writer.add_tensor("output.bias", logits)
    rows = {"attn_qkv": 3 * _WIDTH, "attn_output": _WIDTH, "ffn_up": _WIDTH, "ffn_down": _WIDTH}
    shapes = {f"blk.0.{name}": (count, _WIDTH) for name, count in rows.items()}
    for name, shape in {**shapes, "blk.0.attn_norm": (_WIDTH,), "output_norm": (_WIDTH,)}.items():
        writer.add_tensor(f"{name}.weight", np.zeros(shape, np.float32))
        writer.add_tensor(f"{name}.bias", np.zeros(shape[0], np.float32))
    # The name can change how a tokenizer behaves.
    keys = [key for key in entries.by_key if key.startswith("tokenizer.") or key == "general.name"]
    keys = [key for key in keys if not (template and key.startswith(TEMPLATE_KEY))]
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


def with_tiny_weights(host: Host, model: ModelFile, template: str = "") -> ModelFile:
    def write(folder: Path) -> None:
        tokens = model.metadata().get("tokenizer.ggml.tokens", ())
        if not tokens or (entries := read_entries(model.path)).version == 1:
            raise InputError(f"{model.path} is too old, or has no vocabulary")
        write_with_tiny_weights(folder / "tiny.gguf", entries, tokens, template)
        model.require_unchanged()

    key = digest(model.key, "fixed logits", template)
    return ModelFile(host.cache.ensure("models", key, write).path / "tiny.gguf", key, _ARCHITECTURE)
