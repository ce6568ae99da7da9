"""Read a GGUF's metadata and nothing else, and copy it byte for byte into small GGUFs.

gguf's own reader takes 20 s for a large vocabulary.
"""

import contextlib
import mmap
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llama_build import InputError

# By GGUFValueType. Importing gguf for these would load numpy on every run.
_SCALARS = {
    0: "B",
    1: "b",
    2: "H",
    3: "h",
    4: "I",
    5: "i",
    6: "f",
    7: "?",
    10: "Q",
    11: "q",
    12: "d",
}
_STRING, _ARRAY = 8, 9

Metadata = dict[str, Any]
"""Strings are bytes, since tokens need not be UTF-8. A tokenizer key's value has its usual type."""

WRONG_TYPE = " (of the wrong type)"
"""Ends the name under which any other value is kept. Whether it loads is llama.cpp's to say."""

_VALUE_TYPES = {
    r"tokenizer\.ggml\.(model|pre)|tokenizer\.chat_template(\..+)?": bytes,
    r"tokenizer\.ggml\.(\w+_token_id|token_type_count)": int,
    r"tokenizer\.ggml\.(add_\w+|remove_extra_whitespaces)": bool,
}
_ITEM_TYPES = {
    "tokenizer.ggml.tokens": (bytes,),
    "tokenizer.ggml.merges": (bytes,),
    "tokenizer.ggml.token_type": (int,),
    "tokenizer.ggml.scores": (float, int),
}
_BIG_ENDIAN_VERSIONS = (1 << 24, 2 << 24, 3 << 24)
_WIDTH = 32
_TEMPLATE = "tokenizer.chat_template"
_LAYOUT_KEYS = ("split.", "general.alignment")


@dataclass(frozen=True)
class Entries:
    """The metadata as the file has it."""

    version: int
    by_key: dict[str, bytes]


class Truncated(InputError):
    pass


class _BigEndian(Exception):
    pass


class _Reader:
    def __init__(self, data: mmap.mmap | bytes) -> None:
        self._data, self.at = data, 4
        version = self.version = self.number("I")
        if version in _BIG_ENDIAN_VERSIONS:
            raise _BigEndian
        if version not in (1, 2, 3):
            raise ValueError(f"its version is {version}")
        self.size_code = "I" if version == 1 else "Q"

    def numbers(self, code: str, count: int) -> list[Any]:
        start, self.at = self.at, self.at + count * struct.calcsize(f"<{code}")
        if self.at > len(self._data):
            raise EOFError
        return list(struct.unpack_from(f"<{count}{code}", self._data, start))

    def number(self, code: str) -> Any:
        return self.numbers(code, 1)[0]

    def strings(self, count: int) -> list[bytes]:
        length = struct.Struct(f"<{self.size_code}")
        data, at, end = self._data, self.at, len(self._data)
        strings = []
        for _ in range(count):
            start = at + length.size
            if start > end:
                raise EOFError
            at = start + length.unpack_from(data, at)[0]
            if at > end:
                raise EOFError
            strings.append(data[start:at])
        self.at = at
        return strings

    def values(self, kind: int, count: int) -> list[Any]:
        if kind == _STRING:
            return self.strings(count)
        if kind == _ARRAY:
            return [
                self.values(self.number("I"), self.number(self.size_code)) for _ in range(count)
            ]
        if kind not in _SCALARS:
            raise ValueError(f"it has a value of type {kind}")
        return self.numbers(_SCALARS[kind], count)

    def entry(self) -> tuple[str, Any]:
        key = self.strings(1)[0].decode(errors="backslashreplace")
        return key, self.values(self.number("I"), 1)[0]

    def data_size(self, tensors: int) -> int:
        """The bytes of tensor data that the index of tensors promises."""
        from gguf import GGML_QUANT_SIZES

        end = 0
        for _ in range(tensors):
            self.strings(1)
            elements = 1
            for extent in self.numbers(self.size_code, min(self.number("I"), 8)):
                elements *= extent
            block, size = GGML_QUANT_SIZES.get(self.number("I"), (1, 0))
            end = max(end, self.number("Q") + elements // block * size)
        return end


def _has_usual_type(key: str, value: Any) -> bool:
    if key in _ITEM_TYPES:  # an array's items are all of one type
        return isinstance(value, list) and (not value or type(value[0]) in _ITEM_TYPES[key])
    return all(
        type(value) is kind for keys, kind in _VALUE_TYPES.items() if re.fullmatch(keys, key)
    )


@contextlib.contextmanager
def _reading(name: object) -> Iterator[None]:
    try:
        yield
    except _BigEndian:
        raise InputError(f"{name} is a big-endian GGUF: use a little-endian one") from None
    except EOFError:
        raise Truncated(f"{name} is a truncated GGUF: download or convert it again") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name} is a damaged GGUF: {error}") from error


@contextlib.contextmanager
def _mapped(path: Path) -> Iterator[mmap.mmap]:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        yield data


def read_metadata(path: Path) -> Metadata:
    """Raise `InputError` if the file is damaged or cut short, in its tensors too."""
    with _mapped(path) as data, _reading(path):
        reader = _Reader(data)
        tensors, count = reader.numbers(reader.size_code, 2)
        metadata = {}
        for _ in range(count):
            key, value = reader.entry()
            metadata[key if _has_usual_type(key, value) else key + WRONG_TYPE] = value
        if tensors and reader.data_size(tensors) + reader.at > len(data):
            raise EOFError
    return metadata


def entries_of(data: mmap.mmap | bytes, name: object) -> Entries | None:
    """None if the metadata goes on beyond these first bytes of a file."""
    with _reading(name), contextlib.suppress(EOFError):
        reader, by_key = _Reader(data), {}
        _, count = reader.numbers(reader.size_code, 2)
        for _ in range(count):
            start = reader.at
            key, _ = reader.entry()
            by_key[key] = data[start : reader.at]
        return Entries(reader.version, by_key)
    return None


def read_entries(path: Path) -> Entries:
    with _mapped(path) as data:
        if entries := entries_of(data, path):
            return entries
    raise Truncated(f"{path} is a truncated GGUF, cut within its metadata: download more of it")


def count_tensors(path: Path) -> int:
    """Of a file that `read_metadata` accepts."""
    with _mapped(path) as data:
        reader = _Reader(data)
        return int(reader.number(reader.size_code))


def architecture(metadata: Metadata) -> str:
    name = metadata.get("general.architecture")
    return name.decode(errors="replace") if isinstance(name, bytes) else "llama"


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
