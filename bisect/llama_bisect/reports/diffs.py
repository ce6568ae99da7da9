"""Show texts and their differences: whole in a file, and as a screenful on a terminal."""

import difflib
from collections.abc import Iterator, Sequence
from itertools import groupby

from llama_bisect.aspects import shared_start
from llama_bisect.quoting import printable
from llama_bisect.reports.document import Code

_MOST_ALIGNED = 2000  # lines; difflib takes quadratic time
_SCREEN, _IN_A_ROW, _WIDTH, _BEFORE_IT = 24, 8, 200, 60
_MORE = "… and more; --report and --json have it all"


def _lines(text: bytes) -> list[str]:
    return [printable(line) for line in text.decode(errors="surrogateescape").split("\n")]


def _around(line: str, column: int = 0) -> str:
    start = max(0, column - _BEFORE_IT) if len(line) > _WIDTH else 0
    return "…" * bool(start) + line[start : start + _WIDTH] + "…" * bool(line[start + _WIDTH :])


def excerpt(text: bytes, exact: bool = False) -> Code:
    """On a terminal, its start and its end."""
    lines, half = _lines(text), _SCREEN // 2
    shown = [*lines[:half], _MORE, *lines[-half:]] if len(lines) > _SCREEN else lines
    return Code("\n".join(lines), exact=exact, brief="\n".join(map(_around, shown)))


def _briefly(diff: Sequence[str]) -> Iterator[str]:
    """A long line is cut around the place where it leaves its counterpart."""
    runs = [list(run) for _, run in groupby(diff, key=lambda line: line[:1])]
    for at, run in enumerate(runs):
        beside = {"-": runs[at + 1 : at + 2], "+": runs[max(0, at - 1) : at]}.get(run[0][0], [])
        others = [line for each in beside for line in each if line[0] in "+-"]
        for number, line in enumerate(run[:_IN_A_ROW]):
            column = shared_start(line[1:], others[number][1:]) if others[number:] else 0
            yield line[0] + _around(line[1:], column)
        if rest := len(run[_IN_A_ROW:]):
            yield f"… {rest} more like these"


def as_diff(old_name: str, new_name: str, diff: Sequence[str]) -> Code:
    head, brief = [f"--- {old_name}", f"+++ {new_name}"], list(_briefly(diff))
    shown = brief[:_SCREEN] + [_MORE] * (len(brief) > _SCREEN)
    return Code("\n".join([*head, *diff]), "diff", brief="\n".join(head + shown))


def _unified(old: Sequence[str], new: Sequence[str]) -> list[str]:
    start = max(0, shared_start(old, new) - 2)
    kept = max(0, shared_start(reversed(old[start:]), reversed(new[start:])) - 2)
    old, new = old[start : len(old) - kept], new[start : len(new) - kept]
    lines = []
    for at in range(0, max(len(old), len(new)), _MOST_ALIGNED):
        sides = old[at : at + _MOST_ALIGNED], new[at : at + _MOST_ALIGNED]
        diff = list(difflib.unified_diff(*sides, n=2, lineterm=""))[2:]
        lines += ["…" if line.startswith("@@") else line for line in diff]
    return lines[1:]  # only a gap between two hunks is marked


def text_diff(before: tuple[str, bytes], after: tuple[str, bytes]) -> Iterator[Code]:
    """Compare two named texts line by line, and yield nothing if they are equal."""
    if lines := _unified(_lines(before[1]), _lines(after[1])):
        yield as_diff(before[0], after[0], lines)
