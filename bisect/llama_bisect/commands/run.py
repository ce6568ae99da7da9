"""Find the commit that changed a behaviour."""

import logging
from dataclasses import dataclass, replace

from llama_bisect.command_line import command_line
from llama_bisect.costs import Account
from llama_bisect.engine.changes import describe, instability
from llama_bisect.engine.endpoints import DeadEnd, Lead, examine, one_case
from llama_bisect.engine.explain import explain_change
from llama_bisect.engine.search import Interrupted, Walk, short
from llama_bisect.engine.verdicts import Judge
from llama_bisect.inputs.cases import Case
from llama_bisect.lab import Cases, Lab
from llama_bisect.observations import Observation, Probe
from llama_bisect.oracles.command import COMMAND_ORIGIN
from llama_bisect.results import Bisection, Column, Status
from llama_bisect.search.boundaries import Boundary
from llama_build import InputError, Level

logger = logging.getLogger(__name__)


@dataclass
class _Question:
    lab: Lab
    good: str
    bad: str
    base: str
    cases: list[Case]
    expected: list[Observation | None]
    ranges: list[tuple[str, str]]
    """Where the change is known to lie, should Ctrl-C come outside a search."""

    def answer(self, full: bool) -> Bisection | None:
        """None means that lean builds met a crash or a time-out that full ones must settle."""
        lab, ends = self.lab, [self.good, self.bad]
        logger.info("Testing the endpoints %s and %s", *map(short, ends))
        probes = lab.host.each(lambda end: lab.probe(end, self.cases, full=full), ends)
        good, bad = (
            Column(f"{role} ({short(end)})", probe, lab.source.describe(end))
            for role, end, probe in zip(("good", "bad"), ends, probes, strict=True)
        )
        named = (
            replace(good, name=f"the good revision {short(self.good)}"),
            replace(bad, name=f"the bad revision {short(self.bad)}"),
        )
        lead = examine(lab, *named, self.expected, good_is_older=self.base == self.good)
        columns = [replace(end, probe=one_case(end.probe, lead.index)) for end in (good, bad)]
        result = Bisection(
            status=Status.FOUND, message="", cases=[self.cases[lead.index]], endpoints=columns
        )
        if right := self.expected[lead.index]:
            result.endpoints = [*columns, Column("expected", Probe((right,)))]

        walk = Walk(lab, result.cases, lead.judge if isinstance(lead, Lead) else Judge(), full)
        for end, column in zip(ends, columns, strict=True):
            walk.record(end, column.probe)
        result.path = walk.path
        if (
            lab.command
            and None not in walk.verdicts.values()
            and (unstable := instability(walk, ends))
        ):
            result.status, result.message, result.endpoints = unstable
            return result
        if isinstance(lead, DeadEnd):
            if any(c.probe.results[0].broke and c.probe.level != Level.FULL for c in columns):
                logger.info("An endpoint crashed or hung on a lean build; trying full builds")
                return None
            result.status, result.message = lead.status, lead.message[0].upper() + lead.message[1:]
            result.notes += lead.advice
            return result
        if len(self.cases) > 1:
            result.notes.append(
                f"followed case {lead.index + 1} of {len(self.cases)}; {lead.others} more differ"
            )
        return self._search(walk, result, right)

    def _search(self, walk: Walk, result: Bisection, right: Observation | None) -> Bisection | None:
        walk.test([self.base])
        verdicts = walk.verdicts
        if verdicts[self.base] is None:
            result.status = Status.UNTESTABLE
            result.message = (
                f"The endpoints have diverged, and their merge base {short(self.base)} cannot be"
                f" tested: {walk.probes[self.base].results[0].detail}"
            )
            return result
        found = {
            tip: walk.search(self.lab.source.history(self.base, tip), self.base, tip)
            for tip in (self.good, self.bad)
            if verdicts[tip] != verdicts[self.base]
        }
        boundaries = [boundary for some in found.values() for boundary in some]
        self.ranges = [(boundary.before[0], boundary.after) for boundary in boundaries]
        if not all(map(walk.holds_on_full_builds, boundaries)):
            return None
        for boundary in boundaries:
            if unstable := instability(walk, [*boundary.before, boundary.after]):
                result.status, result.message, result.endpoints = unstable
                return result

        result.is_fix = self.bad not in found
        tip = self.good if result.is_fix else self.bad
        culprit = _culprit(walk, found[tip], self.good, result.is_fix)
        result.changes = [replace(describe(walk, b), expected=right) for b in boundaries]
        result.culprit = result.changes[boundaries.index(culprit)]
        result.status = Status.FOUND if culprit.proven else Status.RANGE
        result.message = _verdict(culprit, "fix" if result.is_fix else "first bad revision")
        if len(boundaries) > 1:
            result.message += f" Behaviour changes {len(boundaries)} times in this range"
            differs = not result.is_fix and verdicts[culprit.after] != verdicts[self.bad]
            result.message += ", and a later change gives the bad revision's." if differs else "."
        return result


def _culprit(walk: Walk, boundaries: list[Boundary], good: str, is_fix: bool) -> Boundary:
    """Of several changes, the last that leaves the good behaviour, or that reaches it."""
    right = walk.verdicts[good]
    fitting = [b for b in boundaries if walk.verdicts[b.after if is_fix else b.before[0]] == right]
    return (fitting or boundaries)[-1]


def _verdict(culprit: Boundary, role: str) -> str:
    if culprit.proven:
        return f"The {role} is {short(culprit.after)}."
    if (count := len(culprit.candidates)) > 1:
        return f"The {role} is one of {count}: revisions that cannot be tested hide which."
    return (
        f"The change arrives with {short(culprit.after)}, but not all of its parents were seen"
        " with the old behaviour, so it may not be to blame."
    )


def run(
    lab: Lab, good: str, bad: str, cases: Cases = (), *, explain: bool = False, budget: int = 30
) -> Bisection:
    """Find where `bad` stopped behaving like `good`; if `good` is the newer one, find the fix.

    `explain` shrinks the input, and narrows the culprit's diff in at most `budget` trials.
    """
    account = Account(lab)
    settled = lab.settle(cases)
    if bool(settled) == bool(lab.command):
        raise InputError(
            "--exec takes no input"
            if settled
            else "give an input: --text, --file, --cases or --chat"
        )
    settled = settled or lab.settle(Case(b"", origin=COMMAND_ORIGIN))
    ends = [lab.source.resolve(good), lab.source.resolve(bad)]
    if ends[0] == ends[1]:
        raise InputError(f"--good and --bad are the same revision, {short(ends[0])}")
    base = lab.source.merge_base(*ends)
    lab.prepare()
    question = _Question(
        lab, ends[0], ends[1], base, settled, lab.expected(settled), [(ends[0], ends[1])]
    )
    try:
        result = question.answer(lab.full) or question.answer(full=True)
        assert result  # full builds settle everything
        if explain and result.culprit and result.culprit.revision:
            result.culprit.explanation = explain_change(lab, result.culprit, budget)
    except Interrupted:
        raise
    except KeyboardInterrupt:
        raise Interrupted(question.ranges) from None
    result.model, result.backend = str(lab.model or lab.convert or ""), lab.backend
    result.converted = bool(lab.convert)
    result.command = command_line(
        lab, ["run", "--good", ends[0], "--bad", ends[1]], result.cases[0]
    )
    return account.close(result, (column.probe for column in result.endpoints))
