"""Blocks as GitHub's Markdown."""

import re
from collections.abc import Iterable, Sequence

from llama_bisect.quoting import printable, visible
from llama_bisect.reports.align import Token
from llama_bisect.reports.document import (
    Block,
    Code,
    Facts,
    Grid,
    Heading,
    Paragraph,
    Table,
    Tokens,
    excerpt,
)

_MOST_ROWS, _MOST_TOKENS = 200, 50
_OUR_LINK = re.compile(r"https://github\.com/[\w./-]+")


def _plain(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|~#$]|&(?=\S)|^[-+=]", r"\\\g<0>", printable(text))


def _fence(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def _span(text: str) -> str:
    text = printable(text)
    if not text:
        return ""
    # Markdown strips one space from both ends, and a backtick at an end would join the fence.
    padded = "`" in (text[0], text[-1]) or (text[0] == text[-1] == " " and bool(text.strip()))
    return f"{_fence(text, 1)}{' ' * padded}{text}{' ' * padded}{_fence(text, 1)}"


def _literal(text: str) -> str:
    return _span(text).replace("|", "\\|")


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [list(map(_plain, header)), ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _cell(tokens: tuple[Token, ...]) -> str:
    shown = (f"{token} {_literal(visible(piece))}" for token, piece in tokens[:_MOST_TOKENS])
    return ", ".join(shown) + ", …" * (len(tokens) > _MOST_TOKENS)


def _block(block: Block) -> str:
    match block:
        case Heading(text):
            return f"### {_plain(text)}"
        case Paragraph(text, strong):
            return f"**{_plain(text)}**" if strong else _plain(text)
        case Facts(items):
            return "\n".join(
                f"- {_plain(k)}: {v if _OUR_LINK.fullmatch(v) else _span(v)}" for k, v in items
            )
        case Code(text, language):
            body = "\n".join(map(printable, text.split("\n")))
            return f"{_fence(body, 3)}{language}\n{body}\n{_fence(body, 3)}"
        case Table(header, rows, literal):
            return _table(
                header,
                (
                    [_literal(c) if i == literal else _plain(c) for i, c in enumerate(r)]
                    for r in rows
                ),
            )
        case Tokens(names, rows):
            shown = (
                ["", f"… {row} more rows"]
                if isinstance(row, int)
                else ["≠" * row.differs, *map(_cell, row.cells)]
                for row in excerpt(rows, _MOST_ROWS)
            )
            return _table(["", *names], shown)
        case Grid(names, rows):
            return _table(
                ["Case", *names],
                ([_literal(case), *(str(n + 1) for n in row)] for case, row in rows),
            )


def to_markdown(blocks: Iterable[Block]) -> str:
    return "\n\n".join(map(_block, blocks)) + "\n"
