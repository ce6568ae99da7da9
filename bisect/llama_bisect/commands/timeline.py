"""List every change of behaviour in a range, including those that are later undone."""

from llama_bisect.commands.costs import Costs
from llama_bisect.commands.subjects import split_range
from llama_bisect.engine.pipeline import answer
from llama_bisect.engine.survey import Survey
from llama_bisect.jobs import Job
from llama_bisect.lab import Lab
from llama_bisect.resources import Cases
from llama_bisect.results import Bisection
from llama_build import InputError


def timeline(
    lab: Lab, first: str, last: str, cases: Cases = (), *, exhaustive: bool = False, seed: int = 0
) -> Bisection:
    """Test each revision that touches the tokenizer, and bisect wherever neighbours differ.

    `exhaustive` tests every revision of the main line. Without cases, the audit's corpus is used.
    """
    first, last, backend = split_range(lab, first, last)
    with lab.changed(backend=backend):
        return _survey(lab, first, last, cases, exhaustive, seed)


def _survey(
    lab: Lab, first: str, last: str, cases: Cases, exhaustive: bool, seed: int
) -> Bisection:
    costs = Costs(lab)
    first, last = lab.source.resolve(first), lab.source.resolve(last)
    old = lab.source.merge_base(first, last)
    if old not in (first, last) or first == last:
        raise InputError("a timeline needs two revisions of which one descends from the other")
    new = last if old == first else first
    lab.prepare(ends=[old, new])
    given = lab.cases(cases) or lab.oracle.default_cases(Job(new), seed)
    result = answer(
        Survey(lab.observer, (old, new), old, given, lab.resources.expected, exhaustive)
    )
    result.converted = bool(lab.convert)
    return costs.add_to(result, (column.probe for column in result.endpoints))
