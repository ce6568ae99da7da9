"""Show how commands and servers ended, and how their outputs and prompts differ."""

import difflib
from collections.abc import Iterator
from dataclasses import replace

from llama_bisect.aspects import OUTPUT, PROMPT, SERVER_LOG
from llama_bisect.inputs.cases import Case
from llama_bisect.quoting import printable, quoted
from llama_bisect.reports.document import Block, Code, Facts, Paragraph
from llama_bisect.reports.tokens import Sides, aligned

_MOST_LINES, _LINES_OF_A_SAMPLE, _LONGEST = 120, 12, 400


def text_diff(before: tuple[str, bytes], after: tuple[str, bytes]) -> Iterator[Code]:
    """Of two named texts."""
    (old_name, old_text), (new_name, new_text) = before, after
    old, new = _lines(old_text), _lines(new_text)
    same = 0
    while same < min(len(old), len(new)) and old[same] == new[same]:
        same += 1
    window = slice(max(0, same - 2), same + 10 * _MOST_LINES)  # difflib is quadratic
    diff = difflib.unified_diff(old[window], new[window], old_name, new_name, n=2, lineterm="")
    lines = ["…" if line.startswith("@@") else line for line in diff]
    del lines[2:3]  # only a gap between two hunks is marked
    if lines:
        yield _excerpt(lines, _MOST_LINES, "diff", old[window.stop :] != new[window.stop :])


def _lines(text: bytes) -> list[str]:
    return [printable(line) for line in text.decode(errors="surrogateescape").split("\n")]


def _excerpt(lines: list[str], most: int, language: str = "", goes_on: bool = False) -> Code:
    shown = [line if len(line) <= _LONGEST else line[:_LONGEST] + "…" for line in lines[:most]]
    if goes_on or len(lines) > most:
        shown.append("… and more; --json has it all")
    return Code("\n".join(shown), language)


def server_logs(sides: Sides) -> Iterator[Block]:
    for name, seen in sides:
        if log := seen.get(SERVER_LOG):
            yield Paragraph(f"The end of the server's log, {name}:")
            yield Code(log)


def prompts(case: Case, sides: Sides) -> Iterator[Block]:
    named = [(name, seen.values[PROMPT]) for name, seen in sides if PROMPT in seen.values]
    differing = list({prompt: (name, prompt) for name, prompt in reversed(named)}.values())
    if len(differing) < 2 and len({seen.ids for _, seen in sides if seen.ok}) > 1:
        yield from aligned(Case(named[0][1] if named else b""), sides)
        return
    yield Facts([("request", quoted(case.text)), *((name, seen.summary) for name, seen in sides)])
    first, *others = sorted(differing, key=named.index) or [("", b"")]
    for other in others:
        yield from (replace(diff, exact=True) for diff in text_diff(first, other))
    if first[1] and not others:
        yield Code(first[1].decode(), exact=True)
    yield from server_logs(sides)


def endings(sides: Sides) -> Iterator[Block]:
    facts = []
    for name, seen in sides:
        has_last_words = seen.ok and seen.failure and seen.detail
        facts.append((name, f"{seen.summary} {seen.detail}" if has_last_words else seen.summary))
    yield Facts(facts)
    if len(sides) == 2 and all(seen.ok for _, seen in sides):
        old, new = ((name, seen.get(OUTPUT) or b"") for name, seen in sides)
        yield from text_diff(old, new)
        if old[1] and old[1] == new[1]:  # it may show a mistake in the command
            yield Paragraph("Both print:")
            yield _excerpt(_lines(old[1].rstrip()), _LINES_OF_A_SAMPLE)
    yield from server_logs(sides)
