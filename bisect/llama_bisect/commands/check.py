"""Judge the work tree, for `git bisect run`."""

from dataclasses import replace

from llama_bisect.commands.costs import Costs
from llama_bisect.commands.subjects import Subject
from llama_bisect.engine.verdicts import forgotten_specials
from llama_bisect.inputs.cases import Case, require_cases
from llama_bisect.jobs import Job
from llama_bisect.lab import Lab
from llama_bisect.observations import Probe
from llama_bisect.resources import Cases
from llama_bisect.results import Check, Column
from llama_build import InputError
from llama_build.native.options import SHORTCUTS

_MOST_SHOWN = 20


def _trusted_probe(lab: Lab, job: Job) -> Probe:
    """A crash or a hang on a lean build is tried again on a full one."""
    probe = lab.observer.observe(job)
    if probe.level in SHORTCUTS and any(seen.broke and not seen.ok for seen in probe.results):
        return lab.observer.observe(replace(job, full=True))
    return probe


def _right_answers(lab: Lab, cases: list[Case], good: Subject | None) -> Column:
    if good:
        probe = _trusted_probe(lab, good.job(cases))
        right = Column("good", probe, lab.source.describe(good.revision))
    else:
        given = lab.resources.expected_column(cases)
        assert given
        right = given
    for number, answer in enumerate(right.probe.results, 1):
        if not answer.ok:
            raise InputError(
                f"the {right.name} answer to case {number} is missing ({answer.summary})"
            )
    return right


def check(lab: Lab, cases: Cases, *, good: str | None = None) -> Check:
    """Compare with the cases' own ids, the reference, or the revision `good`."""
    costs = Costs(lab)
    given = require_cases(lab.cases(cases))
    has_expectation = bool(lab.reference) or any(case.ids is not None for case in given)
    if bool(good) == has_expectation:
        raise InputError(
            "say what is right with one of --expect, --reference, --good or cases with ids"
        )
    if not lab.source.work_tree().is_llama_cpp:
        raise InputError(f"{lab.source.name} is not a llama.cpp clone")
    subject = Subject.parse(lab, good) if good else None
    lab.prepare([lab.backend, subject.backend] if subject else ())
    right = _right_answers(lab, given, subject)
    probe = _trusted_probe(lab, Job(None, given))

    pairs = list(zip(probe.results, right.probe.results, strict=True))
    key = lab.oracle.aspect_among([*probe.results, *right.probe.results]).key
    wrong = [index for index, (seen, answer) in enumerate(pairs) if key(seen) != key(answer)]
    notes = []
    if not wrong:
        verdict, shown = "good", []
    elif not any(lab.oracle.can_judge(probe.results[index]) for index in wrong):
        verdict, shown = "skip", wrong[:1]
    else:
        verdict, shown = "bad", wrong[:_MOST_SHOWN]
        if hint := forgotten_specials(*pairs[wrong[0]]):
            notes.append(hint)
        if len(given) > 1:
            notes.append(f"{len(wrong)} of {len(given)} cases are wrong")
    columns = [
        replace(right, probe=right.probe.only(shown)),
        Column("work tree", probe.only(shown)),
    ]
    result = Check(verdict=verdict, cases=[given[i] for i in shown], columns=columns, notes=notes)
    return costs.add_to(result, [probe])
