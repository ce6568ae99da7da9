"""Hunt for inputs on which a revision and a reference, or two revisions, disagree."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from llama_bisect.auditing.corpus import EVERYDAY, corpus_for
from llama_bisect.auditing.hunt import Hunt
from llama_bisect.costs import Costs
from llama_bisect.inputs.cases import Case
from llama_bisect.lab import Lab
from llama_bisect.observations import Probe
from llama_bisect.resources import Cases
from llama_bisect.results import Audit
from llama_bisect.subjects import Subject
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


def audit(
    lab: Lab,
    revision: str,
    cases: Cases = (),
    *,
    against: str | None = None,
    seed: int = 0,
    save: str | Path | None = None,
) -> Audit:
    """Run the corpus and `cases`, judged by the lab's reference or by the revision `against`.

    Raises `Untestable` if a revision does not build or cannot load the model.
    """
    costs = Costs(lab)
    if not lab.oracle.cases_are_cheap:
        raise InputError(f"an audit runs thousands of cases, too many to watch their {lab.watch}")
    if bool(against) == bool(lab.reference):
        raise InputError("an audit needs either --reference or --against")
    subjects = [Subject.parse(lab, name) for name in (revision, against) if name]
    lab.prepare(subject.backend for subject in subjects)
    own = [replace(case, ids=None, origin=()) for case in lab.resources.complete(cases)]
    corpus = [(case, EVERYDAY) for case in own] + corpus_for(lab.resources, subjects[0].job(), seed)

    logger.info("Running %d cases", len(corpus))
    sides = _Sides(lab, subjects)
    hunt = Hunt(sides.observe)
    mismatches = hunt.mismatches(corpus)
    unexplained = hunt.account_for(mismatches)
    result = Audit(
        subject=revision,
        against=against or str(lab.reference),
        level=sides.first_probes[0].level,
        cases=len(corpus),
        mismatches=len(mismatches),
        findings=hunt.findings(),
    )
    if save:
        hunt.save(result.findings, Path(save))
    if not result.findings:
        result.notes.append(lab.oracle.scope(len(corpus), closely=False))
    if unexplained:
        result.notes.append(
            f"{len(unexplained)} rarer mismatches were not shrunk, and may have other causes"
        )
    if result.level in SHORTCUTS and any(finding.seen.broke for finding in result.findings):
        result.notes.append(
            "crashes and time-outs were seen on a lean build: confirm them with --full"
        )
    return costs.add_to(result, sides.first_probes)
