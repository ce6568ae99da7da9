"""Which tokenizations count as the same.

The ids decide. Pieces and decoded text drift between eras while the ids stay, so they decide only
where the endpoints' ids agree, and only through calls that both have.
"""

import re
from collections.abc import Hashable, Sequence

from llama_bisect.observations import SETUP_FAILURES, Observation, Probe
from llama_bisect.oracles.base import Aspect


def behaviour(seen: Observation) -> Hashable:
    """The outcome and the ids."""
    if seen.outcome in SETUP_FAILURES:
        # One failure must not pass for another: that would blame the wrong commit.
        cause = re.sub(r"^(\w+: )*(error loading [\w ]+: )*", "", seen.detail)
        without_paths_and_numbers = re.sub(r"\S*/\S*|\d+", "", cause)
        return seen.outcome, without_paths_and_numbers
    return seen.outcome, seen.signal, seen.ids


def _failure(seen: Observation) -> Hashable | None:
    return None if seen.ok else behaviour(seen)


def _failure_to_decode(seen: Observation) -> Hashable | None:
    return _failure(seen) or seen.decode_failure or None


def _by_pieces(ignored: frozenset[int]) -> Aspect:
    def key(seen: Observation) -> Hashable:
        pairs = zip(seen.ids, seen.pieces, strict=False)
        pieces = tuple(piece for token, piece in pairs if token not in ignored)
        return behaviour(seen), seen.decode_failure, pieces

    return Aspect(key, _failure_to_decode)


BY_IDS = Aspect(lambda seen: (behaviour(seen), seen.facts), _failure)


def by_ids_and_facts(names: Sequence[str]) -> Aspect:
    """Of a vocabulary, only these facts count. A revision that lacks one cannot be judged."""

    def key(seen: Observation) -> Hashable:
        return behaviour(seen), tuple(value for name, value in seen.facts if name in names)

    def failure(seen: Observation) -> Hashable | None:
        lacks_some = seen.facts and not dict(seen.facts).keys() >= set(names)
        return "it states fewer facts" if lacks_some else _failure(seen)

    return Aspect(key, failure)


_BY_DECODED_TEXT = Aspect(
    lambda seen: (behaviour(seen), seen.decode_failure, seen.decoded), _failure_to_decode
)


def by_text(good: Probe, bad: Probe, index: int) -> Aspect | None:
    """For a case whose ids agree: the aspect that tells the endpoints apart, if any does."""
    one, other = good.results[index], bad.results[index]
    unshown: frozenset[int] = frozenset()
    if good.renders_special != bad.renders_special:
        older = other if good.renders_special else one
        pairs = zip(older.ids, older.pieces, strict=False)
        unshown = frozenset(token for token, piece in pairs if not piece)
    aspects = [_by_pieces(unshown)]
    if one.decoded is not None and other.decoded is not None:
        aspects.append(_BY_DECODED_TEXT)
    return next((aspect for aspect in aspects if aspect.key(one) != aspect.key(other)), None)
