"""Describe a boundary for the user."""

from llama_bisect.engine.search import Search
from llama_bisect.jobs import Job
from llama_bisect.results import NO_INPUT, Change
from llama_bisect.search.boundaries import Boundary
from llama_build import Level


def describe(search: Search, boundary: Boundary) -> Change:
    observer, verdict = search.observer, search.criterion.verdict
    before, after = search.probes[boundary.before[0]], search.probes[boundary.after]
    candidates = [observer.source.describe(revision) for revision in boundary.candidates]
    index = search.example(boundary)
    change = Change(
        revision=candidates[0] if boundary.proven else None,
        previous=observer.source.describe(boundary.before[0]),
        candidates=candidates,
        case=search.cases[index] if search.cases else NO_INPUT,
        before=before.results[index],
        after=after.results[index],
        level=after.level or before.level,
        changed_cases=search.differing(boundary),
    )

    def is_new(library: str, converter: str) -> bool:
        job = Job(library, search.cases, after.level == Level.FULL, converter_from=converter)
        return verdict(observer.observe(job)) == verdict(after)

    observer.oracle.add_details(change, before, after, is_new)
    return change
