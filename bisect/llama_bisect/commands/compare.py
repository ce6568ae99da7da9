"""Observe given revisions, with no search: `tokenize`, `compare` and `check`."""

from collections.abc import Sequence
from dataclasses import replace

from llama_bisect.aspects import BLIND, EXIT_STATUS, Weight
from llama_bisect.commands.subjects import Subject
from llama_bisect.commands.work import Work
from llama_bisect.engine.coverage import Coverage, set_aside
from llama_bisect.engine.endpoints import Endpoints, forgotten_specials, shows_nothing
from llama_bisect.engine.judging import Effort, Judgement, Verdict, judge
from llama_bisect.engine.sampler import Sampler, Symptom
from llama_bisect.inputs.cases import Case
from llama_bisect.lab import Lab
from llama_bisect.observations import Job, Observation, Outcome
from llama_bisect.quoting import listed
from llama_bisect.resources import Cases
from llama_bisect.results import Check, Column, Comparison, Tokenization
from llama_build import InputError

_MOST_SHOWN = 20


def observe_columns(
    work: Work, cases: list[Case], subjects: Sequence[tuple[str, Job]]
) -> tuple[Sampler, dict[str, Column]]:
    """A column for each subject, after one for what is known to be right, if anything is."""
    cases = work.with_models(cases, [job for _, job in subjects], may_be_lean=False)
    resources, every = work.resources, range(len(cases))
    jobs = {f"{at} {name}": replace(job, cases=cases) for at, (name, job) in enumerate(subjects)}
    sampler, columns = Sampler(work.without_search(list(jobs.values())), cases), {}
    if any(expected := resources.expected(cases)):
        name = "reference" if resources.reference else "expected"
        unknown = Observation(Outcome.UNSUPPORTED, detail="no ids were given for this case")
        sampler.state(name, [answer or unknown for answer in expected])
        columns[name] = Column(name, sampler.first[name])
    sampler.jobs.update(jobs)
    sampler.add(jobs, every)
    for (key, job), (name, _) in zip(jobs.items(), subjects, strict=True):
        revision = resources.source.describe(job.subject) if isinstance(job.subject, str) else None
        columns[key] = Column(name, sampler.first[key], revision)
    return sampler, columns


def _differences(
    sampler: Sampler, old: str, new: str, judgement: Judgement
) -> tuple[list[Symptom], list[str]]:
    """The symptoms that are more than rounding, and notes on all that does not count."""
    symptoms, notes = [], set_aside(sampler, judgement.set_aside)
    for symptom in judgement.that_are(Verdict.DIFFERENT):
        one, other = (sampler.typical(it, symptom.case).get(symptom.aspect) for it in (old, new))
        if symptom not in judgement.measured and symptom.aspect.is_slight(one, other):
            words = symptom.aspect.rounding(one, other)
            notes += [f"taken for rounding: {words}"] * bool(words)
        else:
            symptoms.append(symptom)
    return symptoms, notes


def _prefaces(sampler: Sampler) -> list[str]:
    return [it.preface.removesuffix(".") for it in sampler.observer.descriptions if it.preface]


def compare(lab: Lab, revisions: Sequence[str], cases: Cases) -> Comparison:
    """One column for each revision, after one for the reference if there is one."""
    work, names = Work(lab.resources), [revisions] if isinstance(revisions, str) else revisions
    given = work.cases(cases)
    subjects = [(name, Subject.parse(lab, name).job()) for name in names]
    sampler, columns = observe_columns(work, given, subjects)
    given = list(sampler.cases)
    result = Comparison(cases=given, columns=list(columns.values()), notes=_prefaces(sampler))
    every, differing, keys = range(len(given)), set(), list(columns)
    # A reference states only ids, so the revisions are held against the first of them too.
    for first in keys[: 1 + len(keys) - len(names)]:
        for other in keys[keys.index(first) + 1 :]:
            judgement = judge(sampler, first, other, every, Effort(1, most_pairs=0))
            symptoms, notes = _differences(sampler, first, other, judgement)
            if unknown := judgement.that_are(Verdict.UNKNOWN):
                notes.append("a revision answered differently twice, which counts as a difference")
            differing |= {symptom.case for symptom in symptoms + unknown}
            result.notes += [note for note in dict.fromkeys(notes) if note not in result.notes]
            for case in Coverage(sampler, None, first, other).watched:
                outcomes = {sampler.typical(key, case).outcome for key in (first, other)}
                differing |= {case} if len(outcomes) > 1 else set()
    result.notes += Coverage(sampler, None, *keys).gaps
    last = [sampler.typical(keys[-1], case) for case in every]
    # A model or a command that fails alike on all sides has shown no output.
    needs_output = given[0].workload or lab.command
    result.was_compared = any(seen.ok for seen in last) if needs_output else last[0].was_tried
    if not differing and (why := last[0].get(BLIND)):
        result.notes.append(f"this shows nothing: {why}")
        result.was_compared = False
    result.differing, result.proven = sorted(differing), not sampler.observer.is_lean
    return work.finish(result, (column.probe for column in result.columns))


