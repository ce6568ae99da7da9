"""Read a user's file, or say in one line why not."""

import json
import os
from typing import Any

from llama_build import InputError

StrPath = str | os.PathLike[str]


def read_bytes(path: StrPath, limit: int) -> bytes:
    try:
        with open(path, "rb") as file:
            # A pipe has no size, so the read is bounded as well.
            if (
                os.fstat(file.fileno()).st_size <= limit
                and len(data := file.read(limit + 1)) <= limit
            ):
                return data
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    raise InputError(f"{path} is larger than the limit of {limit >> 20} MiB")


def read_text(path: StrPath, limit: int) -> str:
    try:
        return read_bytes(path, limit).decode("utf-8-sig")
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
    while True:
        while at < len(text) and text[at] in " \t\r\n\ufeff":
            at += 1
        if at == len(text):
            return values
        line, counted = line + text.count("\n", counted, at), at
        try:
            value, at = _DECODER.raw_decode(text, at)
        except (ValueError, RecursionError) as error:
            where, cause = getattr(error, "lineno", line), getattr(error, "msg", error)
            raise InputError(f"{name}, line {where}: not valid JSON ({cause})") from error
        values.append((line, value))
