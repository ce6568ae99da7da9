"""A found regression under the headings of upstream's bug form."""

import os
import platform
from collections.abc import Iterator

from llama_bisect.engine.search import short
from llama_bisect.observations import Observation
from llama_bisect.quoting import quoted, visible
from llama_bisect.reports.align import Alignment
from llama_bisect.reports.document import Block, Code, Facts, Heading, Paragraph, Table
from llama_bisect.reports.pages import explanation, observations, whereabouts
from llama_bisect.results import Bisection, Change

_MOST_ROWS = 200  # a GitHub issue holds 65,536 characters


def _tokens(title: str, seen: Observation, start: int) -> Iterator[Block]:
    yield Paragraph(f"{title} ({seen.summary}):")
    indexes = range(len(seen.ids))[start : start + _MOST_ROWS]
    if indexes:
        rows = [
            [str(i), str(seen.ids[i]), visible(seen.pieces[i]) if seen.pieces else ""]
            for i in indexes
        ]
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


def bug_form(result: Bisection, change: Change) -> Iterator[Block]:
    where = short(change.revision.id) if change.revision else "the change"
    ends = [(end.name.split()[0], end.revision) for end in result.endpoints if end.revision]
    yield Heading("Name and Version")
    yield Facts(
        [
            (role, f"{r.subject} (llama.cpp {r.upstream})" if r.upstream else r.id)
            for role, r in ends
        ]
        + list(result.versions.items())
    )
    yield from (Heading("Operating systems"), Paragraph(platform.system()))
    yield from (Heading("GGML backends"), Paragraph(result.backend.upper()))
    yield from (Heading("Hardware"), Paragraph(f"{platform.machine()}, {os.cpu_count()} cores"))
    yield from (Heading("Models"), Paragraph(result.model or "As in the command below."))

    yield Heading("Problem description & steps to reproduce")
    yield from (Paragraph(result.message), Code(result.command, "sh"))
    if result.model:
        yield Facts([("input", quoted(change.case.text, 2000))])
        start = _first_difference(change)
        yield from _tokens(f"Tokenization before {where}", change.before, start)
        yield from _tokens(f"Tokenization after {where}", change.after, start)
    if change.before.ids == change.after.ids:
        yield from observations(change.case, [("before", change.before), ("after", change.after)])
    yield from explanation(change)

    yield Heading("Fixed By" if result.is_fix else "First Bad Commit")
    yield from whereabouts(change, result.converted)
    for other in result.changes:
        if other is not change:
            yield Paragraph("The behaviour also changes here:")
            yield from whereabouts(other, result.converted)

    yield Heading("Relevant log output")
    steps = [
        f"{short(step.revision)} ({step.level or 'no'} build): {step.summary}"
        for step in result.path
    ]
    yield Code("\n".join([*steps, *(f"note: {note}" for note in result.notes)]))
