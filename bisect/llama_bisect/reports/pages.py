"""What each result says, as blocks that any format can show."""

import difflib
from collections import defaultdict
from collections.abc import Iterator, Sequence

from llama_bisect.engine.search import short
from llama_bisect.engine.verdicts import behaviour
from llama_bisect.inputs.cases import Case
from llama_bisect.observations import Observation
from llama_bisect.oracles.command import COMMAND_ORIGIN
from llama_bisect.quoting import quoted, visible
from llama_bisect.reports.align import Alignment
from llama_bisect.reports.document import (
    Block,
    Code,
    Facts,
    Grid,
    Heading,
    Paragraph,
    Table,
    Tokens,
)
from llama_bisect.results import Audit, Bisection, Change, Check, Column, Comparison, Result
from llama_build import Revision

_MOST_IDS, _MOST_LINES, _MOST_CASES, _MOST_FINDINGS, _CASES_PER_PATTERN = 100, 40, 20, 8, 6
_SIDES = {
    "library": "the library; GGUF files need not be converted again",
    "converter": "the converter; affected GGUF files must be converted again",
    "both": "both the converter and the library; affected GGUF files must be converted again",
}
_VERDICTS = {
    "good": "Good: every case is right.",
    "bad": "Bad.",
    "skip": "Skip: this tree cannot be tested.",
}


def _output_diff(sides: Sequence[tuple[str, Observation]]) -> Iterator[Block]:
    old, new = ([visible(line) for line in (seen.output or b"").splitlines()] for _, seen in sides)
    same = next(
        (i for i, (a, b) in enumerate(zip(old, new, strict=False)) if a != b),
        min(len(old), len(new)),
    )
    window = slice(max(0, same - 2), same + 10 * _MOST_LINES)  # difflib is quadratic
    lines = list(
        difflib.unified_diff(old[window], new[window], sides[0][0], sides[1][0], n=2, lineterm="")
    )
    if lines := [line for line in lines if not line.startswith("@@")]:
        yield Code("\n".join(line[:400] for line in lines[:_MOST_LINES]), "diff")


def _summary(seen: Observation) -> str:
    if seen.status:
        return f"{seen.summary} {seen.detail}"
    ids = " ".join(map(str, seen.ids[:_MOST_IDS])) + " …" * (len(seen.ids) > _MOST_IDS)
    summary = f"{seen.summary}: {ids}" if ids else seen.summary
    return (
        f"{summary} ({seen.detail})" if seen.ok and seen.detail and seen.status is None else summary
    )


def observations(case: Case, sides: Sequence[tuple[str, Observation]]) -> Iterator[Block]:
    """One case as several sides saw it, aligned."""
    is_command = case.origin == COMMAND_ORIGIN
    facts = [] if is_command else [("input", quoted(case.text))]
    facts += [(name, _summary(seen)) for name, seen in sides]
    texts = {seen.decoded for _, seen in sides if seen.decoded is not None}
    if len(texts) > 1 and len({seen.ids for _, seen in sides if seen.decoded is not None}) == 1:
        facts += [
            (f"{name} decodes", quoted(seen.decoded))
            for name, seen in sides
            if seen.decoded is not None
        ]
    yield Facts(facts)
    if is_command and all(seen.ok for _, seen in sides):
        yield from _output_diff(sides)
    elif any(seen.pieces for _, seen in sides):
        working = [(name, seen) for name, seen in sides if seen.ok]
        yield Tokens(
            [name for name, _ in working], Alignment(case.text, [seen for _, seen in working])
        )


def _side_by_side(cases: Sequence[Case], columns: Sequence[Column]) -> Iterator[Block]:
    def agrees(index: int) -> bool:
        return len({behaviour(column.probe.results[index]) for column in columns}) == 1

    shown = sorted(range(len(cases)), key=agrees)[:_MOST_CASES]
    if len(cases) > 1 and len(columns) > 1:
        yield Paragraph(
            f"{sum(not agrees(i) for i in range(len(cases)))} of {len(cases)} cases differ.",
            strong=True,
        )
    for index in sorted(shown):
        if len(cases) > 1:
            yield Heading(f"Case {index + 1}")
        yield from observations(
            cases[index], [(column.name, column.probe.results[index]) for column in columns]
        )
    if len(shown) < len(cases):
        yield Paragraph(f"{len(cases) - len(shown)} more cases are not shown; --json has them all.")
    for column in columns:
        if column.probe.log:
            yield Paragraph(f"The end of the log of {column.name}:")
            yield Code("\n".join(line[:300] for line in column.probe.log.splitlines()[-15:]))


def commit_facts(revision: Revision) -> list[tuple[str, str]]:
    facts = {
        "revision": revision.id,
        "subject": revision.subject,
        "author": revision.author,
        "date": revision.date,
        "llama.cpp commit": revision.upstream,
        "link": revision.link,
    }
    return [(name, value) for name, value in facts.items() if value]


def whereabouts(change: Change, converting: bool) -> Iterator[Block]:
    facts = commit_facts(change.revision) if change.revision else []
    facts += [("previous", change.previous.id), ("observed on", f"{change.level} builds")][
        : 2 if change.level else 1
    ]
    if change.revision and change.revision.upstream and change.previous.upstream:
        span = f"{change.previous.upstream[:12]}...{change.revision.upstream[:12]}"
        project = change.revision.link.rpartition("/commit/")[0]
        facts.append(
            (
                "commits between",
                f"{project}/compare/{span}",
            )
        )
    if converting:
        facts.append(("changed", _SIDES[change.side]))
    facts += [("GGUF", line) for line in change.vocabulary_changes]
    if change.trend:
        facts.append(("against the reference", change.trend))
    if not change.revision:
        yield Table(
            ["Candidate", "Subject"], [[c.id, c.subject] for c in change.candidates], literal=1
        )
    yield Facts(facts)


