"""Read a user's file, or say in one line why not; and find the JSON in a text."""

import codecs
import io
import json
import os
import re
import sys
from collections.abc import Iterator
from typing import Any, BinaryIO

from llama_build import InputError

StrPath = str | os.PathLike[str]

_CHUNK = 1 << 20  # `read(n)` takes n bytes of memory, however short the file is
_VALUE_START = re.compile("[^ \t\r\n\ufeff]")
_OBJECT_START = re.compile(r'\{\s*"')


def _read_up_to(file: BinaryIO, name: StrPath, limit: int) -> bytes:
    too_large = InputError(f"{name} is larger than the limit of {limit >> 20} MiB")
    if os.fstat(file.fileno()).st_size > limit:
        raise too_large
    data = io.BytesIO()
    while chunk := file.read(_CHUNK):
        data.write(chunk)
        if data.tell() > limit:  # a pipe has no size to check beforehand
            raise too_large
    return data.getvalue()


def read_bytes(path: StrPath, limit: int) -> bytes:
    try:
        with open(path, "rb") as file:
            return _read_up_to(file, path, limit)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error


def read_stdin(limit: int) -> bytes:
    if not sys.stdin:
        raise InputError("standard input is closed")
    return _read_up_to(sys.stdin.buffer, "standard input", limit)


def read_text(path: StrPath, limit: int, errors: str = "strict") -> str:
    data = read_bytes(path, limit)
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or b"\0" in data[:2]:
        raise InputError(f"{path} is UTF-16 or binary: save it as UTF-8")
    try:
        return data.decode("utf-8-sig", errors)
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 (byte {error.start}): save it as UTF-8") from error


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(record := dict(pairs)) < len(pairs):
        raise ValueError("a key is given twice")
    return record


_DECODER = json.JSONDecoder(object_pairs_hook=_unique)


def parse_json(text: str, name: StrPath) -> list[tuple[int, Any]]:
    """The values of a JSON or JSON Lines file, each with the line on which it starts."""
    values: list[tuple[int, Any]] = []
    at, line, counted = 0, 1, 0
    while start := _VALUE_START.search(text, at):
        at = start.start()
        line, counted = line + text.count("\n", counted, at), at
        try:
            value, at = _DECODER.raw_decode(text, at)
        except (ValueError, RecursionError) as error:
            where, cause = getattr(error, "lineno", line), getattr(error, "msg", error)
            raise InputError(f"{name}, line {where}: not valid JSON ({cause})") from error
        values.append((line, value))
    return values


def split_at_objects(text: str) -> Iterator[str | dict[str, Any]]:
    """The outermost JSON objects in what a program printed, and the text around them."""
    decoder, told, position = json.JSONDecoder(), 0, 0
    while start := _OBJECT_START.search(text, position):
        try:
            found, position = decoder.raw_decode(text, start.start())
        except json.JSONDecodeError as error:
            position = max(error.pos, start.end())
        except (RecursionError, ValueError):  # too deep, or a number too long, to be a reply
            break
        else:
            yield from (text[told : start.start()], found)
            told = position
    yield text[told:]
