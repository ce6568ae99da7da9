"""Find the cases on which two sides disagree, shrink them, and group them by cause."""

import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from llama_bisect.auditing import causes
from llama_bisect.inputs.cases import Case, Kind, is_pair, write_cases
from llama_bisect.observations import Observation, Outcome, Probe
from llama_bisect.reference.client import OWN_ANSWER
from llama_bisect.results import Finding
from llama_bisect.search.shrink import shrink_texts

logger = logging.getLogger(__name__)

# How many mismatches are shrunk at a time. The first few usually account for most of the rest.
_WAVES = (24, 96, 384)
_Corpus = Sequence[tuple[Case, float]]


class Mismatch(NamedTuple):
    case: Case
    weight: float
    """0 for what is left of a case that has been counted under another cause."""
    kind: str


class Hunt:
    def __init__(self, observe: Callable[[Sequence[Case]], list[Probe]]) -> None:
        """`observe` returns the audited side's probe, and the other's."""
        self._observe = observe
        self._seen: dict[Case, tuple[Observation, Observation]] = {}
        self._smallest: dict[tuple[str, Case], list[float]] = defaultdict(list)
        """The weights of the corpus cases that each smallest input accounts for."""
        self.left: list[Mismatch] = []
        """The mismatches that are neither shrunk nor explained."""
        self.notes: list[str] = []

    def run(self, own: Sequence[Case], corpus: _Corpus, stops: set[int] | None) -> list[Finding]:
        """A case that has a name is reported under it, and as it is. The others are shrunk."""
        self._kinds([*own, *(case for case, _ in corpus)])
        found = self._as_they_are(own)
        vocabulary = next((case for case in self._seen if case.kind == Kind.VOCABULARY), None)
        if vocabulary and stops is not None:
            missing, self.notes = causes.check_stop_tokens(self._seen[vocabulary][0], stops)
            found += missing
        found += self._as_they_are([case for case, _ in corpus if case.name])
        self.left = self._mismatches([(case, weight) for case, weight in corpus if not case.name])
        for size in _WAVES:
            if pending := sorted(self.left, key=lambda item: (-item.weight, len(item.case.text))):
                logger.info("Shrinking %d of %d mismatches", min(size, len(pending)), len(pending))
                self._shrink(pending[:size])
                self.left = self._unexplained(pending[size:])
        return found + self._findings()

    def _kinds(self, cases: Sequence[Case]) -> list[str | None]:
        """How the sides disagree on each case, if they do. New cases are observed all at once."""
        if new := [case for case in dict.fromkeys(cases) if case not in self._seen]:
            ours, theirs = self._observe(new)
            for case, seen, right in zip(new, ours.results, theirs.results, strict=True):
                self._seen[case] = seen, right
        return [causes.disagreement(case, *self._seen[case]) for case in cases]

    def _as_they_are(self, cases: Sequence[Case]) -> list[Finding]:
        pairs = zip(cases, self._kinds(cases), strict=True)
        return [self._finding(kind, case.name, {case: [1]}) for case, kind in pairs if kind]

    def _mismatches(self, weighted: _Corpus) -> list[Mismatch]:
        kinds = self._kinds([case for case, _ in weighted])
        return [Mismatch(*item, kind) for item, kind in zip(weighted, kinds, strict=True) if kind]

    def _findings(self) -> list[Finding]:
        """Wrong ids, which harm the model, come before wrong decoding; then the commonest."""
        groups: dict[tuple[str, str], dict[Case, list[float]]] = defaultdict(dict)
        names = causes.name_all([(kind, case, *self._seen[case]) for kind, case in self._smallest])
        for ((kind, case), weights), cause in zip(self._smallest.items(), names, strict=True):
            groups[kind, cause][case] = weights
        weight = {group: sum(map(sum, members.values())) for group, members in groups.items()}
        ranked = sorted(groups, key=lambda group: (group[0] == "decode", -weight[group]))
        return [self._finding(*group, groups[group]) for group in ranked]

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

    def _shrink(self, wave: list[Mismatch]) -> None:
        # A time-out stays whole: every trial would have to be waited for.
        quick = [mismatch for mismatch in wave if mismatch.kind != Outcome.TIMEOUT]

        def shows(trials: list[tuple[int, bytes]]) -> list[bool]:
            kinds = self._kinds([replace(quick[i].case, text=text) for i, text in trials])
            return [kind == quick[i].kind for (i, _), kind in zip(trials, kinds, strict=True)]

        texts = iter(shrink_texts([mismatch.case.text for mismatch in quick], shows))
        for case, weight, kind in wave:
            smallest = case if kind == Outcome.TIMEOUT else replace(case, text=next(texts))
            self._smallest[kind, smallest].append(weight)

    def _unexplained(self, pending: list[Mismatch]) -> list[Mismatch]:
        """Credit each mismatch to a smallest input in it, and keep what is wrong besides."""
        decodings = [case for kind, case in self._smallest if kind == "decode"]
        by_fault = {causes.decoding_fault(case, self._seen[case][0]): case for case in decodings}
        rest = []
        for case, weight, kind in pending:
            fault = causes.decoding_fault(case, self._seen[case][0]) if kind == "decode" else ""
            if fault in by_fault:
                self._smallest[kind, by_fault[fault]].append(weight)
                continue
            text, known = self._without_known_causes(case, kind)
            if not known:
                rest.append((case, weight))
                continue
            self._smallest[kind, known[0]].append(weight)
            if text:
                rest.append((replace(case, text=text), 0))
        return self._mismatches(rest)

    def _without_known_causes(self, case: Case, kind: str) -> tuple[bytes, list[Case]]:
        """A mismatch's text less the smallest inputs that are in it, and those inputs."""
        text, known = case.text, []
        for its_kind, small in self._smallest:
            if its_kind == kind and small.add_special == case.add_special and small.text in text:
                known.append(small)
                text = text.replace(small.text, b"") if small.text else b""
        return text, known
