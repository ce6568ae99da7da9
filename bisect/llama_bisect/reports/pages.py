"""What each result says, as blocks that any format can show, and the choice of the format."""

import io
from collections.abc import Iterator

from llama_bisect.inputs.cases import Kind
from llama_bisect.quoting import code_points, counted, quoted
from llama_bisect.reports import views, workloads
from llama_bisect.reports.bisections import bisection_page, bug_form
from llama_bisect.reports.document import Block, Code, Facts, Heading, Paragraph, Table
from llama_bisect.reports.markdown import to_markdown
from llama_bisect.reports.privacy import made_public
from llama_bisect.results import (
    Audit,
    Bisection,
    Check,
    Comparison,
    Finding,
    Replay,
    Result,
    Status,
)
from llama_build import InputError
from llama_build.system.shells import users_shell

_MOST_FINDINGS = 8
_TITLES = {
    "ids": "Wrong ids",
    "decode": "Wrong decoding",
    "vocabulary": "A difference",
    "stop": "A missing stop token",
    "inconsistent": "Another output",
    "crash": "A crash",
    "timeout": "A hang",
    "error": "An error",
}
_DISPUTED = "Set apart: the model's own file agrees with llama.cpp, and transformers does not"
_VERDICTS = {
    "good": "Good: every case is right.",
    "bad": "Bad.",
    "skip": "Skip: this tree cannot be tested.",
}


def _title(finding: Finding) -> str:
    return _TITLES.get(finding.kind, finding.kind)


def _cases(finding: Finding) -> str:
    return counted(finding.count, "case") if finding.count else "only beside other causes"


def _finding(result: Audit, finding: Finding, whole: bool) -> Iterator[Block]:
    case = finding.case
    sides = [(result.against, finding.expected), (result.subject, finding.seen)]
    yield from views.show(case, sides)
    facts = [("model", result.model), ("llama.cpp commit", result.commit)] if whole else []
    if case.kind == Kind.TEXT and not case.workload:
        flags = f"add_special={case.add_special}, parse_special={case.parse_special}".lower()
        facts += [("code points", code_points(case.text)), ("flags", flags)]
    if facts:
        yield Facts(facts)
    if finding.upstream_command:
        yield Code(finding.upstream_command, users_shell().language)


def _audit(result: Audit, whole: bool) -> Iterator[Block]:
    subject, cases = f"{result.subject} ({result.level} build)", counted(result.cases, "case")
    if result.findings:
        verdict = f"disagrees with {result.against} on {result.mismatches} of {cases}"
    elif result.disputed:
        verdict = f"agrees with {result.against}, or with the model's own file, on all {cases}"
    else:
        verdict = f"agrees with {result.against} on all {cases}"
    yield Paragraph(f"{subject} {verdict}.", strong=True)
    yield Facts([("model", result.model), ("llama.cpp commit", result.commit)])
    shown = result.findings if whole else result.findings[:_MOST_FINDINGS]
    for number, finding in enumerate(shown, 1):
        yield Heading(f"{number}. {_title(finding)}: {finding.cause} ({_cases(finding)})")
        yield from _finding(result, finding, whole)
    if rest := result.findings[len(shown) :]:
        rows = [[_title(it), it.cause, quoted(it.case.text, 40), _cases(it)] for it in rest]
        yield Heading("Rarer findings")
        yield Table(["Kind", "Cause", "Input", "Cases"], rows, literal=2)
    if result.disputed:
        rows = [
            [quoted(it.case.text, 40), it.expected.detail.removeprefix("but "), _cases(it)]
            for it in result.disputed
        ]
        yield from (Heading(_DISPUTED), Table(["Input", "Who agrees", "Cases"], rows, literal=0))


def _comparison(result: Comparison, whole: bool) -> Iterator[Block]:
    if isinstance(result, Check):
        yield Paragraph(_VERDICTS[result.verdict], strong=True)
    if len(result.cases) > 1 and all(case.workload for case in result.cases):
        yield from workloads.grid(result.cases, result.columns, result.differing, whole)
        yield from views.logs(result.columns)
    else:
        yield from views.side_by_side(result.cases, result.columns, result.differing)
    if built := [column for column in result.columns if column.probe.level]:
        yield Paragraph("; ".join(f"{column.name}: {column.probe.level} build" for column in built))


def _replay(result: Replay) -> Iterator[Block]:
    facts = [("saved for", result.finding)] if result.finding else []
    for each in result.revisions:
        if each.before is None or each.after is None:
            facts.append((each.name, each.failure))
            continue
        verdict = "like neither output" if each.like == "neither" else f"as {each.like} the commit"
        errors = f"{each.before:.2g} against before, {each.after:.2g} against after"
        facts.append((each.name, f"{verdict}: relative error {errors}"))
    yield Facts(facts)


def page(result: Result, whole: bool) -> list[Block]:
    """Turn a result into blocks. `whole` adds what a file has room for and a terminal has not."""
    blocks: list[Block] = []
    if isinstance(result, Bisection):
        blocks += bisection_page(result, whole)
    elif isinstance(result, Audit):
        blocks += _audit(result, whole)
    elif isinstance(result, Comparison):
        blocks += _comparison(result, whole)
    elif isinstance(result, Replay):
        blocks += _replay(result)
    if not result.proven and not isinstance(result, Bisection):  # whose message says so
        blocks.append(Paragraph("This is not proven: it rests on lean builds.", strong=True))
    blocks += [Paragraph(f"Note: {note}.") for note in result.notes]
    if whole:
        blocks += [Heading("Versions"), Facts(list(result.versions.items()))]
    return blocks


def render(result: Result, form: str = "text") -> str:
    """Render as `text`, `md` or `html`. In Markdown, a culprit takes upstream's bug form."""
    if form == "md":
        if isinstance(result, Bisection) and (result.culprit or result.status == Status.SEVERAL):
            first = min(result.changes, key=lambda change: (not change.is_a_cause, change.weight))
            return to_markdown(made_public(bug_form(result, result.culprit or first)))
        return to_markdown(made_public(page(result, whole=True)))
    if form == "html":
        from llama_bisect.reports.html import to_html

        return to_html(made_public(page(result, whole=True)))
    if form != "text":
        raise InputError(f"unknown report format {form!r}: use text, md or html")
    from rich.console import Console

    from llama_bisect.reports.terminal import show

    text = io.StringIO()
    show(page(result, whole=False), Console(file=text, width=100, color_system=None))
    return text.getvalue()
