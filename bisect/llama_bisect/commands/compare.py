"""Show several revisions side by side."""

from collections.abc import Sequence

from llama_bisect.commands.costs import Costs
from llama_bisect.commands.subjects import Subject
from llama_bisect.inputs.cases import require_cases
from llama_bisect.lab import Lab
from llama_bisect.resources import Cases
from llama_bisect.results import Column, Comparison


def compare(lab: Lab, revisions: Sequence[str], cases: Cases) -> Comparison:
    """One column for each revision, after one for the reference if there is one."""
    costs = Costs(lab)
    given = require_cases(lab.cases(cases))
    names = [revisions] if isinstance(revisions, str) else revisions
    subjects = [Subject.parse(lab, name) for name in names]
    lab.prepare(subject.backend for subject in subjects)
    probes = lab.observer.observe_all(subject.job(given) for subject in subjects)
    columns = [
        Column(subject.name, probe, lab.source.describe(subject.revision))
        for subject, probe in zip(subjects, probes, strict=True)
    ]
    if right := lab.resources.expected_column(given):
        columns.insert(0, right)
    differing = lab.oracle.differing([column.probe for column in columns])
    return costs.add_to(Comparison(cases=given, columns=columns, differing=differing), probes)
