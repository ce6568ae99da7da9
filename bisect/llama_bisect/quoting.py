"""Show any bytes as one line of readable text."""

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
    """Like `printable`, and without ambiguity: a real backslash is doubled."""
    return printable(data.decode(errors="surrogateescape").replace("\\", "\\\\"))


def quoted(data: bytes, limit: int = 120) -> str:
    if len(data) <= limit:
        return f'"{visible(data)}"'
    start = data[: limit + 4].decode(errors="surrogateescape")[: limit // 2]
    return f'"{visible(start.encode(errors="surrogateescape"))}…" ({len(data)} bytes)'


def counted(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number} {noun}s"
