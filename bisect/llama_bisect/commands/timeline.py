"""List every change of behaviour in a range, including those that are later undone."""

from llama_bisect.auditing.corpus import corpus_for
from llama_bisect.costs import Account
from llama_bisect.engine.changes import describe, instability
from llama_bisect.engine.endpoints import untestable
from llama_bisect.engine.explain import smallest_input
from llama_bisect.engine.search import Walk, short
from llama_bisect.engine.verdicts import Judge, is_right
from llama_bisect.inputs.cases import Case
from llama_bisect.lab import Cases, Lab
from llama_bisect.observations import Observation
from llama_bisect.results import Bisection, Change, Column, Status
from llama_bisect.search.boundaries import Boundary, main_line
from llama_bisect.search.priors import suspects
from llama_build import InputError

_TRENDS = {
    (True, False): "better",
    (False, True): "worse",
    (True, True): "mixed",
    (False, False): "neither",
}


def _example(walk: Walk, boundary: Boundary) -> int:
    """The first differing case, since the corpus puts common text first; ids before crashes."""
    sides = walk.probes[boundary.before[0]], walk.probes[boundary.after]
    return min(
        walk.differing(boundary), key=lambda i: not all(side.results[i].ok for side in sides)
    )


def _describe(walk: Walk, boundary: Boundary, expected: list[Observation | None]) -> Change:
    change = describe(walk, boundary, _example(walk, boundary))
    change.case, change.before, change.after = smallest_input(walk.lab, change)
    [change.expected] = walk.lab.expected([change.case])
    old, new = walk.probes[boundary.before[0]].results, walk.probes[boundary.after].results
    known = [(i, right) for i in change.changed_cases if (right := expected[i]) and right.ok]
    if known:
        mended, broken = (
            any(is_right(side[i], right) for i, right in known) for side in (new, old)
        )
        change.trend = _TRENDS[mended, broken]
    return change


def _attempt(
    lab: Lab, old: str, new: str, cases: list[Case], exhaustive: bool, full: bool
) -> Bisection | None:
    probes = lab.host.each(lambda end: lab.probe(end, cases, full=full), [old, new])
    ends = [
        Column(short(end), probe, lab.source.describe(end))
        for end, probe in zip((old, new), probes, strict=True)
    ]
    result = Bisection(
        status=Status.NO_CHANGE,
        message="No change of behaviour was found.",
        cases=cases,
        endpoints=ends,
    )
    if dead_end := untestable(*ends):
        result.status, result.message = dead_end.status, dead_end.message
        return result
    if (
        not any(seen.ok for probe in probes for seen in probe.results)
        and not probes[0].results[0].broke
    ):
        result.status = Status.UNTESTABLE
        result.message = f"The model works at neither end ({probes[1].results[0].summary})."
        return result
    walk = Walk(lab, cases, Judge.for_endpoints(probes), full)
    walk.record(old, probes[0])
    walk.record(new, probes[1])
    history = lab.source.history(old, new)
    line = main_line(history.parents, old, new)
    likely = set(suspects(history.touched, bool(lab.convert)))
    required = [
        revision for revision in line if exhaustive or not history.touched or revision in likely
    ]
    boundaries = walk.search(history, old, new, required)
    if not all(map(walk.holds_on_full_builds, boundaries)):
        return None
    result.path = walk.path
    for boundary in boundaries:
        index = _example(walk, boundary)
        if unstable := instability(walk, [*boundary.before, boundary.after], index):
            result.status, result.message, result.endpoints = unstable
            result.cases = [cases[index]]
            return result

    expected = lab.expected(cases)
    result.changes = [_describe(walk, boundary, expected) for boundary in boundaries]
    result.grid = [Column(short(r), walk.probes[r]) for r in (old, *(b.after for b in boundaries))]
    if boundaries:
        result.status = Status.FOUND if all(b.proven for b in boundaries) else Status.RANGE
        result.message = f"{len(boundaries)} change{'s' * (len(boundaries) > 1)} of behaviour."
    known = [
        (seen, right)
        for seen, right in zip(probes[1].results, expected, strict=True)
        if right and right.ok
    ]
    if known:
        agreeing = sum(is_right(*pair) for pair in known)
        result.notes.append(
            f"{short(new)} gives the expected ids for {agreeing} of {len(known)} cases"
        )
    if unseen := sum(walk.verdicts.get(revision) is None for revision in line):
        advice = "; --exhaustive tries them all" if len(required) < len(line) else ""
        result.notes.append(
            f"{unseen} of {len(line)} revisions were not observed, so a change that is made and"
            f" undone among them is missed{advice}"
        )
    return result


def timeline(
    lab: Lab, first: str, last: str, cases: Cases = (), *, exhaustive: bool = False, seed: int = 0
) -> Bisection:
    """Test each revision that touches the tokenizer, and bisect wherever neighbours differ.

    `exhaustive` tests every revision of the main line. Without cases, the audit's corpus is used.
    """
    account = Account(lab)
    ends = [lab.source.resolve(first), lab.source.resolve(last)]
    old = lab.source.merge_base(*ends)
    if old not in ends or ends[0] == ends[1]:
        raise InputError("a timeline needs two revisions of which one descends from the other")
    new = ends[1 - ends.index(old)]
    lab.prepare()
    settled = lab.settle(cases) or [case for case, _ in corpus_for(lab, new, seed)]
    result = _attempt(lab, old, new, settled, exhaustive, lab.full) or _attempt(
        lab, old, new, settled, exhaustive, True
    )
    assert result  # full builds settle everything
    result.converted = bool(lab.convert)
    return account.close(result, (column.probe for column in result.endpoints))
