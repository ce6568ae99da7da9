"""Show any bytes as one line of readable text."""

import re
import unicodedata

# Printable to Python, yet blank or joined to a neighbour: fillers, jamo and variation selectors.
_UNSEEN = re.compile(
    "[\u034f\u1100-\u11ff\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0"
    "\U000e0100-\U000e01ef]"
)
_SHORT = {"\n": "\\n", "\r": "\\r", "\t": "\\t"}


def _escape(character: str) -> str:
    code = ord(character)
    if 0xDC80 <= code <= 0xDCFF or code < 0x80:  # a byte that is not UTF-8, or ASCII
        return _SHORT.get(character) or f"\\x{code & 0xFF:02x}"
    return f"\\u{code:04x}" if code < 0x10000 else f"\\U{code:08x}"


def printable(text: str) -> str:
    """Escape all that a terminal or a page could act on, or would not show."""
    return (
        text if text.isprintable() else "".join(c if c.isprintable() else _escape(c) for c in text)
    )


def visible(data: bytes) -> str:
    """Like `printable`, and without ambiguity: a real backslash is doubled, and what would
    be lost or changed if it were typed again is escaped.
    """
    text = data.decode(errors="surrogateescape").replace("\\", "\\\\")
    if text.isascii():
        return printable(text)
    shown, base = [], ""
    for character in text:
        is_escaped = _needs_escape(base, character)
        shown.append(_escape(character) if is_escaped else character)
        base = "" if is_escaped else base[-3:] + character
    return "".join(shown)


def _needs_escape(before: str, character: str) -> bool:
    if not character.isprintable() or _UNSEEN.match(character):
        return True
    if not before and unicodedata.category(character) == "Mn":  # it would sit on a quote mark
        return True
    return not unicodedata.is_normalized("NFC", before + character)


def code_points(data: bytes, most: int = 64) -> str:
    """A byte that is not UTF-8 is given as such."""
    codes = list(map(ord, data[: 4 * most + 4].decode(errors="surrogateescape")))
    words = [
        f"0x{code & 0xFF:02X}" if 0xDC80 <= code <= 0xDCFF else f"U+{code:04X}" for code in codes
    ]
    return " ".join(words[:most] + (["…"] if len(words) > most else []))


def quoted(data: bytes, limit: int = 120) -> str:
    if len(data) <= limit:
        return f'"{visible(data)}"'
    start = data[: limit + 4].decode(errors="surrogateescape")[: limit // 2]
    return f'"{visible(start.encode(errors="surrogateescape"))}…" ({len(data)} bytes)'


def counted(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number} {noun}s"


def short(revision: str) -> str:
    return revision[:10] if len(revision) >= 40 else revision


def listed(names: list[str], most: int) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if names[most:] else "")