def explanation(change: Change) -> Iterator[Block]:
    if not (found := change.explanation):
        return
    if found.case.text != change.case.text:
        yield Heading("The smallest input that shows it")
        yield from observations(found.case, [("before", found.before), ("after", found.after)])
    yield Heading(f"The cause: {len(found.hunks)} of {found.total_hunks} hunks")
    if not found.complete:
        yield Paragraph("The budget ran out, so fewer hunks may be enough: raise --budget.")
    for hunk in found.hunks[:_MOST_CASES]:
        place = (
            f"{hunk.path} (the whole file)"
            if hunk.start is None
            else f"{hunk.path}:{hunk.start + 1}"
        )
        lines = hunk.diff.decode(errors="backslashreplace").expandtabs().splitlines()
        yield Code("\n".join([place, *lines[:_MOST_LINES]]), "diff")


def _grid(result: Bisection) -> Grid:
    """A few cases for each pattern of change."""
    patterns = defaultdict(list)
    for index in sorted({i for change in result.changes for i in change.changed_cases}):
        numbers: dict[object, int] = {}
        keys = (behaviour(column.probe.results[index]) for column in result.grid)
        patterns[tuple(numbers.setdefault(key, len(numbers)) for key in keys)].append(index)
    rows = []
    for pattern, members in patterns.items():
        labels = [quoted(result.cases[i].text, 60) for i in members[:_CASES_PER_PATTERN]]
        labels += [f"and {len(members) - len(labels)} more"] * (len(members) > len(labels))
        rows += [(label, list(pattern)) for label in labels]
    return Grid([column.name for column in result.grid], rows)


def _bisection(result: Bisection, whole: bool) -> Iterator[Block]:
    yield Paragraph(result.message, strong=True)
    if not result.changes and not result.grid:
        yield from _side_by_side(result.cases[:1], result.endpoints)
    for change in result.changes:
        where = (
            short(change.revision.id)
            if change.revision
            else f"one of {len(change.candidates)} revisions"
        )
        role = (
            ("Fix" if result.is_fix else "First bad revision")
            if change is result.culprit
            else "Change"
        )
        if len(result.changes) > 1 or change is not result.culprit:
            yield Heading(f"{role}: {where}")
        yield from whereabouts(change, result.converted)
        if result.grid:
            yield Paragraph(
                f"{len(change.changed_cases)} of {len(result.cases)} cases change. One, shrunk:"
            )
        sides = [("before", change.before), ("after", change.after)]
        if change.expected and change.expected.ids not in (change.before.ids, change.after.ids):
            sides.append(("expected", change.expected))
        yield from observations(change.case, sides)
        yield from explanation(change)
    if whole and result.grid and result.changes:
        yield from (Heading("Cases by revision"), _grid(result))
    if whole and result.path:
        yield Heading("The search's path")
        rows = [
            [
                str(n),
                short(s.revision),
                "skipped" if s.behaviour is None else str(s.behaviour + 1),
                s.level or "",
                s.summary,
            ]
            for n, s in enumerate(result.path, 1)
        ]
        yield Table(["Step", "Revision", "Behaviour", "Build", "Result"], rows)
    if whole and result.command:
        yield from (Heading("To reproduce"), Code(result.command, "sh"))


def _audit(result: Audit, whole: bool) -> Iterator[Block]:
    subject = f"{result.subject} ({result.level} build)"
    if not result.findings:
        yield Paragraph(
            f"{subject} agrees with {result.against} on all {result.cases} cases.", strong=True
        )
        return
    counts = f"{result.mismatches} of {result.cases} cases"
    yield Paragraph(f"{subject} disagrees with {result.against} on {counts}.", strong=True)
    shown = result.findings if whole else result.findings[:_MOST_FINDINGS]
    for number, finding in enumerate(shown, 1):
        yield Heading(
            f"{number}. {finding.kind}: {finding.cause} ({finding.count}"
            f" case{'s' * (finding.count > 1)})"
        )
        yield from observations(
            finding.case, [(result.against, finding.expected), (result.subject, finding.seen)]
        )
    if rest := result.findings[len(shown) :]:
        yield Heading("Rarer findings")
        yield Table(
            ["Kind", "Cause", "Input"],
            [[f.kind, f.cause, quoted(f.case.text, 40)] for f in rest],
            literal=2,
        )


def page(result: Result, whole: bool) -> list[Block]:
    """`whole` adds what a file has room for and a terminal has not."""
    blocks: list[Block] = []
    if isinstance(result, Bisection):
        blocks += _bisection(result, whole)
    elif isinstance(result, Audit):
        blocks += _audit(result, whole)
    elif isinstance(result, Comparison):
        if isinstance(result, Check):
            blocks.append(Paragraph(_VERDICTS[result.verdict], strong=True))
        blocks += _side_by_side(result.cases, result.columns)
        builds = [
            f"{column.name}: {column.probe.level} build"
            for column in result.columns
            if column.probe.level
        ]
        blocks += [Paragraph("; ".join(builds))] * bool(builds)
    blocks += [Paragraph(f"Note: {note}.") for note in result.notes]
    if whole:
        blocks += [Heading("Versions"), Facts(list(result.versions.items()))]
    return blocks
