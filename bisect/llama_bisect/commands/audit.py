"""Hunt for inputs on which a revision and a reference, or two revisions, disagree."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from llama_bisect.auditing.hunt import Hunt
from llama_bisect.auditing.stops import check_stop_tokens
from llama_bisect.commands.costs import Costs
from llama_bisect.commands.subjects import Subject
from llama_bisect.inputs.cases import VOCABULARY, Case, Kind
from llama_bisect.lab import Lab
from llama_bisect.observations import Probe
from llama_bisect.quoting import counted
from llama_bisect.resources import Cases
from llama_bisect.results import Audit
from llama_build import InputError, Untestable
from llama_build.native.options import SHORTCUTS

logger = logging.getLogger(__name__)


class _Sides:
    """The audited revision, and the revision or the reference that it is held against."""

    def __init__(self, lab: Lab, subjects: Sequence[Subject]) -> None:
        self._host, self._observer, self._subjects = lab.host, lab.observer, subjects
        self._sides: list[Callable[[Sequence[Case]], Probe]] = [
            partial(self._observe_subject, subject) for subject in subjects
        ]
        if reference := lab.resources.reference:
            self._sides.append(reference.probe)
        self.first_probes: list[Probe] = []

    def observe(self, cases: Sequence[Case]) -> list[Probe]:
        probes = self._host.each(lambda side: side(cases), self._sides)
        if not self.first_probes:
            self.first_probes = probes
            for subject, probe in zip(self._subjects, probes, strict=False):
                if not any(seen.was_tried for seen in probe.results):
                    reason = f"{subject.name} cannot be audited ({probe.results[0].summary})"
                    raise Untestable(reason, probe.log)
        return probes

    def _observe_subject(self, subject: Subject, cases: Sequence[Case]) -> Probe:
        return self._observer.observe(subject.job(cases))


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

    Raises `Untestable` if a revision does not build or cannot load the model.
    """
    costs = Costs(lab)
    if not lab.oracle.can_be_audited:
        raise InputError(f"an audit runs too many cases to watch their {lab.oracle.name}")
    if bool(against) == bool(lab.reference):
        raise InputError("an audit needs either --reference or --against")
    subjects = [Subject.parse(lab, name) for name in (revision, against) if name]
    lab.prepare(subject.backend for subject in subjects)
    own = _named(lab.resources.complete(cases))
    corpus = lab.oracle.corpus([subject.job() for subject in subjects], seed)
    everything = [*own, *(case for case, _ in corpus)]
    if save and not any(case.kind == Kind.TEXT for case in everything):
        raise InputError(f"--save writes texts, and --watch {lab.watch} has none")

    logger.info("Running %s", counted(len(everything), "case"))
    sides = _Sides(lab, subjects)
    hunt = Hunt(sides.observe)
    outcome = hunt.run(own, corpus)
    described = lab.source.describe(subjects[0].revision)
    result = Audit(
        subject=revision,
        against=against or str(lab.reference),
        level=sides.first_probes[0].level,
        cases=len(everything),
        mismatches=sum(finding.count for finding in outcome.findings) + outcome.unexplained,
        findings=outcome.findings,
        disputed=outcome.disputed,
        unexplained=outcome.unexplained,
        model=lab.resources.model_name,
        commit=described.upstream or described.id,
    )
    if (reference := lab.resources.reference) and VOCABULARY in everything:
        check_stop_tokens(result, hunt.seen(VOCABULARY), reference.stop_ids, len(outcome.own))
    result.findings = [
        replace(finding, upstream_command=lab.oracle.upstream_command(finding.case))
        for finding in result.findings
    ]
    if save:
        hunt.save([*result.findings, *result.disputed], Path(save))
    if not result.findings:
        result.notes.append(lab.oracle.scope(len(everything), closely=bool(against)))
    if outcome.unshrunk:
        result.notes.append(
            f"{outcome.unshrunk} rarer mismatches were not shrunk, and may have other causes;"
            f" {outcome.unexplained} of them are in no finding"
        )
    if result.level in SHORTCUTS and any(finding.seen.broke for finding in result.findings):
        result.notes.append(
            "crashes and time-outs were seen on a lean build: confirm them with --full"
        )
    return costs.add_to(result, sides.first_probes)
