"""Cheap builds guide, and real builds prove.

The same search runs on each kind of build, the cheapest first, over the user's whole range. Each
tells the next where to look, and nothing else: the answer is made of the last one's runs alone.
After a guide that was right, that takes four builds, of the endpoints, the culprit and its parent.
"""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from llama_bisect.aspects import FAILURE
from llama_bisect.engine.bisection import Question, RangeSearch
from llama_bisect.engine.explain import explain
from llama_bisect.engine.guides import CheaperSearch
from llama_bisect.engine.observer import Observer
from llama_bisect.engine.sampler import Sampler
from llama_bisect.engine.search import SoFar
from llama_bisect.quoting import short
from llama_bisect.results import Bisection, Status

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Binaries:
    """Upstream's builds of some revisions of a range."""

    observer: Observer
    ends: tuple[str, str]
    commits: Mapping[str, str]


def _cheapest_first(
    question: Question, real: Observer, binaries: Binaries | None
) -> list[Observer]:
    """The settings `full` and `lean` leave out the first search or the last."""
    settings, source = real.oracle_of(question.cases[0]).settings, real.source
    observers = [binaries.observer] if binaries else []
    lean = None if settings.full else real.lean()
    if settings.lean and (lean or observers):
        return [*observers, lean] if lean else observers
    # A rare fault's rate depends on the optimiser, and an exhaustive search trusts no guide.
    if lean and not question.repeat and not question.exhaustive:
        base = source.merge_base(*question.ends)
        size = sum(len(source.history(base, end).parents) for end in question.ends if end != base)
        if size >= max(each.least_for_lean for each in real.descriptions):
            observers.append(lean)
    return [*observers, real]


def answer(
    question: Question,
    real: Observer,
    kind: type[RangeSearch] = RangeSearch,
    binaries: Binaries | None = None,
) -> Bisection:
    observers, cheaper = _cheapest_first(question, real, binaries), CheaperSearch()
    so_far = SoFar([question.ends])
    searches: list[RangeSearch] = []
    results: list[Bisection] = []
    for observer in observers:
        commits = binaries.commits if binaries and observer is binaries.observer else {}
        asked = replace(question, ends=binaries.ends) if binaries and commits else question
        sampler = Sampler(observer, question.cases)
        if question.known and observer is real:
            sampler.adopt(question.known)
        for earlier in searches:  # a crash that any build had now and then is looked for
            flaky = [it for it in earlier.sampler.varying if it.aspect == FAILURE]
            sampler.varying.update({symptom: set() for symptom in flaky})
        is_a_guide = observer.is_lean and observer is not observers[-1]
        search = kind(asked, sampler, cheaper, so_far, is_a_guide)
        with so_far.told_if_interrupted():
            result = search.run()
        result.shown_at, result.proven = real.clock(), observer is real
        searches.append(search)
        results.append(result)
        if not result.proven:
            where = "upstream's binaries" if commits else "lean builds"
            logger.info("Likely, by %s: %s", where, result.message)
            result.message += f" This is not proven: it rests on {where}."
            so_far.likely = result
        if search.findings:
            renamed = [{commits.get(k, k): v for k, v in it.items()} for it in search.findings]
            cheaper = CheaperSearch(renamed)

    *guesses, result = results
    if question.budget is not None:
        so_far.likely = result
        with so_far.told_if_interrupted():
            _explain(result, searches, question.budget)
    result.path = [step for each in results for step in each.path]
    result.order = list(dict.fromkeys(name for each in results for name in each.order))
    if guesses and _places(guesses[-1]) == _places(result):
        result.shown_at = guesses[-1].shown_at
    elif guesses and guesses[-1].culprit and observers[-2].is_lean:
        wrong = short(guesses[-1].culprit.candidates[-1].id)
        result.notes.append(f"lean builds pointed to {wrong}, which full builds did not bear out")
    if result.culprit and result.culprit.revision:
        guessed_at = so_far.guessed_at.get(result.culprit.revision.id, result.shown_at)
        result.shown_at = min(result.shown_at, guessed_at)
    if binaries and guesses and result.status in (Status.NO_CHANGE, Status.ROUNDING):
        result = _only_in_binaries(real, binaries, guesses[0], result)
    prefaces = [each.preface for each in real.descriptions if each.preface]
    result.message = " ".join([*prefaces, result.message])
    return result


def _explain(result: Bisection, searches: Sequence[RangeSearch], budget: int) -> None:
    """Of several causes, those under noise are left out, since each trial takes many runs."""
    for change in result.changes:
        named = (change.revision.id,) if change.revision else ()
        shown = [
            (it.sampler, cause)
            for it in searches
            for cause in it.causes
            if cause.boundary.candidates == named
        ]
        is_a_cause = bool(shown) and shown[-1][0] is searches[-1].sampler
        if is_a_cause and (change is result.culprit or not change.effects):
            change.explanation = explain(shown, change, budget)


def _places(result: Bisection) -> object:
    changes = [result.culprit] if result.culprit else result.changes
    return result.status, [[revision.id for revision in it.candidates] for it in changes]


def _only_in_binaries(
    observer: Observer, binaries: Binaries, theirs: Bisection, ours: Bisection
) -> Bisection:
    if not theirs.culprit:
        return ours
    describe = observer.source.describe
    pair = theirs.culprit.previous.id, theirs.culprit.candidates[-1].id
    old, new = (binaries.commits[build] for build in pair)
    between = list(map(describe, observer.source.history(old, new).parents))
    change = replace(theirs.culprit, revision=None, previous=describe(old), candidates=between)
    message = (
        f"Upstream's builds change between {' and '.join(pair)}, but our own builds do not show it."
        f" The cause is in {short(old)}..{short(new)}, or in how upstream builds; -D can bring our"
        " builds closer to those."
    )
    theirs.changes, theirs.culprit = [change], change
    return replace(theirs, status=Status.RANGE, message=message, path=ours.path)
