"""What each result says, as blocks that any format can show."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from llama_bisect.inputs.cases import Case
from llama_bisect.observations import Observation
from llama_bisect.quoting import counted, quoted, short
from llama_bisect.reports import variation, views
from llama_bisect.reports.audits import audit_blocks
from llama_bisect.reports.changes import explanation, location
from llama_bisect.reports.document import Block, Code, Facts, Grid, Heading, Paragraph, Table
from llama_bisect.reports.outputs import divergence_by_revision
from llama_bisect.results import (
    Audit,
    Bisection,
    Change,
    Check,
    Column,
    Comparison,
    Result,
    standing,
)
from llama_build.system.shells import users_shell

_MOST_CASES, _CASES_PER_PATTERN, _LOG_LINES = 20, 6, 15
_VERDICTS = {
    "good": "Good: every case is right.",
    "bad": "Bad.",
    "skip": "Skip: this tree cannot be tested.",
}


def _side_by_side(
    cases: Sequence[Case], columns: Sequence[Column], differing: Sequence[int] = ()
) -> Iterator[Block]:
    """If any cases differ, only those are shown."""
    if len(cases) > 1 and len(columns) > 1:
        yield Paragraph(f"{len(differing)} of {len(cases)} cases differ.", strong=True)
    shown = (differing or range(len(cases)))[:_MOST_CASES]
    for index in shown:
        if len(cases) > 1:
            name = cases[index].name
            yield Heading(f"Case {index + 1}: {name}" if name else f"Case {index + 1}")
        sides = [(column.name, column.probe.results[index]) for column in columns]
        yield from views.show(cases[index], sides)
    if len(shown) < len(cases):
        rest = counted(len(cases) - len(shown), "case")
        yield Paragraph(f"Not shown: {rest}. --json has them all.")
    for column in columns:
        if column.probe.log:
            lines = column.probe.log.splitlines()[-_LOG_LINES:]
            yield Paragraph(f"The end of the log of {column.name}:")
            yield Code("\n".join(line[:300] for line in lines))


def _alike(one: Observation, other: Observation) -> bool:
    return all(one.agrees(other, aspect) is not False for aspect in one.aspects)


def _grid(result: Bisection) -> Grid:
    """A few cases for each pattern of change."""
    patterns = defaultdict(list)
    for index in sorted({i for change in result.changes for i in change.changed_cases}):
        sides = [column.probe.results[index] for column in result.grid]
        firsts = [next(at for at, it in enumerate(sides) if _alike(it, seen)) for seen in sides]
        patterns[tuple(map(sorted(set(firsts)).index, firsts))].append(index)
    rows = []
    for pattern, members in patterns.items():
        shown = [result.cases[index] for index in members[:_CASES_PER_PATTERN]]
        labels = [case.name or quoted(case.text, 60) for case in shown]
        if len(members) > len(labels):
            labels.append(f"and {len(members) - len(labels)} more")
        rows += [(label, list(pattern)) for label in labels]
    return Grid([column.name for column in result.grid], rows)


def _heading(result: Bisection, change: Change) -> Heading:
    role = "Change"
    if change is result.culprit:
        role = "Fix" if result.is_fix else "First bad revision"
    if change.revision:
        return Heading(f"{role}: {short(change.revision.id)}")
    return Heading(f"{role}: one of {counted(len(change.candidates), 'revision')}")


def _change(result: Bisection, change: Change, whole: bool) -> Iterator[Block]:
    if len(result.changes) > 1 or change is not result.culprit:
        yield _heading(result, change)
    yield from location(change, result.converted)
    yield from variation.effect_of(result, change, with_table=False)
    if result.grid:
        changed = len(change.changed_cases)
        yield Paragraph(f"{changed} of {len(result.cases)} cases change. The smallest example:")
    sides = [("before", change.before), ("after", change.after)]
    if change.expected and change.expected.ids not in (change.before.ids, change.after.ids):
        sides.append(("expected", change.expected))
    if not variation.is_measured(change):
        yield from views.show(change.case, sides)
    yield from explanation(change, whole)


def _path(result: Bisection) -> Table:
    rows = []
    for number, step in enumerate(result.path, 1):
        behaviour = standing(step, result.path, has_two_sides=bool(result.culprit))
        rows.append([str(number), short(step.revision), behaviour, step.level or "", step.summary])
    return Table(["Step", "Revision", "Behaviour", "Build", "Result"], rows)


def _bisection(result: Bisection, whole: bool) -> Iterator[Block]:
    yield Paragraph(result.message, strong=True)
    yield from variation.endpoints(result)
    if not result.changes and not result.grid and not variation.is_measured(result):
        yield from _side_by_side(result.cases[:1], result.endpoints)
    for change in result.changes:
        yield from _change(result, change, whole)
    yield from variation.samples_by_revision(result)
    if whole and result.grid and result.changes:
        yield from (Heading("Cases by revision"), _grid(result))
    if whole and result.path:
        yield from (Heading("The search's path"), *divergence_by_revision(result), _path(result))
    if whole and result.command:
        yield from (Heading("To reproduce"), Code(result.command, users_shell().language))
    if whole and result.upstream_command:
        yield Paragraph("With llama.cpp's own programs:")
        yield Code(result.upstream_command, users_shell().language)


def _comparison(result: Comparison) -> Iterator[Block]:
    if isinstance(result, Check):
        yield Paragraph(_VERDICTS[result.verdict], strong=True)
    yield from _side_by_side(result.cases, result.columns, result.differing)
    if built := [column for column in result.columns if column.probe.level]:
        yield Paragraph("; ".join(f"{column.name}: {column.probe.level} build" for column in built))


def page(result: Result, whole: bool) -> list[Block]:
    """`whole` adds what a file has room for and a terminal has not."""
    blocks: list[Block] = []
    if isinstance(result, Bisection):
        blocks += _bisection(result, whole)
    elif isinstance(result, Audit):
        blocks += audit_blocks(result, whole)
    elif isinstance(result, Comparison):
        blocks += _comparison(result)
    if not result.proven and not isinstance(result, Bisection):  # whose message says so
        blocks.append(Paragraph("This is not proven: it rests on lean builds.", strong=True))
    blocks += [Paragraph(f"Note: {note}.") for note in result.notes]
    if whole:
        blocks += [Heading("Versions"), Facts(list(result.versions.items()))]
    return blocks
