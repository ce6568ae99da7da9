"""What a search found, as a page of our own and as upstream's bug form."""

import math
import os
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence

from llama_bisect.aspects import OWN_LOG, SERVER_LOG
from llama_bisect.observations import Departure, Observation
from llama_bisect.oracles.output.logits import LOGITS
from llama_bisect.quoting import counted, listed, quoted, short
from llama_bisect.reports import views
from llama_bisect.reports.document import (
    Block,
    Code,
    Facts,
    Grid,
    Heading,
    Paragraph,
    Plot,
    Samples,
    Strip,
    Table,
)
from llama_bisect.reports.reproducing import reproduction
from llama_bisect.results import (
    Bisection,
    Change,
    Effect,
    Explanation,
    Scale,
    Step,
    as_confidence,
    figure,
)
from llama_build.backends import BACKENDS
from llama_build.system import files
from llama_build.system.identity import processor_model
from llama_build.system.shells import users_shell

_MOST_ASPECTS = 12
_MOST_HUNKS, _MOST_LINES, _CASES_PER_PATTERN = 20, 40, 6
_SIDES = {
    "library": "the library; GGUF files need not be converted again",
    "converter": "the converter; affected GGUF files must be converted again",
    "both": "both the converter and the library; affected GGUF files must be converted again",
}
_WORTH_TELLING = 0.15  # a share nearer to the whole than this is all of it, as far as runs can say
_OUTLIERS = 0.02  # at each end; they are drawn on the edge, so that the rest has room
_SYSTEMS = {"linux": "Linux", "macos": "Mac", "windows": "Windows"}  # as the form has them


def _location(change: Change, converted: bool) -> Iterator[Block]:
    facts: list[tuple[str, str | None]] = []
    if new := change.revision:
        upstream = None if new.upstream == new.id else new.upstream
        facts += [("revision", new.id), ("subject", new.subject), ("author", new.author)]
        facts += [("date", new.date), ("llama.cpp commit", upstream), ("link", new.link)]
    else:
        rows = [[candidate.id, candidate.subject] for candidate in change.candidates]
        yield Table(["Candidate", "Subject"], rows, literal=1)
    facts += [
        ("stage", change.stage),
        ("previous", change.previous.id),
        ("differs in", listed(change.aspects, _MOST_ASPECTS)),
        ("observed on", change.level and f"{change.level} builds"),
        ("commits between", change.commits_between),
        ("of those, in the range named", change.in_the_range),
        ("changed", _SIDES[change.side] if converted else None),
        *(("GGUF", line) for line in change.vocabulary_changes),
        ("against the reference", change.trend),
    ]
    yield Facts([(name, value) for name, value in facts if value])


def _departure(found: Departure, whole: bool) -> Iterator[Block]:
    if not (tensor := found.first):
        yield Paragraph(f"No tensor can be named: {found.remark}.")
        return
    place = "outside the layers" if tensor.layer is None else f"in layer {tensor.layer}"
    bound = f", where rounding allows {tensor.rounding:.2g}" if found.is_by_bound else ""
    yield Heading(f"The first tensor that departs: {tensor.operation} {place}")
    yield Facts(
        [
            ("finding", found.statement),
            ("tensor", tensor.name),
            ("types", f"{', '.join(tensor.source_types)} -> {tensor.type}"),
            ("relative error", f"{tensor.error:.2g}{bound}"),
            ("ids fed", found.path),
        ]
    )
    if found.saved:
        yield Paragraph(
            "That operation is saved. To compute it on any revision, add your --repo to:"
        )
        words = ["llama-bisect", "replay", str(found.saved), "REVISION"]
        yield Code(users_shell().command(words), users_shell().language)
    if found.remark:
        yield Paragraph(f"Note: {found.remark}.")
    if whole and found.layers:
        points = [(str(last.layer), last.error, last.rounding) for last in found.layers]
        yield Plot("Layer", "Relative error", "Rounding", points)


