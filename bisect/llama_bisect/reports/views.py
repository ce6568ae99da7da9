"""Show one case as several sides saw it. The view follows from the aspects that they have."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import zip_longest

import llama_bisect.aspects as aspects
from llama_bisect.aspects import DECODED, EXIT_STATUS, FAILURE, IDS, PROMPT
from llama_bisect.inputs.cases import Case, Kind
from llama_bisect.observations import Observation
from llama_bisect.oracles.output.logits import LOGITS, Candidate, Inference
from llama_bisect.oracles.output.operations.findings import Operations, short_number
from llama_bisect.oracles.output.workloads import WORKLOADS
from llama_bisect.oracles.tokens import facts as vocabulary
from llama_bisect.quoting import counted, quoted, visible
from llama_bisect.reports.align import Alignment
from llama_bisect.reports.commands import command_runs, server_logs
from llama_bisect.reports.diffs import excerpt, text_diff
from llama_bisect.reports.document import Block, Code, Facts, Heading, Paragraph, Table, Tokens
from llama_bisect.results import Change, Column, Example

Sides = Sequence[tuple[str, Observation]]
"""One case as several named sides saw it."""
Inferences = Sequence[tuple[str, Inference]]

_MOST_CASES, _MOST_IDS, _MOST_FINDINGS = 20, 100, 5
_LONGEST_VALUE = 160
_MOST_ROWS = 200  # a GitHub issue holds 65,536 characters
_LINES_OF_A_LOG, _LINES_OF_A_SAMPLE, _LONGEST_GENERATION = 15, 12, 600


def _summary(seen: Observation) -> str:
    text = seen.summary
    if seen.ids:
        text += ": " + " ".join(map(str, seen.ids[:_MOST_IDS]))
    if len(seen.ids) > _MOST_IDS:
        text += " …"
    if seen.ok and seen.detail:
        text += f" ({seen.detail})"
    return text


def _aligned(case: Case, sides: Sides) -> Iterator[Block]:
    facts = [("input", quoted(case.text)), *((name, _summary(seen)) for name, seen in sides)]
    decoded = [(name, seen) for name, seen in sides if DECODED in seen.values]
    same_ids = len({seen.ids for _, seen in decoded}) == 1
    if same_ids and len({seen.values[DECODED] for _, seen in decoded}) > 1:
        facts += [(f"{name} decodes", quoted(seen.values[DECODED])) for name, seen in decoded]
    yield Facts(facts)
    names = [name for name, seen in sides if seen.ok]
    if any(seen.pieces for _, seen in sides) and (len(names) > 1 or len(sides) == 1):
        yield Tokens(names, Alignment(case.text, [seen for _, seen in sides if seen.ok]))


def _vocabularies(sides: Sides) -> Iterator[Block]:
    """Compare each side's vocabulary with that of the first side that has loaded."""
    key = vocabulary.VOCABULARY_FACTS
    lines = [(name, seen.summary) for name, seen in sides if key not in seen.values]
    loaded = [(name, seen) for name, seen in sides if key in seen.values]
    accounts = [seen.values[key] for _, seen in loaded]
    for name, seen in loaded[1:]:
        found = vocabulary.differences(loaded[0][1], seen) or [f"as {loaded[0][0]}"]
        lines += [(name, line) for line in found]
    for name, value in accounts[0].items() if len(loaded) == 1 else ():
        if name == vocabulary.STOP_TOKENS:
            lines.append((name, vocabulary.tokens_of(value, accounts[0])))
        elif name not in vocabulary.PER_TOKEN:
            lines.append((name, vocabulary.worded(value)))
    stated = dict.fromkeys(name for facts in accounts for name in facts)
    if unshared := [name for name in stated if not all(name in facts for facts in accounts)]:
        lines.append(("not stated by all", ", ".join(unshared)))
    yield Facts(lines)


def _agreement(operations: Operations) -> str:
    words = f"{counted(operations.compared, 'operation')} agree within their bounds"
    if not (loosest := operations.loosest):
        return words
    error, bound = map(short_number, (loosest.tensor.error, loosest.tensor.rounding))
    return f"{words}; the nearest is {loosest.tensor.operation}, with {error} of {bound}"