def tokenize(lab: Lab, revision: str, cases: Cases) -> Tokenization:
    """One revision's tokens. A request that its era cannot meet is an error."""
    unjudged = [replace(case, ids=None) for case in lab.resources.complete(cases)]
    result = Tokenization(**vars(compare(lab, [revision], unjudged)))
    if all(seen.outcome == Outcome.UNSUPPORTED for seen in result.results):
        raise InputError(f"{revision}: {result.results[0].detail}")
    return result


def check(lab: Lab, cases: Cases, *, good: str | None = None) -> Check:
    """Judge the work tree by the cases' own ids, the reference, or the revision `good`."""
    work = Work(lab.resources)
    given, source = work.cases(cases), lab.resources.source
    is_by_status = not good and bool(lab.command and lab.command.ignores_output)
    is_stated = is_by_status or bool(lab.reference) or any(it.ids is not None for it in given)
    if bool(good) == is_stated:
        raise InputError(
            "say what is right with one of --expect, --reference, --good or cases with ids, or for"
            " a command with --exit-code or --crashes"
        )
    if not source.work_tree().is_llama_cpp:
        raise InputError(f"{source.name} is not a llama.cpp clone")
    subjects = [("good", Subject.parse(lab, good).job())] if good else []
    sampler, columns = observe_columns(work, given, [*subjects, ("work tree", Job(None))])
    if is_by_status:
        sampler.state("expected", [Observation(Outcome.OK, {EXIT_STATUS: 0}, summary="success")])
        columns = {"expected": Column("expected", sampler.first["expected"]), **columns}
    (right, tree), observer, given = columns, sampler.observer, list(sampler.cases)
    coverage = Coverage(sampler, right, tree)
    every = coverage.watched
    usual = observer.descriptions[0]
    effort = Effort(2, usual.runs, usual.seconds)
    for number, answer in enumerate(columns[right].probe.results, 1):
        if not answer.ok and number - 1 in every:
            name = columns[right].name
            raise InputError(f"the {name} answer to case {number} is missing ({answer.summary})")
    judgement = judge(sampler, right, tree, every, effort)

    def can_be_judged(case: int) -> bool:
        """A model that does not load is the fault only where its weights are what is watched."""
        seen, runs_it = sampler.typical(tree, case), observer.oracle_of(given[case]).needs_weights
        return seen.was_tried or (runs_it and seen.outcome == Outcome.LOAD_ERROR)

    # A failure that came and went is a fault too, unless the good side has it as well.
    unknown = judgement.that_are(Verdict.UNKNOWN)
    symptoms, remarks = _differences(sampler, right, tree, judgement)
    if lab.command:  # over a long range, new fields and labels are the rule
        ends = Endpoints(sampler, right, tree, True, [], judgement)
        of_form = [it for it in symptoms if it.aspect.weight == Weight.FORM and not ends.loses(it)]
        symptoms = [it for it in symptoms if it not in of_form]
        names = listed([*dict.fromkeys(map(sampler.name_of, of_form))], _MOST_SHOWN)
        remarks += [f"only the form differs, which does not count: {names}"] * bool(of_form)
    symptoms += [it for it in unknown if right not in sampler.varying[it]]
    wrong = sorted({it.case for it in symptoms if can_be_judged(it.case)})
    unjudged = [case for case in every if not can_be_judged(case)] + [it.case for it in unknown]
    verdict, shown, notes = "good", [], [coverage.scope]
    if wrong:
        verdict, shown = "bad", wrong if given[0].workload else wrong[:_MOST_SHOWN]
        sides = (sampler.typical(name, wrong[0]) for name in (tree, right))
        notes = list(filter(None, [forgotten_specials(*sides)]))
        if len(given) > 1:
            notes.append(f"{len(wrong)} of {len(given)} cases are wrong")
    elif unjudged:
        verdict, shown, notes = "skip", unjudged[:1], []
    elif lab.command and (reason := shows_nothing(sampler, right, tree)):
        raise InputError(reason.message)
    notes = [*_prefaces(sampler), *notes, *dict.fromkeys(remarks), *coverage.gaps]
    if sampler.varying.keys() - judgement.set_aside:
        notes.append("the answers vary from run to run")
    result = Check(
        verdict=verdict,
        cases=[given[case] for case in shown],
        columns=[replace(column, probe=column.probe.only(shown)) for column in columns.values()],
        differing=list(range(len(shown))),
        notes=notes,
        proven=not observer.is_lean,
    )
    return work.finish(result, [columns[tree].probe])
