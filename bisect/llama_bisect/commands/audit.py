"""Hunt for inputs on which a revision and a reference, or two revisions, disagree."""

import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from llama_bisect.auditing.causes import decoding_fault, disagreement, name_causes
from llama_bisect.auditing.corpus import EVERYDAY, corpus_for
from llama_bisect.commands.compare import Subject
from llama_bisect.costs import Account
from llama_bisect.engine.verdicts import Judge
from llama_bisect.inputs.cases import Case, is_pair, write_cases
from llama_bisect.lab import Cases, Lab
from llama_bisect.observations import Observation, Outcome, Probe
from llama_bisect.results import Audit, Finding
from llama_bisect.search.shrink import shrink_texts
from llama_build import InputError, Untestable

logger = logging.getLogger(__name__)

# How many mismatches are shrunk at a time. The first few usually account for most of the rest.
_WAVES = (24, 96, 384)


@dataclass
class _Mismatch:
    case: Case
    weight: float
    kind: str


@dataclass
class _Hunt:
    observe: Callable[[Sequence[Case]], list[Probe]]
    seen: dict[Case, tuple[Observation, Observation]] = field(default_factory=dict)
    minimal: dict[tuple[str, Case], list[float]] = field(default_factory=lambda: defaultdict(list))
    """The weights of the corpus cases that each smallest input accounts for."""

    def kinds(self, cases: Sequence[Case]) -> list[str | None]:
        if new := [case for case in dict.fromkeys(cases) if case not in self.seen]:
            ours, theirs = self.observe(new)
            self.seen.update(zip(new, zip(ours.results, theirs.results, strict=True), strict=True))
        return [disagreement(case, *self.seen[case]) for case in cases]

    def mismatches(self, weighted: Sequence[tuple[Case, float]]) -> list[_Mismatch]:
        kinds = self.kinds([case for case, _ in weighted])
        return [_Mismatch(*item, kind) for item, kind in zip(weighted, kinds, strict=True) if kind]

    def shrink(self, wave: list[_Mismatch]) -> None:
        def shows(trials: list[tuple[int, bytes]]) -> list[bool]:
            kinds = self.kinds([replace(wave[i].case, text=text) for i, text in trials])
            return [kind == wave[i].kind for (i, _), kind in zip(trials, kinds, strict=True)]

        # A time-out stays whole: every trial would have to be waited for.
        texts = shrink_texts(
            [b"" if m.kind == Outcome.TIMEOUT else m.case.text for m in wave], shows
        )
        for mismatch, text in zip(wave, texts, strict=True):
            case = (
                mismatch.case
                if mismatch.kind == Outcome.TIMEOUT
                else replace(mismatch.case, text=text)
            )
            self.minimal[mismatch.kind, case].append(mismatch.weight)

    def unexplained(self, pending: list[_Mismatch]) -> list[_Mismatch]:
        """Credit each mismatch to a smallest input in it, and keep what is wrong besides."""
        rest = []
        faults = {
            fault: weights
            for key, weights in self.minimal.items()
            if (fault := self._decoding_fault(*key))
        }
        for mismatch in pending:
            if known := faults.get(self._decoding_fault(mismatch.kind, mismatch.case)):
                known.append(mismatch.weight)
                continue
            case, credited = mismatch.case, False
            for (kind, small), weights in self.minimal.items():
                if (
                    kind == mismatch.kind
                    and small.text in case.text
                    and small.add_special == case.add_special
                ):
                    weights += [mismatch.weight] * (not credited)
                    case, credited = (
                        replace(
                            case, text=case.text.replace(small.text, b"") if small.text else b""
                        ),
                        True,
                    )
            if case.text or not credited:
                rest.append((case, 0 if credited else mismatch.weight))
        return self.mismatches(rest)

    def _decoding_fault(self, kind: str, case: Case) -> str:
        return decoding_fault(case, self.seen[case][0]) if kind == "decode" else ""

    def findings(self) -> list[Finding]:
        groups = defaultdict(list)
        causes = name_causes([(kind, case, *self.seen[case]) for kind, case in self.minimal])
        for ((kind, case), weights), cause in zip(self.minimal.items(), causes, strict=True):
            groups[kind, cause].append((case, weights))
        ranked = []
        for (kind, cause), members in groups.items():
            case, _ = max(members, key=lambda m: (sum(m[1]), -len(m[0].text)))
            weights = [weight for _, some in members for weight in some]
            finding = Finding(kind, cause, case, *self.seen[case], len(weights))
            ranked.append(((kind == "decode", -sum(weights)), finding))  # ids harm the model
        return [finding for _, finding in sorted(ranked, key=lambda item: item[0])]


def _save(hunt: _Hunt, findings: list[Finding], path: Path) -> None:
    cases = [finding.case for finding in findings]
    if is_pair(path):  # upstream's test neither adds nor parses special tokens
        cases = [replace(case, add_special=False, parse_special=False) for case in cases]
        hunt.kinds(cases)
        cases = [case for case in cases if hunt.seen[case][1].ok]
    write_cases(
        path, [replace(c, ids=hunt.seen[c][1].ids if hunt.seen[c][1].ok else None) for c in cases]
    )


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
    account = Account(lab)
    if bool(against) == bool(lab.reference):
        raise InputError("an audit needs either --reference or --against")
    subjects = [Subject.parse(lab, name) for name in filter(None, (revision, against))]
    lab.prepare(subject.backend for subject in subjects)
    first: list[Probe] = []

    sides: list[Callable[[Sequence[Case]], Probe]] = [partial(s.probe, lab) for s in subjects]
    sides += [lab.judge.probe] if lab.judge else []

    def observe(batch: Sequence[Case]) -> list[Probe]:
        probes = lab.host.each(lambda side: side(batch), sides)
        if not first:
            first.extend(probes)
            for subject, probe in zip(subjects, probes, strict=False):
                if Judge().verdict(probe) is None:
                    raise Untestable(
                        f"{subject.name} cannot be audited ({probe.results[0].summary})", probe.log
                    )
        return probes

    own = [(replace(case, ids=None, origin=()), EVERYDAY) for case in lab.settle(cases)]
    corpus = own + corpus_for(lab, subjects[0].revision, seed)
    logger.info("Running %d cases", len(corpus))
    hunt = _Hunt(observe)
    pending = hunt.mismatches(corpus)
    total = len(pending)
    for size in _WAVES:
        if pending:
            logger.info("Shrinking %d of %d mismatches", min(size, len(pending)), len(pending))
            pending.sort(key=lambda mismatch: (-mismatch.weight, len(mismatch.case.text)))
            hunt.shrink(pending[:size])
            pending = hunt.unexplained(pending[size:])
    findings = hunt.findings()
    if save:
        _save(hunt, findings, Path(save))
    result = Audit(
        subject=revision,
        against=against or str(lab.reference),
        level=first[0].level,
        cases=len(corpus),
        mismatches=total,
        findings=findings,
    )
    if pending:
        result.notes.append(
            f"{len(pending)} rarer mismatches were not shrunk, and may have other causes"
        )
    if first[0].level != "full" and any(finding.seen.broke for finding in findings):
        result.notes.append(
            "crashes and time-outs were seen on a lean build: confirm them with --full"
        )
    return account.close(result, first)
