"""Show tokenizations side by side."""

from collections.abc import Iterator, Sequence

from llama_bisect.aspects import DECODED
from llama_bisect.inputs.cases import Case
from llama_bisect.observations import Observation
from llama_bisect.oracles.tokens.facts import (
    PER_TOKEN,
    STOP_TOKENS,
    VOCABULARY_FACTS,
    differences,
    tokens_of,
    worded,
)
from llama_bisect.quoting import quoted, visible
from llama_bisect.reports.align import Alignment
from llama_bisect.reports.document import Block, Facts, Paragraph, Table, Tokens
from llama_bisect.results import Change

Sides = Sequence[tuple[str, Observation]]
"""One case as several named sides saw it."""

_MOST_IDS = 100
_MOST_ROWS = 200  # a GitHub issue holds 65,536 characters


def _summary(seen: Observation) -> str:
    text = seen.summary
    if seen.ids:
        text += ": " + " ".join(map(str, seen.ids[:_MOST_IDS]))
    if len(seen.ids) > _MOST_IDS:
        text += " …"
    if seen.ok and seen.detail:
        text += f" ({seen.detail})"
    return text


def _decodings(sides: Sides) -> list[tuple[str, str]]:
    """The decoded texts, if they are what differs."""
    decoded = [
        (name, seen.ids, seen.values[DECODED]) for name, seen in sides if DECODED in seen.values
    ]
    same_ids = len({ids for _, ids, _ in decoded}) == 1
    same_text = len({text for _, _, text in decoded}) == 1
    if same_ids and not same_text:
        return [(f"{name} decodes", quoted(text)) for name, _, text in decoded]
    return []


def aligned(case: Case, sides: Sides) -> Iterator[Block]:
    summaries = [(name, _summary(seen)) for name, seen in sides]
    yield Facts([("input", quoted(case.text)), *summaries, *_decodings(sides)])
    if any(seen.pieces for _, seen in sides):
        names = [name for name, seen in sides if seen.ok]
        yield Tokens(names, Alignment(case.text, [seen for _, seen in sides if seen.ok]))


def vocabularies(sides: Sides) -> Iterator[Block]:
    """Each side against the first that has loaded."""
    lines = [(name, seen.summary) for name, seen in sides if VOCABULARY_FACTS not in seen.values]
    loaded = [(name, seen) for name, seen in sides if VOCABULARY_FACTS in seen.values]
    accounts = [seen.values[VOCABULARY_FACTS] for _, seen in loaded]
    for name, seen in loaded[1:]:
        found = differences(loaded[0][1], seen) or [f"as {loaded[0][0]}"]
        lines += [(name, line) for line in found]
    for name, value in accounts[0].items() if len(loaded) == 1 else ():
        if name not in PER_TOKEN:
            is_a_set = name == STOP_TOKENS
            lines.append((name, tokens_of(value, accounts[0]) if is_a_set else worded(value)))
    stated = dict.fromkeys(name for facts in accounts for name in facts)
    if unshared := [name for name in stated if not all(name in facts for facts in accounts)]:
        lines.append(("not stated by all", ", ".join(unshared)))
    yield Facts(lines)


def _table(title: str, seen: Observation, start: int) -> Iterator[Block]:
    yield Paragraph(f"{title} ({seen.summary}):")
    indexes = range(len(seen.ids))[start : start + _MOST_ROWS]
    if indexes:
        pieces = seen.pieces
        rows = [[str(i), str(seen.ids[i]), visible(pieces[i]) if pieces else ""] for i in indexes]
        yield Table(["Index", "Token ID", "Token Text"], rows, literal=2)


def _first_difference(change: Change) -> int:
    """The index at which tables that are too long to show whole begin."""
    if max(len(change.before.ids), len(change.after.ids)) <= _MOST_ROWS:
        return 0
    same = 0
    for row in Alignment(change.case.text, [change.before, change.after]):
        if row.differs:
            return max(0, same - 5)
        same += len(row.cells[0])
    return 0


def as_tables(change: Change, place: str) -> Iterator[Block]:
    yield Facts([("input", quoted(change.case.text, 2000))])
    start = _first_difference(change)
    yield from _table(f"Tokenization before {place}", change.before, start)
    yield from _table(f"Tokenization after {place}", change.after, start)
    if change.before.ids == change.after.ids:
        yield from aligned(change.case, [("before", change.before), ("after", change.after)])
