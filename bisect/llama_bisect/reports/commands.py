"""Show how a command ended on several sides, and in which parts its output differs."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace

from llama_bisect.aspects import AN_ERROR, OUTPUT, OWN_LOG, PROMPT, SERVER_LOG
from llama_bisect.observations import Observation
from llama_bisect.oracles.command.parts import LINES, Part, Said
from llama_bisect.quoting import listed, printable
from llama_bisect.reports.diffs import as_diff, excerpt, text_diff
from llama_bisect.reports.document import Block, Code, Facts, Paragraph

Side = tuple[str, Observation]

_MOST_FIELDS, _MOST_NUMBERS, _MOST_ERRORS = 8, 4, 3


def server_logs(sides: Sequence[Side]) -> Iterator[Block]:
    for name, seen in sides:
        if log := seen.get(SERVER_LOG):
            yield Paragraph(f"The end of the server's log, {name}:")
            yield Code(log)


def _new_errors(old: Observation, new: Side) -> Iterator[Block]:
    """A program can log why its output has changed, and still end well."""
    name, seen = new
    logs = (it.get(OWN_LOG) or "" for it in (old, seen))
    before, after = (list(filter(AN_ERROR.search, log.split("\n"))) for log in logs)
    if after and not before and not seen.failure:
        yield Paragraph(f"Errors in llama.cpp's log, {name}:")
        yield Code("\n".join(after[:_MOST_ERRORS]))


def _worded(said: Said, other: Said) -> str:
    if isinstance(said.value, frozenset):
        return listed(sorted(said.value - other.value), _MOST_FIELDS) or "no others"
    words = [json.dumps(said.value, ensure_ascii=False)] if said.value or not said.numbers else []
    if said.numbers:
        pairs = zip(said.numbers, other.numbers, strict=False)
        first = next((own for own, theirs in pairs if own != theirs), said.numbers[0])
        start = ", ".join(f"{number:.5g}" for number in first[:_MOST_NUMBERS])
        words.append(f"{len(said.numbers)} x {len(first)} [{start}, …]")
    return " ".join(words)


def _cleaned(side: Side) -> tuple[str, bytes]:
    name, seen = side
    if (lines := seen.get(LINES)) is None:
        return name, seen.get(OUTPUT) or b""
    return name, "\n".join(lines).encode(errors="surrogateescape")


def _differences(before: Side, after: Side) -> Iterator[Block]:
    """The heaviest parts come first. All of the output follows, but only in a file."""
    (old_name, old), (new_name, new) = before, after
    parts = [it for it in old.aspects if isinstance(it, Part) and old.agrees(new, it) is False]
    lines = []
    for part in sorted(parts, key=lambda part: part.weight):
        one, other = old.values[part], new.values[part]
        if not part.is_verbatim:
            lines += [
                f"-{part.name}: {_worded(one, other)}",
                f"+{part.name}: {_worded(other, one)}",
            ]
    if PROMPT in old.values and PROMPT in new.values:
        prompts = text_diff((old_name, old.values[PROMPT]), (new_name, new.values[PROMPT]))
        yield from (replace(diff, exact=True) for diff in prompts)
    if lines:
        yield as_diff(old_name, new_name, list(map(printable, lines)))
    outputs = [(name, seen.get(OUTPUT) or b"") for name, seen in (before, after)]
    shown = outputs if old.failure != new.failure else list(map(_cleaned, (before, after)))
    if old.failure != new.failure or any(part.is_verbatim for part in parts):
        yield from text_diff(*shown)
    if shown != outputs:
        yield from (replace(diff, brief="") for diff in text_diff(*outputs))


def command_runs(sides: Sequence[Side]) -> Iterator[Block]:
    facts = []
    for name, seen in sides:
        has_last_words = seen.ok and seen.failure and seen.detail
        facts.append((name, f"{seen.summary} {seen.detail}" if has_last_words else seen.summary))
    yield Facts(facts)
    ran = [side for side in sides if side[1].ok]
    blocks = [block for other in ran[1:] for block in _differences(ran[0], other)]
    yield from blocks
    is_shown = any(isinstance(block, Code) and block.brief for block in blocks)
    if len(ran) == len(sides) and not is_shown:  # it may show a mistake in the command
        name, seen = sides[0]
        if printed := (_cleaned(sides[0])[1] or seen.get(OUTPUT) or b"").rstrip():
            yield Paragraph(f"What {name} prints:")
            yield excerpt(printed)
    for other in ran[1:] if blocks else ():
        yield from _new_errors(ran[0][1], other)
    yield from server_logs(sides)