def _workaround(found: Explanation) -> Iterator[Block]:
    if found.needs is None:
        return
    yield Heading("A workaround" if found.cured_by else "The flags that it needs")
    cures = [("cured by", cure) for cure in found.cured_by or ["none of the usual switches"]]
    yield Facts([("needs", " ".join(found.needs) or "no flag"), *cures])
    if found.line:
        yield Code(found.line, users_shell().language)


def _explanation(change: Change, whole: bool) -> Iterator[Block]:
    if not (found := change.explanation):
        return
    yield from _workaround(found)
    if found.case.text != change.case.text:
        yield Heading("The smallest input that shows it")
        yield from views.examples(found)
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


def _is_measured(result: Bisection | Change) -> bool:
    """Tell whether runs gave only a number, and so keep no answer to show."""
    return bool(result.effects) and result.effects[0].scale != Scale.RATE


def _comparison_table(effects: Sequence[Effect], before: str, after: str) -> Table:
    """A table of `llama-bench`'s rows gets the columns of upstream's own comparison script."""
    first = effects[0]
    is_bench, unit = first.unit == "t/s", first.unit or "value"
    measure = "Ratio" if first.scale == Scale.RATIO else "Difference"
    header = ["Model", "Test", f"{unit} {before}", f"{unit} {after}"]
    header.append("Speedup" if is_bench else measure)
    rows = [
        [it.about, it.quantity, figure(it.before), figure(it.after), f"{it.change:.2f}"]
        for it in effects
    ]
    return Table(header, rows) if is_bench else Table(header[1:], [row[1:] for row in rows])


def _effect_of(result: Bisection, change: Change, with_table: bool) -> Iterator[Block]:
    if not change.effects:
        return
    effect = change.effects[0]
    facts = [(effect.quantity, effect.summary)]
    share = change.share or 1
    if len(result.changes) > 1 or (_is_measured(change) and abs(share - 1) > _WORTH_TELLING):
        facts.append(("share", f"about {share:.0%} of the endpoints' difference"))
    yield Facts([*facts, ("confidence", as_confidence(change.confidence))])
    if _is_measured(change) and (with_table or len(change.effects) > 1):
        sides = short(change.previous.id), short(change.candidates[-1].id)
        yield _comparison_table(change.effects, *sides)


def _endpoints(result: Bisection) -> Iterator[Block]:
    if result.effects and result.changes:
        effect = result.effects[0]
        yield Facts([("good to bad", f"{effect.quantity} {effect.summary}")])
    elif len(result.effects) > 1:
        yield _comparison_table(result.effects, "good", "bad")


def _rates(quantity: str, steps: Sequence[Step]) -> Samples:
    strips = []
    for step in steps:
        events, runs = round(sum(step.samples)), len(step.samples)
        caption = f"{events} of {runs}"
        strips.append(Strip(short(step.revision), not step.behaviour, caption, events / runs, []))
    return Samples(quantity, "0%", "100%", strips)


def _measurements(quantity: str, steps: Sequence[Step]) -> Samples:
    values = sorted(value for step in steps for value in step.samples)
    medians = [statistics.median(step.samples) for step in steps]
    cut = int(_OUTLIERS * len(values))
    low, high = min(values[cut], *medians), max(values[-1 - cut], *medians)

    def place(value: float) -> float:
        return min(1, max(0, (value - low) / (high - low))) if high > low else 0.5

    strips = []
    for step, median in zip(steps, medians, strict=True):
        label, places = short(step.revision), list(map(place, step.samples))
        caption = f"{figure(median)} ({counted(len(places), 'run')})"
        strips.append(Strip(label, not step.behaviour, caption, place(median), places))
    return Samples(quantity, figure(low), figure(high), strips)


