"""Find the cases on which two sides disagree, shrink them, and group them by cause."""

import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from llama_bisect.auditing.causes import DISPUTED, decoding_fault, disagreement, name_causes
from llama_bisect.inputs.cases import Case, Kind, is_pair, write_cases
from llama_bisect.observations import Observation, Outcome, Probe
from llama_bisect.reference.client import OWN_ANSWER
from llama_bisect.results import Finding
from llama_bisect.search.shrink import shrink_texts

logger = logging.getLogger(__name__)

# How many mismatches are shrunk at a time. The first few usually account for most of the rest.
_WAVES = (24, 96, 384)


@dataclass
class Mismatch:
    case: Case
    weight: float
    """0 for what is left of a case that has been counted under another cause."""
    kind: str


@dataclass
class Catch:
    own: list[Finding]
    """Of the user's cases."""
    findings: list[Finding]
    """Those first, and then the corpus's."""
    disputed: list[Finding]
    unexplained: int
    """Cases that are in no finding."""
    unshrunk: int
    """Those, and counted ones that are still wrong without their known causes."""


class Hunt:
    def __init__(self, observe: Callable[[Sequence[Case]], list[Probe]]) -> None:
        """`observe` returns the audited side's probe, and the other's."""
        self._observe = observe
        self._seen: dict[Case, tuple[Observation, Observation]] = {}
        self._smallest: dict[tuple[str, Case], list[float]] = defaultdict(list)
        """The weights of the corpus cases that each smallest input accounts for."""

    def run(self, own: Sequence[Case], corpus: Sequence[tuple[Case, float]]) -> Catch:
        """A case that has a name is reported under it, and as it is."""
        self._kinds([*own, *(case for case, _ in corpus)])
        users = self._as_they_are(own)
        named = self._as_they_are([case for case, _ in corpus if case.name])
        left = self._account_for(self._mismatches([item for item in corpus if not item[0].name]))
        found = [*users, *named, *self._findings()]
        return Catch(
            [finding for finding in users if finding.kind != DISPUTED],
            [finding for finding in found if finding.kind != DISPUTED],
            [finding for finding in found if finding.kind == DISPUTED],
            sum(bool(mismatch.weight) and mismatch.kind != DISPUTED for mismatch in left),
            len(left),
        )

    def seen(self, case: Case) -> Observation:
        return self._seen[case][0]

    def _as_they_are(self, cases: Sequence[Case]) -> list[Finding]:
        pairs = zip(cases, self._kinds(cases), strict=True)
        return [self._finding(kind, case.name, {case: [1]}) for case, kind in pairs if kind]

    def _mismatches(self, weighted: Sequence[tuple[Case, float]]) -> list[Mismatch]:
        kinds = self._kinds([case for case, _ in weighted])
        return [Mismatch(*item, kind) for item, kind in zip(weighted, kinds, strict=True) if kind]

    def _account_for(self, pending: list[Mismatch]) -> list[Mismatch]:
        """Shrink mismatches, the commonest first. Return those that remain unexplained."""
        for size in _WAVES:
            if pending:
                logger.info("Shrinking %d of %d mismatches", min(size, len(pending)), len(pending))
                pending = sorted(pending, key=lambda item: (-item.weight, len(item.case.text)))
                self._shrink(pending[:size])
                pending = self._unexplained(pending[size:])
        return pending

    def _findings(self) -> list[Finding]:
        """Wrong ids, which harm the model, come before wrong decoding; then the commonest."""
        groups: dict[tuple[str, str], dict[Case, list[float]]] = defaultdict(dict)
        causes = name_causes([(kind, case, *self._seen[case]) for kind, case in self._smallest])
        for ((kind, case), weights), cause in zip(self._smallest.items(), causes, strict=True):
            groups[kind, cause][case] = weights

        def rank(group: tuple[str, str]) -> tuple[bool, float]:
            kind, _ = group
            return kind == "decode", -sum(map(sum, groups[group].values()))

        return [self._finding(*group, groups[group]) for group in sorted(groups, key=rank)]

    def save(self, findings: list[Finding], path: Path) -> None:
        """Write the findings' texts, with the other side's ids unless its judges disagree."""
        cases = [finding.case for finding in findings if finding.case.kind == Kind.TEXT]
        if is_pair(path):  # upstream's test neither adds nor parses special tokens
            cases = [replace(case, add_special=False, parse_special=False) for case in cases]
            self._kinds(cases)
        saved = []
        for case in cases:
            _, right = self._seen[case]
            if right.ok and not right.get(OWN_ANSWER):
                saved.append(replace(case, ids=right.ids))
            elif not is_pair(path):
                saved.append(case)
        write_cases(path, saved)

    def _finding(self, kind: str, cause: str, members: dict[Case, list[float]]) -> Finding:
        example = max(members, key=lambda case: (sum(members[case]), -len(case.text)))
        seen, expected = self._seen[example]
        if seen.ids == expected.ids:  # transformers has the same fault
            expected = expected.get(OWN_ANSWER) or expected
        count = sum(bool(weight) for weights in members.values() for weight in weights)
        return Finding(kind, cause, example, seen, expected, count)

    def _kinds(self, cases: Sequence[Case]) -> list[str | None]:
        if new := [case for case in dict.fromkeys(cases) if case not in self._seen]:
            ours, theirs = self._observe(new)
            for case, seen, right in zip(new, ours.results, theirs.results, strict=True):
                self._seen[case] = seen, right
        return [disagreement(case, *self._seen[case]) for case in cases]

    def _shrink(self, wave: list[Mismatch]) -> None:
        # A time-out stays whole: every trial would have to be waited for.
        quick = [mismatch for mismatch in wave if mismatch.kind != Outcome.TIMEOUT]

        def shows(trials: list[tuple[int, bytes]]) -> list[bool]:
            kinds = self._kinds([replace(quick[i].case, text=text) for i, text in trials])
            return [kind == quick[i].kind for (i, _), kind in zip(trials, kinds, strict=True)]

        texts = shrink_texts([mismatch.case.text for mismatch in quick], shows)
        for mismatch, text in zip(quick, texts, strict=True):
            mismatch.case = replace(mismatch.case, text=text)
        for mismatch in wave:
            self._smallest[mismatch.kind, mismatch.case].append(mismatch.weight)

    def _unexplained(self, pending: list[Mismatch]) -> list[Mismatch]:
        """Credit each mismatch to a smallest input in it, and keep what is wrong besides."""
        decoding_faults = {
            self._decoding_fault(case): weights
            for (kind, case), weights in self._smallest.items()
            if kind == "decode"
        }
        rest = []
        for mismatch in pending:
            fault = self._decoding_fault(mismatch.case) if mismatch.kind == "decode" else None
            if fault in decoding_faults:
                decoding_faults[fault].append(mismatch.weight)
                continue
            text, causes = self._without_known_causes(mismatch)
            if not causes:
                rest.append((mismatch.case, mismatch.weight))
                continue
            self._smallest[mismatch.kind, causes[0]].append(mismatch.weight)
            if text:
                rest.append((replace(mismatch.case, text=text), 0))
        return self._mismatches(rest)

    def _without_known_causes(self, mismatch: Mismatch) -> tuple[bytes, list[Case]]:
        """A mismatch's text less the smallest inputs that are in it, and those inputs."""
        text, causes = mismatch.case.text, []
        for kind, small in self._smallest:
            is_alike = kind == mismatch.kind and small.add_special == mismatch.case.add_special
            if is_alike and small.text in text:
                causes.append(small)
                text = text.replace(small.text, b"") if small.text else b""
        return text, causes

    def _decoding_fault(self, case: Case) -> str:
        return decoding_fault(case, self._seen[case][0])
