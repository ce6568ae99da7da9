"""Where a change was made, and what causes it."""

from collections.abc import Iterator

from llama_bisect.observations import Departure
from llama_bisect.reports import views
from llama_bisect.reports.document import Block, Code, Facts, Heading, Paragraph, Plot, Table
from llama_bisect.results import Change
from llama_build import Revision

_MOST_HUNKS, _MOST_LINES = 20, 40
_SIDES = {
    "library": "the library; GGUF files need not be converted again",
    "converter": "the converter; affected GGUF files must be converted again",
    "both": "both the converter and the library; affected GGUF files must be converted again",
}


def _commit_facts(revision: Revision) -> list[tuple[str, str]]:
    facts = {
        "revision": revision.id,
        "subject": revision.subject,
        "author": revision.author,
        "date": revision.date,
        "llama.cpp commit": "" if revision.upstream == revision.id else revision.upstream,
        "link": revision.link,
    }
    return [(name, value) for name, value in facts.items() if value]


def location(change: Change, converting: bool) -> Iterator[Block]:
    revision, previous = change.revision, change.previous
    facts = []
    if revision:
        facts += _commit_facts(revision)
    else:
        rows = [[candidate.id, candidate.subject] for candidate in change.candidates]
        yield Table(["Candidate", "Subject"], rows, literal=1)
    facts.append(("previous", previous.id))
    facts.append(("differs in", ", ".join(change.aspects)))
    if change.level:
        facts.append(("observed on", f"{change.level} builds"))
    if change.commits_between:
        facts.append(("commits between", change.commits_between))
    if converting:
        facts.append(("changed", _SIDES[change.side]))
    facts += [("GGUF", line) for line in change.vocabulary_changes]
    if change.trend:
        facts.append(("against the reference", change.trend))
    yield Facts(facts)


def _departure(found: Departure, whole: bool) -> Iterator[Block]:
    if not (tensor := found.first):
        yield Paragraph(f"No tensor can be named: {found.remark}.")
        return
    place = "outside the layers" if tensor.layer is None else f"in layer {tensor.layer}"
    yield Heading(f"The first tensor that departs: {tensor.operation} {place}")
    yield Facts(
        [
            ("tensor", tensor.name),
            ("types", f"{', '.join(tensor.source_types)} -> {tensor.type}"),
            ("relative error", f"{tensor.error:.2g}, where rounding gives {tensor.rounding:.2g}"),
            ("ids fed", found.path),
        ]
    )
    if found.remark:
        yield Paragraph(f"Note: {found.remark}.")
    if whole and found.layers:
        points = [(str(last.layer), last.error, last.rounding) for last in found.layers]
        yield Plot("Layer", "Relative error", "Rounding", points)


def explanation(change: Change, whole: bool) -> Iterator[Block]:
    if not (found := change.explanation):
        return
    if found.case.text != change.case.text:
        yield Heading("The smallest input that shows it")
        yield from views.show(found.case, [("before", found.before), ("after", found.after)])
    if found.departure:
        yield from _departure(found.departure, whole)
    if not found.total_hunks:
        yield Paragraph("To find the hunk, run this on a git source with --prebuilt.")
        return
    yield Heading(f"The cause: {len(found.hunks)} of {found.total_hunks} hunks")
    if not found.complete:
        yield Paragraph("The budget ran out, so fewer hunks may be enough: raise --budget.")
    for hunk in found.hunks[:_MOST_HUNKS]:
        place = " (the whole file)" if hunk.start is None else f":{hunk.start + 1}"
        lines = hunk.diff.decode(errors="backslashreplace").expandtabs().splitlines()
        yield Code("\n".join([hunk.path + place, *lines[:_MOST_LINES]]), "diff", exact=True)