def _samples_by_revision(result: Bisection) -> Iterator[Block]:
    sampled = {step.revision: step for step in result.path if step.samples}
    if steps := [sampled[revision] for revision in result.order or sampled if revision in sampled]:
        effect = result.effects[0]
        title = f"{effect.quantity} ({effect.unit})" if effect.unit else effect.quantity
        yield _rates(title, steps) if effect.scale == Scale.RATE else _measurements(title, steps)


def _divergence_by_revision(result: Bisection) -> Iterator[Block]:
    ran = {step.revision: step.seen for step in result.path if step.seen and step.level}
    allowances = [its.allowance for seen in ran.values() if (its := seen.get(LOGITS))]
    points = []
    for revision in filter(ran.__contains__, result.order or ran):
        inference = ran[revision].get(LOGITS)
        value = inference.divergence if inference else math.inf
        points.append((short(revision), value, max(allowances, default=0)))
    if allowances:
        yield Plot("Revision", "Divergence", "Allowance", points)


def _alike(one: Observation, other: Observation) -> bool:
    return all(one.agrees(other, aspect) is not False for aspect in one.aspects)


def _grid(result: Bisection) -> Grid:
    """Choose a few cases for each pattern of change."""
    patterns = defaultdict(list)
    for index in sorted({i for change in result.changes for i in change.changed_cases}):
        sides = [column.probe.results[index] for column in result.grid]
        firsts = [next(at for at, it in enumerate(sides) if _alike(it, seen)) for seen in sides]
        patterns[tuple(map(sorted(set(firsts)).index, firsts))].append(index)
    rows = []
    for pattern, members in patterns.items():
        shown = [result.cases[index] for index in members[:_CASES_PER_PATTERN]]
        labels = [case.name or quoted(case.text, 60) for case in shown]
        if len(members) > len(labels):
            labels.append(f"and {len(members) - len(labels)} more")
        rows += [(label, list(pattern)) for label in labels]
    return Grid([column.name for column in result.grid], rows)


def _changed_architectures(result: Bisection, change: Change) -> Table:
    after = result.grid[1 + next(at for at, it in enumerate(result.changes) if it is change)]
    names = defaultdict(list)
    for at in change.changed_cases:
        seen = after.probe.results[at]
        is_well = (inference := seen.get(LOGITS)) and inference.agreement != "different"
        names["as the baseline" if is_well else seen.summary].append(result.cases[at].name)
    return Table(["Cases", "Afterwards"], [[", ".join(its), seen] for seen, its in names.items()])


def _more_examples(change: Change) -> Iterator[Block]:
    for example in change.more_examples:
        if change.stage:
            yield Paragraph(f"In the {example.case.watch}:")
        yield from views.examples(example)


def _change(result: Bisection, change: Change, whole: bool) -> Iterator[Block]:
    if len(result.changes) > 1 or result.stages or change is not result.culprit:
        culprit = "Fix" if result.is_fix else "First bad revision"
        several = f"one of {counted(len(change.candidates), 'revision')}"
        place = short(change.revision.id) if change.revision else several
        yield Heading(f"{culprit if change is result.culprit else 'Change'}: {place}")
    yield from _location(change, result.converted)
    yield from _effect_of(result, change, with_table=False)
    if result.grid:
        changed = f"{len(change.changed_cases)} of {len(result.cases)} cases change."
        if change.case.model:
            yield from (Paragraph(changed), _changed_architectures(result, change))
        else:
            yield Paragraph(f"{changed} The smallest example:")
    sides = list(views.before_and_after(change))
    if change.expected and change.expected.ids not in (change.before.ids, change.after.ids):
        sides.append(("expected", change.expected))
    if not _is_measured(change):
        yield from views.show(change.case, sides)
    yield from _more_examples(change)
    yield from _explanation(change, whole)


def _path(result: Bisection) -> Table:
    rows = []
    for number, step in enumerate(result.path, 1):
        behaviour = step.standing(result.path, has_two_sides=bool(result.culprit))
        rows.append([str(number), short(step.revision), behaviour, step.level or "", step.summary])
    return Table(["Step", "Revision", "Behaviour", "Build", "Result"], rows)