def _standing(name: str, own: Inference, first: Inference) -> Iterator[tuple[str, str]]:
    """`first` is the first side that is shown, which tells what an error was before."""
    operations, earlier = own.operations, first.operations if first is not own else None
    paths = ", ".join(f"{value:.2g} {path}" for path, value in own.divergences.items())
    if own.agreement == "identical":
        yield name, own.summary
    elif not operations or not (findings := operations.distinct):
        yield name, f"{own.agreement}: divergence {paths}"
        if operations:
            yield f"{name}, inside", _agreement(operations)
    else:
        for finding in findings[:_MOST_FINDINGS]:
            was = earlier.error_at(finding) if earlier else None
            yield name, f"different: {finding.statement(was)}"
        if more := findings[_MOST_FINDINGS:]:
            yield name, f"and {counted(len(more), 'other operation')}, which --json lists"
        verdict = "within the allowance, so it may be harmless"
        verdict = verdict if own.is_within_the_allowance else "beyond the allowance"
        yield f"{name}, effect", f"divergence {paths}: {verdict}"


def _text(steps: Sequence[Sequence[Candidate]]) -> str:
    return quoted(b"".join(step[0].piece for step in steps), _LONGEST_GENERATION)


def _generations(named: Inferences) -> Iterator[Block]:
    steps = enumerate(zip(*(inference.steps for _, inference in named), strict=False))
    at = next((index for index, step in steps if len({side[0].id for side in step}) > 1), None)
    if at is None:
        yield Facts([("all generate" if len(named) > 1 else "generates", _text(named[0][1].steps))])
        return
    facts, columns = [], []
    for name, inference in named:
        shared, rest = inference.steps[:at], inference.steps[at:]
        facts.append((f"{name} generates", f"{_text(shared)} ≠ {_text(rest)}"))
        columns.append([f"{it.probability:6.1%} {it.id} {quoted(it.piece)}" for it in rest[0]])
    yield Facts(facts)
    yield Paragraph(f"They part at generated token {at + 1}, marked ≠. Its likeliest:")
    rows = [[str(rank), *cells] for rank, cells in enumerate(zip(*columns, strict=False), 1)]
    yield Table(["Rank", *(name for name, _ in named)], rows)


def _outputs(case: Case, sides: Sides) -> Iterator[Block]:
    named = [(name, inference) for name, seen in sides if (inference := seen.get(LOGITS))]
    facts = [("input", quoted(case.text))]
    if workload := WORKLOADS.get(case.workload):
        facts = [("workload", f"{case.workload}: {workload.about}")]
    for name, seen in sides:
        own = seen.get(LOGITS)
        facts += _standing(name, own, named[0][1]) if own else [(name, seen.summary)]
    if named and (not case.is_optional or any(it.divergence for _, it in named)):
        widest = max((inference for _, inference in named), key=lambda seen: seen.allowance)
        facts.append(("allowance", widest.allowance_in_words))
    for name, inference in named:
        if inference.vector:
            facts.append((f"{name} embeds", " ".join(f"{x:.4f}" for x in inference.vector) + " …"))
    yield Facts(facts)
    if generating := [(name, inference) for name, inference in named if inference.steps]:
        yield from _generations(generating)
    tokenized = [(name, replace(seen, summary="")) for name, seen in sides if seen.ok]
    if len({seen.ids for _, seen in tokenized}) > 1:
        yield Paragraph(
            "The prompt's tokenization differs. The divergence does not count that, since every"
            " revision was fed the same ids."
        )
        yield from _aligned(case, tokenized)


def _prompts(case: Case, sides: Sides) -> Iterator[Block]:
    named = [(name, seen.values[PROMPT]) for name, seen in sides if PROMPT in seen.values]
    differing = list({prompt: (name, prompt) for name, prompt in reversed(named)}.values())
    if len(differing) < 2 and len({seen.ids for _, seen in sides if seen.ok}) > 1:
        yield from _aligned(Case(named[0][1] if named else b""), sides)
        return
    yield Facts([("request", quoted(case.text)), *((name, seen.summary) for name, seen in sides)])
    first, *others = sorted(differing, key=named.index) or [("", b"")]
    for other in others:
        yield from (replace(diff, exact=True) for diff in text_diff(first, other))
    if first[1] and not others:
        yield excerpt(first[1], exact=True)
    yield from server_logs(sides)


