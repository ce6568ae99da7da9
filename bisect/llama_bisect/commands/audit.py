"""Hunt for inputs on which a revision and a reference, or two revisions, disagree."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from llama_bisect.auditing.causes import DISPUTED
from llama_bisect.auditing.hunt import Hunt
from llama_bisect.commands.compare import observe_columns
from llama_bisect.commands.subjects import Subject
from llama_bisect.commands.work import Work
from llama_bisect.engine.coverage import Coverage, scope
from llama_bisect.inputs.cases import Case, Kind
from llama_bisect.lab import Lab
from llama_bisect.observations import Observation, Outcome, Probe
from llama_bisect.oracles.base import watched
from llama_bisect.quoting import counted
from llama_bisect.resources import Cases
from llama_bisect.results import Audit, Finding
from llama_build import InputError, Untestable

logger = logging.getLogger(__name__)


def _named(cases: Sequence[Case]) -> list[Case]:
    """The user's cases, by their own names or else by their place in their file."""
    named = []
    for origin in dict.fromkeys(case.origin for case in cases):
        group = [case for case in cases if case.origin == origin]
        source = origin[1] if len(origin) > 1 else "your text"
        for number, case in enumerate(group, 1):
            place = f"{source}, case {number}" if len(group) > 1 else source
            named.append(replace(case, ids=None, origin=(), name=case.name or place))
    return named


def _audit_consistency(lab: Lab, revision: str, cases: Cases) -> Audit:
    work, subject = Work(lab.resources), Subject.parse(lab, revision)
    sampler, [key] = observe_columns(work, work.cases(cases), [(revision, subject.job())])
    probe, coverage = sampler.first[key], Coverage(sampler, None, key)
    if all(seen.outcome == Outcome.UNSUPPORTED for seen in probe.results):
        raise InputError(f"there is nothing to hold against a fresh run: {probe.results[0].detail}")
    if not any(seen.was_tried for seen in probe.results):
        raise Untestable(f"{revision} cannot be audited ({probe.results[0].summary})", probe.log)
    right = Observation(Outcome.OK, summary="what the same ids give")
    watched_cases = [(sampler.cases[at], probe.results[at]) for at in coverage.watched]
    findings = [
        Finding(seen.outcome, case.name or case.workload, case, seen, right, 1)
        for case, seen in watched_cases
        if not seen.ok
    ]
    result = Audit(
        subject=revision,
        against="a fresh run",
        level=probe.level,
        cases=len(watched_cases),
        mismatches=len(findings),
        findings=findings,
        model=lab.resources.model_name,
        proven=not sampler.observer.is_lean,
        commit=subject.commit(lab),
        notes=coverage.gaps if findings else [coverage.scope, *coverage.gaps],
    )
    return work.finish(result, [probe])


def audit(
    lab: Lab,
    revision: str,
    cases: Cases = (),
    *,
    against: str | None = None,
    seed: int = 0,
    save: str | Path | None = None,
) -> Audit:
    """Run `cases` and the corpus, judged by the lab's reference or by the revision `against`.

    Where the output is watched, the revision is held against itself in each workload.
    Raises `Untestable` if a revision does not build or cannot load the model.
    """
    work, resources = Work(lab.resources), lab.resources
    if lab.command:
        raise InputError("an audit has its own cases, so it takes no command")
    if any(needs_weights := [it.needs_weights for it in watched(resources.settings).values()]):
        if against or save or not all(needs_weights):
            raise InputError(
                "an audit of output holds a revision against itself, with no --against, --save or"
                " other --watch: to hold it against another, use compare"
            )
        with lab.changed(watch="consistency"):
            return _audit_consistency(lab, revision, cases)
    if bool(against) == bool(lab.reference):
        raise InputError("an audit needs either --reference or --against")
    subjects = [Subject.parse(lab, name) for name in (revision, against) if name]
    jobs = [subject.job() for subject in subjects]
    observer = work.without_search(jobs)
    own = _named(work.cases(cases, may_be_none=True) if cases else [])
    corpus = work.corpus(jobs, seed)
    everything = [*own, *(case for case, _ in corpus)]
    if save and not any(case.kind == Kind.TEXT for case in everything):
        raise InputError("--save writes texts, and what is watched has none")

    logger.info("Running %s", counted(len(everything), "case"))
    first_probes: list[Probe] = []

    def observe(cases: Sequence[Case]) -> list[Probe]:
        probes = observer.observe_all(replace(job, cases=cases) for job in jobs)
        for subject, probe in zip(subjects, probes, strict=True):
            if not first_probes and not any(seen.was_tried for seen in probe.results):
                reason = f"{subject.name} cannot be audited ({probe.results[0].summary})"
                raise Untestable(reason, probe.log)
        first_probes[:] = first_probes or probes
        return [*probes, resources.reference.probe(cases)] if resources.reference else probes

    hunt = Hunt(observe)
    found = hunt.run(own, corpus, resources.reference.stop_ids if resources.reference else None)
    unexplained = sum(bool(mismatch.weight) and mismatch.kind != DISPUTED for mismatch in hunt.left)
    findings = [
        replace(it, upstream_command=observer.oracle_of(it.case).reproduce(it.case, it.seen)[1])
        for it in found
        if it.kind != DISPUTED
    ]
    result = Audit(
        subject=revision,
        against=against or str(lab.reference),
        level=first_probes[0].level,
        cases=len(everything),
        mismatches=sum(finding.count for finding in findings) + unexplained,
        findings=findings,
        disputed=[it for it in found if it.kind == DISPUTED],
        unexplained=unexplained,
        model=resources.model_name,
        proven=not observer.is_lean,
        commit=subjects[0].commit(lab),
        notes=hunt.notes,
    )
    if save:
        hunt.save(findings + result.disputed, Path(save))
    if not findings:
        result.notes.append(scope(observer))
    if hunt.left:
        result.notes.append(
            f"{len(hunt.left)} rarer mismatches were not shrunk, and may have other causes;"
            f" {unexplained} of them are in no finding"
        )
    return work.finish(result, first_probes)
