"""Blocks as GitHub's Markdown."""

import re
from collections.abc import Iterable, Sequence

from llama_bisect.quoting import printable, visible
from llama_bisect.reports.align import Row, Token
from llama_bisect.reports.document import Block, Code, Facts, Heading, Paragraph, Table, Tokens

_MOST_ROWS, _MOST_TOKENS = 200, 50
_LONGEST_CODE = 50_000  # a GitHub issue holds 65,536 characters
_OUR_LINK = re.compile(r"https://github\.com/[\w./-]+")


def _plain(text: str) -> str:
    """Escape text. Only a code span, and no backslash, stops GitHub from notifying `@name`."""
    special = r"(?<![A-Za-z0-9])(@[\w@/-]+)|[\\`*_\[\]<>|~#$]|&(?=\S)|^[-+=]"
    return re.sub(special, lambda m: f"`{m[1]}`" if m[1] else f"\\{m[0]}", printable(text))


def _fence(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def _span(text: str) -> str:
    text = printable(text)
    if not text:
        return ""
    # Markdown strips one space from both ends, and a backtick at an end would join the fence.
    if "`" in (text[0], text[-1]) or (text[0] == text[-1] == " " and text.strip()):
        text = f" {text} "
    return f"{_fence(text, 1)}{text}{_fence(text, 1)}"


def _literal(text: str) -> str:
    return _span(text).replace("|", "\\|")


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [list(map(_plain, header)), ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _cell(tokens: tuple[Token, ...]) -> str:
    shown = [
        str(token) if piece is None else f"{token} {_literal(visible(piece))}"
        for token, piece in tokens[:_MOST_TOKENS]
    ]
    if len(tokens) > _MOST_TOKENS:
        shown.append("…")
    return ", ".join(shown)


def _token_row(row: Row | int) -> list[str]:
    if isinstance(row, int):
        return ["", f"… {row} more rows"]
    return ["≠" if row.differs else "", *map(_cell, row.cells)]


def _text_row(row: Sequence[str], literal: int | None) -> list[str]:
    return [_literal(cell) if at == literal else _plain(cell) for at, cell in enumerate(row)]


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
            body = "\n".join(map(printable, text[:_LONGEST_CODE].split("\n")))
            body += "\n… and more; an HTML report has it all" * (len(text) > _LONGEST_CODE)
            return f"{_fence(body, 3)}{language}\n{body}\n{_fence(body, 3)}"
        case Table(header, rows, literal):
            return _table(header, (_text_row(row, literal) for row in rows))
        case Tokens(names, rows):
            return _table(["", *names], map(_token_row, rows.excerpt(_MOST_ROWS)))
        case _:
            return _block(block.as_table())


def to_markdown(blocks: Iterable[Block]) -> str:
    return "\n\n".join(map(_block, blocks)) + "\n"