def show(case: Case, sides: Sides) -> Iterator[Block]:
    keys = {key for _, seen in sides for key in seen.values}
    if case.kind == Kind.VOCABULARY:
        return _vocabularies(sides)
    if case.kind == Kind.REQUEST:
        return _plainly(sides)
    if case.workload or LOGITS in keys:
        return _outputs(case, sides)
    if EXIT_STATUS in keys:
        return command_runs(sides)
    if case.kind == Kind.CHAT or PROMPT in keys:
        return _prompts(case, sides)
    if IDS in keys or case.text:
        return _aligned(case, sides)
    return _plainly(sides)


def _plainly(sides: Sides) -> Iterator[Block]:
    """List failures, and the aspects of an oracle that has no view of its own."""
    first = sides[0][1]
    own = [it for it in first.aspects if it != FAILURE]
    differing = [it for it in own if any(first.agrees(seen, it) is False for _, seen in sides)]
    says_more = not differing or any(seen.summary != first.summary for _, seen in sides)
    facts = [(name, seen.summary) for name, seen in sides if says_more]
    for aspect in sorted(differing, key=lambda it: it.weight) or own * (len(sides) == 1):
        facts += [
            (f"{name}: {aspect.name}", str(seen.get(aspect))[:_LONGEST_VALUE])
            for name, seen in sides
        ]
    yield Facts(facts)
    yield from server_logs(sides)


def before_and_after(example: Example) -> Sides:
    return [("before", example.before), ("after", example.after)]


def examples(*given: Example) -> Iterator[Block]:
    for example in given:
        yield from show(example.case, before_and_after(example))


def show_in_issue(change: Change, culprit: str) -> Iterator[Block]:
    """Show a change as upstream's bug form wants it, which for tokens is a table for each side."""
    keys = change.before.values.keys() | change.after.values.keys()
    if change.case.kind != Kind.TEXT or IDS not in keys or LOGITS in keys:
        yield from examples(change)
        return
    yield Facts([("input", quoted(change.case.text, 2000))])
    old, new = (list(zip_longest(it.ids, it.pieces)) for it in (change.before, change.after))
    is_long = max(len(old), len(new)) > _MOST_ROWS and old != new
    start = max(0, aspects.shared_start(old, new) - 5) if is_long else 0
    most = _MOST_ROWS if change.before.ok and change.after.ok else _LINES_OF_A_SAMPLE
    for when, seen in before_and_after(change):
        yield Paragraph(f"Tokenization {when} {culprit} ({seen.summary}):")
        ids, pieces = seen.ids, seen.pieces
        if indexes := range(len(ids))[start : start + most]:
            rows = [[str(i), str(ids[i]), visible(pieces[i]) if pieces else ""] for i in indexes]
            yield Table(["Index", "Token ID", "Token Text"], rows, literal=2)
    if change.before.ids == change.after.ids:
        yield from _aligned(change.case, before_and_after(change))


def side_by_side(
    cases: Sequence[Case], columns: Sequence[Column], differing: Sequence[int] = ()
) -> Iterator[Block]:
    """Show the cases that differ, or all of them if none does."""
    if len(cases) > 1 and len(columns) > 1:
        yield Paragraph(f"{len(differing)} of {len(cases)} cases differ.", strong=True)
    shown = (differing or range(len(cases)))[:_MOST_CASES]
    for index in shown:
        if len(cases) > 1:
            name = cases[index].name
            yield Heading(f"Case {index + 1}: {name}" if name else f"Case {index + 1}")
        sides = [(column.name, column.probe.results[index]) for column in columns]
        yield from show(cases[index], sides)
    if len(shown) < len(cases):
        rest = counted(len(cases) - len(shown), "case")
        yield Paragraph(f"Not shown: {rest}. --json has them all.")
    yield from logs(columns)


def logs(columns: Sequence[Column]) -> Iterator[Block]:
    for column in columns:
        if column.probe.log:
            lines = column.probe.log.splitlines()[-_LINES_OF_A_LOG:]
            yield Paragraph(f"The end of the log of {column.name}:")
            yield Code("\n".join(line[:300] for line in lines))
