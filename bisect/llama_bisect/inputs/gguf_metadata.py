"""Read a GGUF's metadata and nothing else, and copy it byte for byte into small GGUFs.

gguf's own reader takes 20 s for a large vocabulary.
"""

import contextlib
import math
import mmap
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llama_build.errors import InputError

# struct's codes by GGUFValueType. Importing gguf for these would load numpy on every run.
_SCALARS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}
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
_FIRST_SHARD = re.compile(r"(.*)-00001-of-(\d{5})\.gguf")
_USUAL_ALIGNMENT = 32
TEMPLATE_KEY = "tokenizer.chat_template"
_LAYOUT_KEYS = ("split.", "general.alignment")


@dataclass(frozen=True)
class Entries:
    """The metadata as the file has it."""

    version: int
    by_key: dict[str, bytes]


@dataclass(frozen=True)
class Weight:
    """Where a tensor's bytes lie."""

    path: Path
    kind: int
    start: int
    size: int

    def read(self) -> bytes:
        with self.path.open("rb") as file:
            file.seek(self.start)
            return file.read(self.size)


class Truncated(InputError):
    pass


class _Reader:
    """Reads a file from its start, and raises `InputError` if it is damaged or `Truncated`."""

    def __init__(self, data: mmap.mmap | bytes, name: object) -> None:
        self._data, self._name, self._at = data, name, 4
        self._if_short = f"{name} is a truncated GGUF: download or convert it again"
        self.version = self._number("I")
        if self.version in _BIG_ENDIAN_VERSIONS:
            raise InputError(f"{name} is a big-endian GGUF: use a little-endian one")
        if self.version not in (1, 2, 3):
            raise InputError(f"{name} is a damaged GGUF: its version is {self.version}")
        self._size = "I" if self.version == 1 else "Q"
        self.tensors, self._keys = self._numbers(self._size, 2)

    def _numbers(self, code: str, count: int) -> list[Any]:
        start, self._at = self._at, self._at + count * struct.calcsize(f"<{code}")
        if self._at > len(self._data):
            raise Truncated(self._if_short)
        return list(struct.unpack_from(f"<{count}{code}", self._data, start))

    def _number(self, code: str) -> Any:
        return self._numbers(code, 1)[0]

    def _strings(self, count: int) -> list[bytes]:
        length = struct.Struct(f"<{self._size}")
        data, at, end = self._data, self._at, len(self._data)
        strings = []
        for _ in range(count):
            start = at + length.size
            if start > end or (at := start + length.unpack_from(data, at)[0]) > end:
                raise Truncated(self._if_short)
            strings.append(data[start:at])
        self._at = at
        return strings

    def _values(self, kind: int, count: int) -> list[Any]:
        if kind == _STRING:
            return self._strings(count)
        if kind == _ARRAY:
            return [self._values(self._number("I"), self._number(self._size)) for _ in range(count)]
        if kind not in _SCALARS:
            raise ValueError(f"it has a value of type {kind}")
        return self._numbers(_SCALARS[kind], count)

    def entries(self) -> Iterator[tuple[str, Any, bytes]]:
        """Each key, with its value and the bytes that hold both."""
        for _ in range(self._keys):
            start, key = self._at, self._strings(1)[0].decode(errors="backslashreplace")
            try:
                [value] = self._values(self._number("I"), 1)
            except (ValueError, RecursionError) as error:
                raise InputError(f"{self._name} is a damaged GGUF: {error}") from error
            yield key, value, self._data[start : self._at]

    def weights(self, path: Path, alignment: int) -> dict[str, Weight]:
        """The index of tensors follows the entries. The file must hold the data that it lists."""
        from gguf import GGML_QUANT_SIZES

        index = {}
        for _ in range(self.tensors):
            name = self._strings(1)[0].decode(errors="backslashreplace")
            elements = math.prod(self._numbers(self._size, min(self._number("I"), 8)))
            block, size = GGML_QUANT_SIZES.get(kind := self._number("I"), (1, 0))
            index[name] = kind, self._number("Q"), elements // block * size
        if self._at + max(offset + size for _, offset, size in index.values()) > len(self._data):
            raise Truncated(self._if_short)
        start = self._at + -self._at % alignment
        return {
            name: Weight(path, kind, start + offset, size)
            for name, (kind, offset, size) in index.items()
        }


def _has_usual_type(key: str, value: Any) -> bool:
    if key in _ITEM_TYPES:  # an array's items are all of one type
        return isinstance(value, list) and (not value or type(value[0]) in _ITEM_TYPES[key])
    kinds = [kind for keys, kind in _VALUE_TYPES.items() if re.fullmatch(keys, key)]
    return not kinds or type(value) in kinds


@contextlib.contextmanager
def _mapped(path: Path) -> Iterator[mmap.mmap]:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        yield data


def read_metadata(path: Path) -> Metadata:
    """Raise `InputError` if the file is damaged or cut short, in its tensors too."""
    with _mapped(path) as data:
        reader, metadata = _Reader(data, path), {}
        for key, value, _ in reader.entries():
            metadata[key if _has_usual_type(key, value) else key + WRONG_TYPE] = value
        if reader.tensors:
            reader.weights(path, _USUAL_ALIGNMENT)
    return metadata


def read_weights(path: Path) -> dict[str, Weight]:
    with _mapped(path) as data:
        reader = _Reader(data, path)
        given = [value for key, value, _ in reader.entries() if key == "general.alignment"]
        return reader.weights(path, [*given, _USUAL_ALIGNMENT][0]) if reader.tensors else {}


def entries_of(data: mmap.mmap | bytes, name: object) -> Entries | None:
    """Return None if the metadata goes on beyond these first bytes of a file."""
    try:
        reader = _Reader(data, name)
        return Entries(reader.version, {key: raw for key, _, raw in reader.entries()})
    except Truncated:
        return None


def read_entries(path: Path) -> Entries:
    with _mapped(path) as data:
        if entries := entries_of(data, path):
            return entries
    raise Truncated(f"{path} is a truncated GGUF, cut within its metadata: download more of it")


def count_tensors(path: Path) -> int:
    with _mapped(path) as data:
        return int(_Reader(data, path).tensors)


def architecture(metadata: Metadata) -> str:
    name = metadata.get("general.architecture")
    return name.decode(errors="replace") if isinstance(name, bytes) else "llama"


def shard_names(first: str) -> list[str]:
    if not (name := _FIRST_SHARD.fullmatch(first)):
        return [first]
    return [f"{name[1]}-{n:05}-of-{name[2]}.gguf" for n in range(1, int(name[2]) + 1)]


def write_without_tensors(path: Path, entries: Entries) -> None:
    """llama.cpp wants a file to hold all that it lists, even to load only its vocabulary.

    The copy keeps its version, which decides who can load it; gguf writes only the newest.
    """
    kept = [data for key, data in entries.by_key.items() if not key.startswith(_LAYOUT_KEYS)]
    size = 4 if entries.version == 1 else 8
    counts = bytes(size) + len(kept).to_bytes(size, "little")
    data = b"".join([b"GGUF", entries.version.to_bytes(4, "little"), counts, *kept])
    path.write_bytes(data + bytes(-len(data) % 32))
