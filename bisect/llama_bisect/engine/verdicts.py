"""Decide which observations count as the same behaviour."""

import re
from collections.abc import Hashable, Iterable
from dataclasses import dataclass

from llama_bisect.observations import Observation, Outcome, Probe

_SETUP_FAILURES = (Outcome.LOAD_ERROR, Outcome.CONVERSION_ERROR)


def behaviour(seen: Observation) -> Hashable:
    """The outcome and the ids, or a command's output and status."""
    if seen.outcome in _SETUP_FAILURES:
        # One failure must not pass for another: that would blame the wrong commit.
        cause = re.sub(r"^(\w+: )*(error loading [\w ]+: )*", "", seen.detail)
        return seen.outcome, re.sub(r"\S*/\S*|\d+", "", cause)
    if seen.status is not None:
        return (
            seen.outcome,
            seen.output,
            seen.status if seen.output is not None else bool(seen.status),
        )
    return seen.outcome, seen.signal, seen.ids


def is_right(seen: Observation, expected: Observation) -> bool:
    return seen.ok and seen.ids == expected.ids


def forgotten_specials(seen: Observation, expected: Observation | None) -> str | None:
    """A note for ids that a user gave, if they seem to have been copied without BOS or EOS."""
    given = expected.ids if expected and not expected.pieces else ()
    if given and given in (seen.ids[1:], seen.ids[1:-1]):
        return (
            "the expected ids lack only the first token; if that is BOS, add it or use"
            " --no-add-special"
        )
    return None


@dataclass(frozen=True)
class Judge:
    tolerated: frozenset[Outcome] = frozenset()
    """The failures to load or convert that are a behaviour here, and no reason to skip."""
    aspect: str = "ids"
    """What decides besides the outcome and the ids: `pieces` or `decoded`."""
    ignored: frozenset[int] = frozenset()
    """Tokens whose pieces one endpoint cannot show."""

    @classmethod
    def for_endpoints(cls, endpoints: Iterable[Probe]) -> "Judge":
        return cls(frozenset(probe.results[0].outcome for probe in endpoints))

    def key(self, seen: Observation) -> Hashable:
        if self.aspect == "pieces":
            pairs = zip(seen.ids, seen.pieces, strict=False)
            return (
                behaviour(seen),
                seen.decode_failure,
                tuple(p for i, p in pairs if i not in self.ignored),
            )
        if self.aspect == "decoded":
            return behaviour(seen), seen.decode_failure, seen.decoded
        return behaviour(seen)

    def verdict(self, probe: Probe) -> Hashable | None:
        """None means that the revision is skipped."""
        outcomes = {seen.outcome for seen in probe.results}
        if outcomes <= {Outcome.UNTESTABLE, Outcome.UNSUPPORTED}:
            return None
        if outcomes.intersection(_SETUP_FAILURES) - self.tolerated:
            return None
        return tuple(map(self.key, probe.results))


def judge_by_text(good: Probe, bad: Probe, index: int) -> Judge | None:
    """For a case whose ids agree: a judge that tells the endpoints apart by text, if any does."""
    one, other = good.results[index], bad.results[index]
    ignored: frozenset[int] = frozenset()
    if good.renders_special != bad.renders_special:
        older = other if good.renders_special else one
        ignored = frozenset(
            i for i, piece in zip(older.ids, older.pieces, strict=False) if not piece
        )
    judges = [Judge(aspect="pieces", ignored=ignored)]
    if one.decoded is not None and other.decoded is not None:
        judges.append(Judge(aspect="decoded"))
    return next((judge for judge in judges if judge.key(one) != judge.key(other)), None)