def _stages(result: Bisection) -> Iterator[Block]:
    if rows := [[stage.name, stage.standing, stage.detail] for stage in result.stages]:
        marked = tuple(at for at, stage in enumerate(result.stages) if stage.standing == "differs")
        yield Table(["Stage", "Good to bad", "In what"], rows, marked=marked)


def bisection_page(result: Bisection, whole: bool) -> Iterator[Block]:
    yield Paragraph(result.message, strong=True)
    yield from _stages(result)
    yield from _endpoints(result)
    if result.cases and not result.changes and not result.grid and not _is_measured(result):
        yield from views.side_by_side(result.cases[:1], result.endpoints)
    for change in result.changes:
        yield from _change(result, change, whole)
    yield from _samples_by_revision(result)
    if whole and result.grid and result.changes:
        yield from (Heading("Cases by revision"), _grid(result))
    if whole and result.path:
        yield from (Heading("The search's path"), *_divergence_by_revision(result), _path(result))
    if whole and result.command:
        yield from (Heading("To reproduce"), *reproduction(result))


def _versions(result: Bisection) -> Facts:
    facts = []
    for role, end in zip(("good", "bad"), result.endpoints, strict=False):
        if revision := end.revision:
            release = f"{revision.subject} (llama.cpp {revision.upstream})"
            facts.append((role, release if revision.upstream else revision.id))
    return Facts([*facts, *result.versions.items()])


def _hardware(result: Bisection) -> str:
    processor = f"{processor_model()} ({os.cpu_count()} threads)"
    return " + ".join(filter(None, [processor, result.versions.get("devices")]))


def _own_log(result: Bisection, change: Change) -> Block:
    """That of the side that misbehaves."""
    ill = [change.before if result.is_fix else change.after, *result.endpoints[-1].probe.results]
    logs = (seen.get(key) for seen in ill for key in (OWN_LOG, SERVER_LOG))
    log = next(filter(None, logs), None)
    return Code(log, "console") if log else Paragraph("None was kept: the evidence is above.")


def bug_form(result: Bisection, change: Change) -> Iterator[Block]:
    place = short(change.revision.id) if change.revision else "the change"
    backend = BACKENDS.get(result.backend)
    yield from (Heading("Name and Version"), _versions(result))
    yield from (Paragraph(f"{note}.") for note in result.named_ends)
    yield from (Heading("Operating systems"), Paragraph(_SYSTEMS[files.SYSTEM]))
    yield from (Heading("GGML backends"), Paragraph(backend.title if backend else "CPU"))
    yield from (Heading("Hardware"), Paragraph(_hardware(result)))
    yield from (Heading("Models"), Paragraph(result.model or "As in the command below."))

    yield Heading("Problem description & steps to reproduce")
    yield from (Paragraph(result.message), *reproduction(result), *_stages(result))
    yield from _endpoints(result)
    yield from _effect_of(result, change, with_table=True)
    if not _is_measured(change):
        yield from (*views.show_in_issue(change, place), *_more_examples(change))
    yield from _explanation(change, whole=True)

    yield Heading("Fixed By" if result.is_fix else "First Bad Commit")
    yield from _location(change, result.converted)
    for other in result.changes:
        if other is not change:
            yield Paragraph("The behaviour also changes here:")
            yield from _location(other, result.converted)
            yield from _effect_of(result, other, with_table=True)
            if not _is_measured(other):
                yield from (*views.examples(other), *_more_examples(other))
            yield from _explanation(other, whole=True)

    yield Paragraph("The search's path:")
    rows = _path(result).rows
    log = [f"{name} ({level or 'no'} build): {seen} ({it})" for _, name, it, level, seen in rows]
    yield Code("\n".join([*log, *(f"note: {note}" for note in result.notes)]))
    yield from (Heading("Relevant log output"), _own_log(result, change))
