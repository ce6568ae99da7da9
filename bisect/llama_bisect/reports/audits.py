"""An audit's findings, each with what is needed to file it."""

from collections.abc import Iterator, Sequence

from llama_bisect.inputs.cases import Kind
from llama_bisect.quoting import code_points, counted, quoted
from llama_bisect.reports import views
from llama_bisect.reports.document import Block, Code, Facts, Heading, Paragraph, Table
from llama_bisect.results import Audit, Finding
from llama_build.system.shells import users_shell

_MOST_FINDINGS = 8
_TITLES = {
    "ids": "Wrong ids",
    "decode": "Wrong decoding",
    "vocabulary": "A difference",
    "stop": "A missing stop token",
    "crash": "A crash",
    "timeout": "A hang",
    "error": "An error",
}


def _cases(finding: Finding) -> str:
    return counted(finding.count, "case") if finding.count else "only beside other causes"


def _finding(result: Audit, finding: Finding, whole: bool) -> Iterator[Block]:
    case = finding.case
    sides = [(result.against, finding.expected), (result.subject, finding.seen)]
    yield from views.show(case, sides)
    facts = [("model", result.model), ("llama.cpp commit", result.commit)] if whole else []
    if case.kind == Kind.TEXT:
        flags = f"add_special={case.add_special}, parse_special={case.parse_special}".lower()
        facts += [("code points", code_points(case.text)), ("flags", flags)]
    if facts:
        yield Facts(facts)
    if finding.upstream_command:
        yield Code(finding.upstream_command, users_shell().language)


def _briefly(findings: Sequence[Finding]) -> Table:
    rows = [
        [_TITLES.get(each.kind, each.kind), each.cause, quoted(each.case.text, 40), _cases(each)]
        for each in findings
    ]
    return Table(["Kind", "Cause", "Input", "Cases"], rows, literal=2)


def _disputed(result: Audit) -> Iterator[Block]:
    yield Heading(
        "Set apart: the model's own file agrees with llama.cpp, and transformers does not"
    )
    rows = [
        [quoted(each.case.text, 40), each.expected.detail.removeprefix("but "), _cases(each)]
        for each in result.disputed
    ]
    yield Table(["Input", "Who agrees", "Cases"], rows, literal=0)


def audit_blocks(result: Audit, whole: bool) -> Iterator[Block]:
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
        title = _TITLES.get(finding.kind, finding.kind)
        yield Heading(f"{number}. {title}: {finding.cause} ({_cases(finding)})")
        yield from _finding(result, finding, whole)
    if rest := result.findings[len(shown) :]:
        yield from (Heading("Rarer findings"), _briefly(rest))
    if result.disputed:
        yield from _disputed(result)
