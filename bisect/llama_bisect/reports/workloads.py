"""Show many workloads, of one model or of many, as a grid whose cells lead to their findings."""

from collections.abc import Collection, Iterator, Sequence

from llama_bisect.inputs.cases import Case
from llama_bisect.observations import NOT_RUN, Observation
from llama_bisect.oracles.output.logits import LOGITS
from llama_bisect.quoting import counted
from llama_bisect.reports import views
from llama_bisect.reports.document import Block, Cell, Heading, Matrix, Paragraph
from llama_bisect.results import Column

_MOST_SHOWN = 5


def _model(case: Case) -> str:
    return case.model.architecture if case.model else "the model"


def _word(first: Observation, seen: Observation, differs: bool) -> str:
    if first.outcome in NOT_RUN or seen.outcome in NOT_RUN:
        return "not run"
    if seen is first:
        return seen.outcome
    if not seen.ok:
        return seen.outcome if differs else f"both: {seen.outcome}"
    inference = seen.get(LOGITS)
    if differs and (not first.ok or not inference or inference.agreement != "rounding"):
        findings = inference.operations.findings if inference and inference.operations else ()
        return findings[0].tensor.operation if findings else "different"
    return "rounding" if inference and inference.agreement == "rounding" else "same"


def grid(
    cases: Sequence[Case], columns: Sequence[Column], differing: Collection[int], whole: bool
) -> Iterator[Block]:
    """Only the `whole` grid has the rows in which nothing differs, and all the findings."""
    workloads = list(dict.fromkeys(case.workload for case in cases))
    models, lit = dict.fromkeys(map(_model, cases)), {_model(cases[at]) for at in differing}
    firsts: dict[object, int] = {}  # cases of one model with the same findings share a section
    anchors = {}
    for at in differing:
        findings = tuple(column.probe.results[at].summary for column in columns)
        anchors[at] = firsts.setdefault((_model(cases[at]), findings), at)

    if len(columns) > 1:
        share = f"{len(differing)} of {len(cases)} cases"
        if len(models) > 1:
            share = f"{len(lit)} of {counted(len(models), 'architecture')}"
        yield Paragraph(f"{share} differ.", strong=True)
    for column in columns[1:] or columns:
        cells: dict[tuple[str, str], Cell] = {}
        for at, case in enumerate(cases):
            sides = columns[0].probe.results[at], column.probe.results[at]
            is_lit = at in anchors and sides[0].summary != sides[1].summary
            if is_lit or (_model(case), case.workload) not in cells:
                anchor = f"case-{anchors[at] + 1}" if is_lit else ""
                cells[_model(case), case.workload] = Cell(_word(*sides, is_lit), anchor)
        rows = [
            (model, [cells.get((model, name), Cell("")) for name in workloads])
            for model in sorted(models, key=lambda it: it not in lit)
            if whole or model in lit or len(models) == 1
        ]
        if rows:
            yield Matrix([column.name, *workloads], rows)

    shown = sorted(set(anchors.values()))
    shown = shown or [at for at, case in enumerate(cases) if not case.is_optional]
    for at in shown if whole else shown[:_MOST_SHOWN]:
        yield Heading(f"Case {at + 1}: {cases[at].name or cases[at].workload}", f"case-{at + 1}")
        yield from views.show(cases[at], [(it.name, it.probe.results[at]) for it in columns])
    if not whole and (rest := shown[_MOST_SHOWN:]):
        yield Paragraph(
            f"Not shown: {counted(len(rest), 'case')}. --report FILE.html has them all."
        )
