"""Token ids, as people copy them."""

import os
import re

from llama_bisect.inputs.files import read_bytes
from llama_build import InputError

_FILE_LIMIT = 64 << 20
_NUMBER = r"[0-9]{1,10}"


def _from_table(rows: list[list[str]]) -> list[str]:
    header = [re.sub(r"[\W_]+", " ", cell).strip().lower() for cell in rows[0]]
    columns = [i for i, name in enumerate(header) if re.fullmatch(r"(token ?)?ids?", name)]
    if len(columns) != 1:
        raise InputError("a table of ids needs a header with one column named ID or Token ID")
    body = [row for row in rows[1:] if not all(re.fullmatch(r":?-*:?", cell) for cell in row)]
    if rows[0] in body:
        raise InputError("there are two tables of ids: give only the right one")
    return ["".join(row[columns[0] : columns[0] + 1]) for row in body]


def parse_ids(text: str) -> tuple[int, ...]:
    """Read `1, 2`, `1 2`, `[1, 2]`, llama-tokenize's output or a Markdown table."""
    lines = [line.strip() for line in text.splitlines()]
    if listed := re.findall(rf"^[ \t]*({_NUMBER}) -> ['(]", text, re.MULTILINE):
        words = listed
    elif rows := [re.split(r"(?<!\\)\|", line.removeprefix("|")) for line in lines if "|" in line]:
        words = _from_table([[cell.strip(" \t`") for cell in row] for row in rows])
    else:
        bare = " ".join(
            x for x in lines if not x.startswith(("```", "Total number of tokens"))
        ).strip()
        if not bare:
            raise InputError("no ids were given; write [] for none")
        if bare[0] + bare[-1] in ("[]", "()", "{}"):
            bare = bare[1:-1]
        words = re.findall(r"[^\s,;]+", bare)
    for word in words:
        if not re.fullmatch(_NUMBER, word):
            raise InputError(f"{word[:40]!r} is not a token id")
    return tuple(map(int, words))


def read_ids(argument: str) -> tuple[int, ...]:
    if not argument.isdigit() and os.path.exists(argument):
        # llama-tokenize prints pieces as they are, so its output need not be UTF-8.
        argument = read_bytes(argument, _FILE_LIMIT).decode("utf-8-sig", errors="replace")
    try:
        return parse_ids(argument)
    except InputError as error:
        missing = re.fullmatch(r"\S+\.[A-Za-z]+", argument)
        raise InputError(f"--expect: {error}" + ", nor a file" * bool(missing)) from error
