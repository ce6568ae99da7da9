"""Decide which revisions behave alike, and which cannot be judged."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

from llama_bisect.observations import NOT_RUN, SETUP_FAILURES, Observation, Probe
from llama_bisect.oracles.base import Aspect


@dataclass(frozen=True)
class Criterion:
    aspect: Aspect
    hides: Callable[[Observation], bool]
    """Whether an observation is a failure that hides what the user asked about."""

    @classmethod
    def for_one_change(cls, aspect: Aspect, ends: Sequence[Probe]) -> "Criterion":
        """A failure counts as a behaviour only if an endpoint fails in the same way."""
        counted = {None, *(aspect.failure(probe.results[0]) for probe in ends)}
        return cls(aspect, lambda seen: aspect.failure(seen) not in counted)

    @classmethod
    def for_all_changes(cls, aspect: Aspect, ends: Sequence[Probe]) -> "Criterion":
        """Every crash is a behaviour. A failure to load or convert is one if an endpoint has it."""
        skipped = SETUP_FAILURES - {probe.results[0].outcome for probe in ends}
        return cls(aspect, lambda seen: seen.outcome in skipped)

    def verdict(self, probe: Probe) -> Hashable | None:
        """Equal verdicts are one behaviour. None means that the revision is skipped."""
        if was_not_run(probe) or any(map(self.hides, probe.results)):
            return None
        return tuple(map(self.aspect.key, probe.results))


def was_not_run(probe: Probe) -> bool:
    return all(seen.outcome in NOT_RUN for seen in probe.results)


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
