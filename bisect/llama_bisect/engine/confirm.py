"""Make sure that a boundary is the revisions' doing, and not that of a lean build or of luck."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from llama_bisect.engine.errors import NeedsFullBuilds, NoAnswer
from llama_bisect.engine.search import Search
from llama_bisect.jobs import Job
from llama_bisect.observations import Probe
from llama_bisect.oracles.base import Oracle, Repeats
from llama_bisect.quoting import short
from llama_bisect.results import Column, Status
from llama_bisect.search.boundaries import Boundary
from llama_build import Level
from llama_build.native.options import SHORTCUTS

logger = logging.getLogger(__name__)


def doubt_lean_crashes(probes: Sequence[Probe]) -> None:
    """For a search that cannot start: a crash or a hang may be the lean build's own."""
    for probe in probes:
        if probe.level in SHORTCUTS and probe.results[0].broke:
            raise NeedsFullBuilds("An endpoint crashed or hung on a lean build")


def confirm_crashes(search: Search, revisions: Sequence[str]) -> None:
    """For the revisions that set the question: a crash that is not real would set a wrong one."""
    _confirm(search, [name for name in revisions if search.probes[name].results[0].broke])


def confirm_guesses(search: Search, boundaries: Sequence[Boundary], ends: tuple[str, str]) -> None:
    """Leave nothing that the answer rests on to lean builds. `ends` are the good and the bad."""
    if not search.observer.oracle.knows_what_is_right:
        # Only the bad endpoint says which change is asked about. A lean build may not show it.
        _confirm(search, ends[1:])
    for boundary in boundaries:
        hiding = boundary.candidates[:-1]
        _confirm(search, [boundary.after, *boundary.before, *hiding[:1], *hiding[-1:]])
        if not boundary.proven and not hiding:
            raise NeedsFullBuilds("Lean builds cannot tell which side of a merge is to blame")


def confirm_on_full_builds(search: Search, boundary: Boundary) -> None:
    probes, sides = search.probes, [*boundary.before, boundary.after]
    # The two ends of a crashing stretch speak for it: each full build takes minutes.
    hiding = [name for name in boundary.candidates[:-1] if probes[name].results[0].broke]
    _confirm(search, hiding[:1] + hiding[-1:])
    differing = search.differing(boundary)
    breaks = any(probes[side].results[index].broke for side in sides for index in differing)
    one_side_is_optimised = any(probes[side].level == Level.FULL for side in sides)
    if breaks or one_side_is_optimised:
        _confirm(search, sides)
    if not boundary.proven and len(boundary.candidates) == 1:  # a crash on a branch may be why
        confirm_crashes(search, list(probes))


def _confirm(search: Search, revisions: Sequence[str]) -> None:
    """Raise `NeedsFullBuilds` unless their full builds do what their cheaper builds did."""
    doubtful = [name for name in dict.fromkeys(revisions) if search.probes[name].level in SHORTCUTS]
    if not doubtful:
        return
    logger.info("Confirming %s on full builds", ", ".join(map(short, doubtful)))
    observer, jobs = search.observer, [Job(name, search.cases, full=True) for name in doubtful]
    probes = observer.provider.together(partial(observer.observe_all, jobs))
    verdict = search.criterion.verdict
    for revision, probe in zip(doubtful, probes, strict=True):
        if verdict(probe) != verdict(search.probes[revision]):
            raise NeedsFullBuilds("It does not hold there")
        search.probes[revision] = probe


def confirm_by_repeating(search: Search, boundary: Boundary, least_runs: int) -> None:
    sides, index = [*boundary.before, boundary.after], search.example(boundary)
    case = search.cases[index] if search.cases else None
    seen = [search.probes[side].results[index] for side in sides]
    repeats = search.observer.oracle.repeats(case, seen)
    repeats = replace(repeats, rounds=max(repeats.rounds, least_runs - 1))
    logger.info("Repeating both sides of %s (rounds: %d)", short(boundary.after), repeats.rounds)
    # Two machines can differ too, and that must not pass for a difference of two revisions.
    search.observer.provider.together(partial(repeat, search, sides, index, repeats))


def repeat(search: Search, revisions: Sequence[str], index: int, repeats: Repeats) -> None:
    """Raise `NoAnswer` if a revision answers a case differently when it is asked again."""
    cases = list(search.cases[index : index + 1]) * repeats.copies
    key = search.criterion.aspect.key
    order = list(revisions)
    for attempt in range(1, repeats.rounds + 1):
        order.reverse()  # so that what depends on the previous run cannot keep in step with us
        jobs = [
            Job(name, cases, search.probes[name].level == Level.FULL, attempt) for name in order
        ]
        for revision, probe in zip(order, search.observer.observe_all(jobs), strict=True):
            first = search.probes[revision].only([index])
            for at, seen in enumerate(probe.results):
                if key(seen) != key(first.results[0]):
                    raise unstable(search.observer.oracle, revision, index, first, probe.only([at]))


def unstable(oracle: Oracle, revision: str, index: int, first: Probe, again: Probe) -> NoAnswer:
    name, advice = short(revision), oracle.if_unstable
    message = f"{name} answers differently when asked again, so no commit can be blamed. {advice}"
    columns = [Column(f"{name}, first time", first), Column(f"{name}, again", again)]
    return NoAnswer(Status.UNSTABLE, message.strip(), index=index, columns=columns)
