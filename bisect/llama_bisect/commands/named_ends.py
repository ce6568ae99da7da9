"""Say what a result means for the ends as the user named them, where other revisions were run."""

from llama_bisect.results import Bisection, Change, Status
from llama_build.naming import Ends
from llama_build.upstream import UPSTREAM

_WAY_OUT = "With --repo releases, or in a clone, the builds that you named are tested"


def for_the_same_pin(ends: Ends) -> Bisection | None:
    """The answer if two versions of a product hold the same llama.cpp. Nothing needs to run."""
    if not ends.own_change or ends.revisions[0] != ends.revisions[1]:
        return None
    message = f"Both versions hold the same llama.cpp, so {ends.own_change}"
    return Bisection(status=Status.NO_CHANGE, message=message, cases=[], endpoints=[])


def _part_in_the_range(change: Change, ends: Ends) -> str:
    sides = change.previous, change.candidates[-1]
    if not any(side.id in ends.stand_ins for side in sides):
        return ""
    old, new = (ends.stand_ins.get(side.id) or side.upstream for side in sides)
    return f"{UPSTREAM}/compare/{old}...{new}"


def qualify(result: Bisection, ends: Ends) -> None:
    """A stand-in may have a fault that the named build lacks, or the mend of one that it has."""
    result.notes, result.named_ends = result.notes + ends.notes, ends.notes
    for change in result.changes:
        change.in_the_range = _part_in_the_range(change, ends)
    if any(change.in_the_range and change.is_a_cause for change in result.changes):
        result.message += (
            " Some of those commits lie outside the range that you named, and the change may too."
            f" {_WAY_OUT}."
        )
    if result.status not in (Status.NO_CHANGE, Status.ROUNDING) or not result.endpoints:
        return
    condition = "If this is the input that got worse"
    if ends.stand_ins:
        pairs = " and ".join(f"{it} for {build}" for it, build in ends.stand_ins.items())
        result.status, condition = Status.UNTESTABLE, "If those agree too"
        result.message += (
            f" But that was with {pairs}, so a fault may have come and gone in between. {_WAY_OUT}."
        )
    if ends.own_change:
        result.message += f" {condition}, {ends.own_change}"
