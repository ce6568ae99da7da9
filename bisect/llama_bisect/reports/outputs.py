"""Show generations side by side, and how far apart they are."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from llama_bisect.inputs.cases import Case
from llama_bisect.oracles.output.logits import LOGITS, Candidate, Inference
from llama_bisect.quoting import quoted, short
from llama_bisect.reports.document import Block, Facts, Paragraph, Plot, Table
from llama_bisect.reports.tokens import Sides, aligned
from llama_bisect.results import Bisection

_MARK = " ≠ "
_LONGEST_TEXT = 600

Named = Sequence[tuple[str, Inference]]


def _standing(inference: Inference) -> str:
    if inference.agreement == "identical":
        return inference.summary
    paths = ", ".join(f"{value:.2g} {path}" for path, value in inference.divergences.items())
    return f"{inference.agreement}: divergence {paths}"


def _first_difference(named: Named) -> int | None:
    for index, steps in enumerate(zip(*(inference.steps for _, inference in named), strict=False)):
        if len({step[0].id for step in steps}) > 1:
            return index
    return None


def _text(steps: Sequence[Sequence[Candidate]]) -> str:
    return quoted(b"".join(step[0].piece for step in steps), _LONGEST_TEXT)


def _candidates(named: Named, index: int) -> Iterator[Block]:
    yield Paragraph(f"They part at generated token {index + 1}, marked ≠. Its likeliest:")
    columns = [
        [
            f"{token.probability:6.1%} {token.id} {quoted(token.piece)}"
            for token in inference.steps[index]
        ]
        for _, inference in named
    ]
    rows = [[str(rank), *cells] for rank, cells in enumerate(zip(*columns, strict=False), 1)]
    yield Table(["Rank", *(name for name, _ in named)], rows)


def _generations(named: Named) -> Iterator[Block]:
    index = _first_difference(named)
    if index is None:
        who = "all generate" if len(named) > 1 else "generates"
        yield Facts([(who, _text(named[0][1].steps))])
        return
    yield Facts(
        [
            (f"{name} generates", _text(seen.steps[:index]) + _MARK + _text(seen.steps[index:]))
            for name, seen in named
        ]
    )
    yield from _candidates(named, index)


def outputs(case: Case, sides: Sides) -> Iterator[Block]:
    named = [(name, inference) for name, seen in sides if (inference := seen.get(LOGITS))]
    facts = [("input", quoted(case.text))]
    for name, seen in sides:
        facts.append((name, _standing(own) if (own := seen.get(LOGITS)) else seen.summary))
    if named:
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
        yield from aligned(case, tokenized)


def divergence_by_revision(result: Bisection) -> Iterator[Block]:
    ran = {step.revision: step.seen for step in result.path if step.seen and step.level}
    allowances = [its.allowance for seen in ran.values() if (its := seen.get(LOGITS))]
    points = []
    for revision in filter(ran.__contains__, result.order or ran):
        inference = ran[revision].get(LOGITS)
        value = inference.divergence if inference else math.inf
        points.append((short(revision), value, max(allowances, default=0)))
    if allowances:
        yield Plot("Revision", "Divergence", "Allowance", points)
