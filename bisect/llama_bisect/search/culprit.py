"""Of the changes that a search has met, pick the one that the user asked about."""

from collections.abc import Mapping, Sequence

from llama_bisect.search.boundaries import Boundary, Parents, Verdicts, descendants


def find_culprit(
    boundaries: Sequence[Boundary],
    parents: Parents,
    verdicts: Verdicts,
    is_past: Mapping[str, bool],
    tip: str,
) -> Boundary:
    """`is_past` says of each judged revision whether it is bad or, if a fix is sought, mended.

    The culprit is a change that takes a revision there, and that was not seen to be undone. Where
    merged branches offer several, one that gives the very behaviour of `tip` wins; then a proven
    one; then the last. A change that is proven to do something else is never the answer.
    """

    def crosses(boundary: Boundary) -> bool:
        return is_past[boundary.after] and not all(is_past[name] for name in boundary.before)

    def is_undone(boundary: Boundary) -> bool:
        later = descendants(parents, boundary.after)
        return any(not is_past[revision] for revision in later if revision in is_past)

    def rank(boundary: Boundary) -> tuple[bool, ...]:
        is_like_tip = verdicts[boundary.after] == verdicts[tip]
        return crosses(boundary), not is_undone(boundary), is_like_tip, boundary.proven

    possible = [boundary for boundary in boundaries if crosses(boundary) or not boundary.proven]
    return max(reversed(possible), key=rank)
