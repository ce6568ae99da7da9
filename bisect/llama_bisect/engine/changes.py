"""Describe a boundary: its commits, which side changed, and how the vocabularies differ."""

from llama_bisect.engine.search import Walk, short
from llama_bisect.observations import Probe
from llama_bisect.oracles.tokens.vocabulary_diff import summarise
from llama_bisect.results import Change, Column, Status
from llama_bisect.search.boundaries import Boundary
from llama_build import Level


def _side(walk: Walk, old: str, new: str) -> str:
    """Cross each converter with the other revision's library."""
    before, after = walk.probes[old], walk.probes[new]
    if not walk.lab.convert or (
        before.model and after.model and before.model.key == after.model.key
    ):
        return "library"
    full = after.level == Level.FULL
    new_library, new_converter = (
        walk.judge.verdict(probe) == walk.judge.verdict(after)
        for probe in walk.lab.host.each(
            lambda pair: walk.lab.probe(pair[0], walk.cases, full=full, converter_from=pair[1]),
            [(new, old), (old, new)],
        )
    )
    if new_library == new_converter:
        return "both"
    return "library" if new_library else "converter"


def describe(walk: Walk, boundary: Boundary, index: int = 0) -> Change:
    """`index` is the case to show."""
    source = walk.lab.source
    before, after = walk.probes[boundary.before[0]], walk.probes[boundary.after]
    candidates = [source.describe(revision) for revision in boundary.candidates]
    differences = []
    if before.model and after.model and before.model.key != after.model.key:
        differences = summarise(before.model.metadata(), after.model.metadata())
    return Change(
        revision=candidates[0] if boundary.proven else None,
        previous=source.describe(boundary.before[0]),
        candidates=candidates,
        case=walk.cases[index],
        before=before.results[index],
        after=after.results[index],
        level=after.level or before.level,
        side=_side(walk, boundary.before[0], boundary.after),
        vocabulary_changes=differences,
        changed_cases=walk.differing(boundary),
    )


def instability(
    walk: Walk, revisions: list[str], index: int = 0
) -> tuple[Status, str, list[Column]] | None:
    """If a revision answers differently twice: why no commit is named, and the two answers."""
    if not (found := walk.unstable(revisions, index)):
        return None
    revision, second = found
    first = Probe((walk.probes[revision].results[index],), second.level)
    advice = " Fix the seed, or narrow the output with --match." * bool(walk.lab.command)
    return (
        Status.UNSTABLE,
        f"{short(revision)} answers differently when asked twice, so no commit can be"
        f" blamed.{advice}",
        [
            Column(f"{short(revision)}, first time", first),
            Column(f"{short(revision)}, again", second),
        ],
    )
