"""Make small GGUFs out of a model's metadata, which is copied byte for byte."""

import math
import struct
from collections.abc import Mapping
from pathlib import Path

from llama_bisect.inputs.gguf_metadata import Entries

_ALIGNMENT = 32
_UINT32, _FLOAT32, _STRING = 4, 6, 8
_WIDTH = 32
_TEMPLATE = "tokenizer.chat_template"
_LAYOUT_KEYS = ("split.", "general.alignment")


def _string(text: str) -> bytes:
    return struct.pack("<Q", len(text.encode())) + text.encode()


def _entry(key: str, value: str | int | float) -> bytes:
    if isinstance(value, str):
        return _string(key) + struct.pack("<I", _STRING) + _string(value)
    kind, code = (_UINT32, "I") if isinstance(value, int) else (_FLOAT32, "f")
    return _string(key) + struct.pack(f"<I{code}", kind, value)


def _write(
    path: Path, version: int, entries: list[bytes], shapes: Mapping[str, tuple[int, ...]]
) -> None:
    """Every tensor is of f32 zeros."""
    counts = struct.pack("<II" if version == 1 else "<QQ", len(shapes), len(entries))
    parts, offset = [b"GGUF", struct.pack("<I", version), counts, *entries], 0
    for name, shape in shapes.items():
        parts += [_string(name), struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, 0, offset)]
        offset += 4 * math.prod(shape)
    header = b"".join(parts)
    path.write_bytes(header + bytes(-len(header) % _ALIGNMENT + offset))


def write_without_tensors(path: Path, entries: Entries) -> None:
    """llama.cpp wants a file to hold all that it lists, even to load only its vocabulary."""
    kept = [data for key, data in entries.by_key.items() if not key.startswith(_LAYOUT_KEYS)]
    _write(path, entries.version, kept, {})


def write_with_tiny_weights(path: Path, entries: Entries, tokens: int, template: str) -> None:
    """A Llama of one layer around the vocabulary, for a program that will not start without one.

    A `template` replaces the model's own.
    """
    settings: dict[str, str | int | float] = {
        "general.architecture": "llama",
        "llama.context_length": 4096,
        "llama.embedding_length": _WIDTH,
        "llama.feed_forward_length": _WIDTH,
        "llama.block_count": 1,
        "llama.attention.head_count": 1,
        "llama.attention.layer_norm_rms_epsilon": 1e-5,
    }
    # The name can change how a tokenizer behaves.
    keys = [key for key in entries.by_key if key.startswith("tokenizer.") or key == "general.name"]
    if template:
        settings[_TEMPLATE] = template
        keys = [key for key in keys if not key.startswith(_TEMPLATE)]
    kept = [entries.by_key[key] for key in keys]
    shapes: dict[str, tuple[int, ...]] = {"token_embd.weight": (_WIDTH, tokens)}
    for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"):
        shapes[f"{name}.weight"] = (_WIDTH,)
    for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
        shapes[f"blk.0.{name}.weight"] = (_WIDTH, _WIDTH)
    _write(path, entries.version, [*(_entry(*item) for item in settings.items()), *kept], shapes)
