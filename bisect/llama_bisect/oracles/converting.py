"""Tell a change of the converter from one of the library."""

from collections.abc import Callable

from llama_bisect.observations import Probe
from llama_bisect.oracles.metadata_diff import summarise
from llama_bisect.resources import Resources
from llama_bisect.results import Change


def tell_the_side(
    resources: Resources,
    change: Change,
    before: Probe,
    after: Probe,
    is_new: Callable[[str, str], bool],
) -> None:
    """Cross each side's library with the other's converter."""
    if before.model and after.model:
        if before.model.key == after.model.key:
            return
        change.vocabulary_changes = summarise(before.model.metadata(), after.model.metadata())
    old, new = change.previous.id, change.candidates[-1].id
    crossings = [(new, old), (old, new)]
    by_library, by_converter = resources.host.each(lambda pair: is_new(*pair), crossings)
    if by_library == by_converter:
        change.side = "both"
    elif by_converter:
        change.side = "converter"
