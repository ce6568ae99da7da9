"""Read which libraries a Linux library needs, and where it says that they are."""

import mmap
import os
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

_START = b"\x7fELF\x02\x01"  # of a little-endian file for 64 bits
_DYNAMIC_SECTION = 6
_NEEDED, _RPATH, _RUNPATH = 1, 15, 29


class Dependencies(NamedTuple):
    names: Sequence[str] = ()
    folders: Sequence[Path] = ()


def _dynamic_strings(data: mmap.mmap) -> list[tuple[int, str]]:
    table, entry_size, count = struct.unpack_from("<40xQ10xHH", data)
    sections = [
        struct.unpack_from("<4xI16xQQI", data, table + index * entry_size) for index in range(count)
    ]
    found = []
    for kind, offset, size, strings in sections:
        if kind == _DYNAMIC_SECTION:
            for tag, value in struct.iter_unpack("<qQ", data[offset : offset + size]):
                if tag in (_NEEDED, _RPATH, _RUNPATH):
                    start = sections[strings][1] + value
                    found.append((tag, os.fsdecode(data[start : data.find(b"\0", start)])))
    return found


def dependencies(library: Path) -> Dependencies:
    """A file of another format, or a damaged one, has none: the loader will judge it."""
    with library.open("rb") as file:
        if file.read(len(_START)) != _START:
            return Dependencies()
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            try:
                strings = _dynamic_strings(data)
            except (struct.error, IndexError, OverflowError):
                return Dependencies()
    folders = [
        Path(folder.replace("${ORIGIN}", "$ORIGIN").replace("$ORIGIN", str(library.parent)))
        for tag, text in strings
        if tag != _NEEDED
        for folder in text.split(":")
    ]
    names = [text for tag, text in strings if tag == _NEEDED]
    return Dependencies(names, list(filter(Path.is_absolute, folders)))
