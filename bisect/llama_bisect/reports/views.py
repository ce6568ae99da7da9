"""Show one case as several sides saw it. The view follows from the aspects that they have."""

from collections.abc import Iterator

from llama_bisect.aspects import EXIT_STATUS, FAILURE, IDS, PROMPT
from llama_bisect.inputs.cases import Case, Kind
from llama_bisect.oracles.output.logits import LOGITS
from llama_bisect.reports import outputs, texts, tokens
from llama_bisect.reports.document import Block, Facts
from llama_bisect.reports.tokens import Sides
from llama_bisect.results import Change


def show(case: Case, sides: Sides) -> Iterator[Block]:
    keys = {key for _, seen in sides for key in seen.values}
    if case.kind == Kind.VOCABULARY:
        return tokens.vocabularies(sides)
    if LOGITS in keys:
        return outputs.outputs(case, sides)
    if case.kind == Kind.CHAT or PROMPT in keys:
        return texts.prompts(case, sides)
    if IDS in keys or case.text:
        return tokens.aligned(case, sides)
    return texts.endings(sides) if EXIT_STATUS in keys else _plainly(sides)


def _plainly(sides: Sides) -> Iterator[Block]:
    """For failures, and for the aspects of an oracle that has no view of its own."""
    facts = [(name, seen.summary) for name, seen in sides]
    for name, seen in sides:
        facts += [(f"{name}: {it.name}", str(seen.get(it))) for it in seen.aspects if it != FAILURE]
    yield Facts(facts)
    yield from texts.server_logs(sides)


def show_in_issue(change: Change, place: str) -> Iterator[Block]:
    """As upstream's bug form wants it. `place` names the culprit."""
    keys = change.before.values.keys() | change.after.values.keys()
    if change.case.kind == Kind.TEXT and IDS in keys and LOGITS not in keys:
        return tokens.as_tables(change, place)
    return show(change.case, [("before", change.before), ("after", change.after)])
