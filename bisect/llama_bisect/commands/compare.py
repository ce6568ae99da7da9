"""Show one revision's tokens, or several side by side."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from llama_bisect.costs import Account
from llama_bisect.inputs.cases import Case
from llama_bisect.lab import Cases, Lab
from llama_bisect.observations import Observation, Outcome, Probe
from llama_bisect.results import Column, Comparison, Tokenization
from llama_build import InputError, Patch, Tree, Untestable


@dataclass(frozen=True)
class Subject:
    """A revision as a column names it: `REV`, with any of `+FILE.diff` and `@cuda` after it."""

    name: str
    revision: str
    patch: Patch | None
    backend: str

    @classmethod
    def parse(cls, lab: Lab, name: str) -> "Subject":
        rest, backend = name, lab.backend
        if suffix := re.search(r"@(cpu|cuda)$", name):
            rest, backend = name[: suffix.start()], suffix[1]
        for plus in re.finditer(r"\+", rest):
            path = os.path.expanduser(rest[plus.end() :])
            if os.path.exists(path) or ("+" not in path and path.endswith((".diff", ".patch"))):
                return cls(
                    name, lab.source.resolve(rest[: plus.start()]), Patch.read(path), backend
                )
        return cls(name, lab.source.resolve(rest), None, backend)

    def tree(self, lab: Lab) -> Tree:
        tree = lab.tree(self.revision)
        return self.patch.apply(lab.host, tree) if self.patch else tree

    def probe(self, lab: Lab, cases: Sequence[Case], full: bool = False) -> Probe:
        try:
            return lab.probe(self.tree(lab), cases, full=full, backend=self.backend)
        except Untestable as failure:
            return Probe.failed(len(cases), Outcome.UNTESTABLE, str(failure), failure.log)


def settle_input(lab: Lab, cases: Cases) -> list[Case]:
    if settled := lab.settle(cases):
        return settled
    raise InputError("give an input: --text, --file, --cases or --chat")


def expectation(lab: Lab, cases: Sequence[Case]) -> Column | None:
    """A column of what is right, if anything says so."""
    expected = lab.expected(cases)
    if not any(expected):
        return None
    unknown = Observation(Outcome.UNSUPPORTED, detail="no ids were given for this case")
    return Column(
        "reference" if lab.reference else "expected", Probe(tuple(e or unknown for e in expected))
    )


def compare(lab: Lab, revisions: Sequence[str], cases: Cases) -> Comparison:
    """One column for each revision, after one for the reference if there is one."""
    account = Account(lab)
    settled = settle_input(lab, cases)
    names = [revisions] if isinstance(revisions, str) else revisions
    subjects = [Subject.parse(lab, name) for name in names]
    lab.prepare(subject.backend for subject in subjects)
    probes = lab.host.each(lambda subject: subject.probe(lab, settled), subjects)
    columns = [
        Column(s.name, p, lab.source.describe(s.revision))
        for s, p in zip(subjects, probes, strict=True)
    ]
    right = expectation(lab, settled)
    return account.close(
        Comparison(cases=settled, columns=[right, *columns] if right else columns), probes
    )


def tokenize(lab: Lab, revision: str, cases: Cases) -> Tokenization:
    """One revision's tokens. A request that its era cannot meet is an error."""
    unjudged = [replace(case, ids=None) for case in lab.settle(cases)]
    result = Tokenization(**vars(compare(lab, [revision], unjudged)))
    if all(seen.outcome == Outcome.UNSUPPORTED for seen in result.results):
        raise InputError(f"{revision}: {result.results[0].detail}")
    return result
