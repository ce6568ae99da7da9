"""Show what was counted or measured, where observations vary."""

from collections.abc import Iterator, Sequence

from llama_bisect.effects import Effect, Scale, as_confidence, figure
from llama_bisect.quoting import short
from llama_bisect.reports.document import Block, Facts, Samples, Strip, Table
from llama_bisect.results import Bisection, Change

_WORTH_TELLING = 0.15  # a share nearer to the whole than this is all of it, as far as runs can say


def is_measured(result: Bisection | Change) -> bool:
    """Such runs keep no answer to show."""
    return bool(result.effects) and result.effects[0].scale != Scale.RATE


def comparison_table(effects: Sequence[Effect], before: str, after: str) -> Table:
    """For `llama-bench`, with the columns of upstream's own comparison script."""
    first = effects[0]
    is_bench, unit = first.unit == "t/s", first.unit or "value"
    header = ["Test", f"{unit} {before}", f"{unit} {after}"]
    if is_bench:
        header = ["Model", *header, "Speedup"]
    else:
        header.append("Ratio" if first.scale == Scale.RATIO else "Difference")
    rows = []
    for effect in effects:
        cells = [effect.quantity, figure(effect.before), figure(effect.after)]
        cells.append(f"{effect.change:.2f}")
        rows.append([effect.about, *cells] if is_bench else cells)
    return Table(header, rows)


def effect_of(result: Bisection, change: Change, with_table: bool) -> Iterator[Block]:
    if not change.effects:
        return
    effect = change.effects[0]
    facts = [(effect.quantity, effect.summary)]
    share = change.share or 1
    if len(result.changes) > 1 or (is_measured(change) and abs(share - 1) > _WORTH_TELLING):
        facts.append(("share", f"about {share:.0%} of the endpoints' difference"))
    yield Facts([*facts, ("confidence", as_confidence(change.confidence))])
    if is_measured(change) and (with_table or len(change.effects) > 1):
        sides = short(change.previous.id), short(change.candidates[-1].id)
        yield comparison_table(change.effects, *sides)


def endpoints(result: Bisection) -> Iterator[Block]:
    if result.effects and result.changes:
        effect = result.effects[0]
        yield Facts([("good to bad", f"{effect.quantity} {effect.summary}")])
    elif len(result.effects) > 1:
        yield comparison_table(result.effects, "good", "bad")


def samples_by_revision(result: Bisection) -> Iterator[Block]:
    steps = {step.revision: step for step in result.path if step.samples}
    strips = [
        Strip(short(revision), steps[revision].samples, is_good=not steps[revision].behaviour)
        for revision in result.order or steps
        if revision in steps
    ]
    if strips:
        effect = result.effects[0]
        title = f"{effect.quantity} ({effect.unit})" if effect.unit else effect.quantity
        yield Samples(title, effect.scale == Scale.RATE, strips)
