"""Judge the good and the bad endpoint: pick the case to follow, or say why there is none."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass

from llama_bisect.engine.errors import NoAnswer
from llama_bisect.engine.pipeline import Start, cannot_be_tested
from llama_bisect.engine.verdicts import Criterion, forgotten_specials, is_right
from llama_bisect.observations import Observation, Outcome, Probe
from llama_bisect.oracles.base import Aspect, Oracle
from llama_bisect.quoting import short
from llama_bisect.results import Status


class _Kind(enum.Enum):
    """What the endpoints do with one case."""

    DIFFER = enum.auto()
    AGREE = enum.auto()
    """And nothing says what is right, so a finer difference still counts."""
    SETTLED = enum.auto()
    """Both are right, or one cannot take the case."""
    SWAPPED = enum.auto()
    NEVER_RIGHT = enum.auto()
    GOOD_FAILS = enum.auto()


@dataclass(frozen=True)
class Endpoints:
    oracle: Oracle
    revisions: tuple[str, str]
    good: Probe
    bad: Probe
    expected: Sequence[Observation | None]
    good_is_older: bool

    def examine(self) -> Start:
        names = [f"The {role} revision {short(end)}" for role, end in self._roles()]
        if reason := cannot_be_tested(names, [self.good, self.bad]):
            return self._start(0, no_answer=reason)
        cases: dict[_Kind, list[int]] = {kind: [] for kind in _Kind}
        for index in range(len(self.good.results)):
            cases[self._kind(index)].append(index)

        if differing := cases[_Kind.DIFFER]:
            # A wrong answer is quicker to prove than a crash, which needs full builds.
            index = min(differing, key=lambda index: self.bad.results[index].broke)
            return self._start(index, others=len(differing) - 1)
        for index in cases[_Kind.AGREE]:
            if aspect := self.oracle.finer_aspect(self.good, self.bad, index):
                return self._start(index, aspect=aspect)
        if swapped := cases[_Kind.SWAPPED]:
            message = "Only the bad revision gives the expected ids: swap --good and --bad."
            return self._start(swapped[0], no_answer=NoAnswer(Status.SWAPPED, message))
        if never := cases[_Kind.NEVER_RIGHT]:
            return self._start(never[0], no_answer=self._never_right(never[0]))
        if failing := cases[_Kind.GOOD_FAILS]:
            return self._start(failing[0], no_answer=self._good_fails(failing[0]))
        return self._start(0, no_answer=self._agreement(closely=not cases[_Kind.SETTLED]))

    def _roles(self) -> list[tuple[str, str]]:
        return list(zip(("good", "bad"), self.revisions, strict=True))

    def _aspect(self, index: int) -> Aspect:
        return self.oracle.aspect_among([self.good.results[index], self.bad.results[index]])

    def _differ(self, index: int) -> bool:
        key = self._aspect(index).key
        return key(self.good.results[index]) != key(self.bad.results[index])

    def _kind(self, index: int) -> _Kind:
        good, bad, right = self.good.results[index], self.bad.results[index], self.expected[index]
        if not self.oracle.can_be_good(good):
            return _Kind.GOOD_FAILS
        if right and right.ok and not is_right(good, right):
            return _Kind.SWAPPED if is_right(bad, right) else _Kind.NEVER_RIGHT
        if bad.outcome == Outcome.UNSUPPORTED:
            return _Kind.SETTLED
        if self._differ(index):
            return _Kind.DIFFER
        return _Kind.SETTLED if right else _Kind.AGREE

    def _start(
        self,
        index: int,
        aspect: Aspect | None = None,
        others: int = 0,
        no_answer: NoAnswer | None = None,
    ) -> Start:
        ends = [self.good.only([index]), self.bad.only([index])]
        criterion = Criterion.for_one_change(aspect or self._aspect(index), ends)
        notes, total = [], len(self.good.results)
        if total > 1 and not no_answer:
            notes.append(f"followed case {index + 1} of {total}; {others} more differ")
        return Start(criterion, [index], notes, self.expected[index], no_answer)

    def _never_right(self, index: int) -> NoAnswer:
        message = "Neither endpoint gives the expected ids"
        if hint := forgotten_specials(self.good.results[index], self.expected[index]):
            return NoAnswer(Status.NEVER_RIGHT, f"{message}, but for the good one {hint}.")
        message += ", so this is not a regression in this range."
        if self._differ(index):
            message += (
                " They do differ from each other: leave out the expectation to find that change."
            )
        return NoAnswer(Status.NEVER_RIGHT, message)

    def _good_fails(self, index: int) -> NoAnswer:
        good, bad = self.good.results[index], self.bad.results[index]
        name = f"good revision {short(self.revisions[0])}"
        refuses_the_model = good.outcome == Outcome.LOAD_ERROR and self.good_is_older
        if refuses_the_model and (bad.ok or "unknown" in good.detail):
            return NoAnswer(
                Status.MODEL_TOO_NEW,
                f"The model is too new for the {name} ({good.detail}). Choose a later good"
                " revision, a file of that time, or --convert.",
            )
        cause = f"{good.summary}: {good.detail}" if good.status and good.detail else good.summary
        message = f"The {name} fails ({cause})."
        if bad.ok and not bad.status:
            message += " The bad one does not: to find where that changed, swap them."
        return NoAnswer(Status.GOOD_FAILS, message)

    def _agreement(self, closely: bool) -> NoAnswer:
        oracle = self.oracle
        message = f"Both endpoints behave the same on {self.good.level} builds."
        notes = [oracle.scope(len(self.good.results), closely), *oracle.advice(self.good)]
        if difference := oracle.rounding(self.good, self.bad):
            return NoAnswer(Status.ROUNDING, difference, notes=notes)
        return NoAnswer(
            Status.NO_CHANGE, oracle.remark_on_agreement(self.good) or message, notes=notes
        )
