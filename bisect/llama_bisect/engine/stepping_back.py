"""Find a good revision for a user who has only a bad one."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from llama_bisect.engine.endpoints import forgotten_specials, is_right, scope
from llama_bisect.engine.observer import Observer
from llama_bisect.inputs.cases import Case
from llama_bisect.observations import NOT_RUN, Job, Observation, Probe
from llama_bisect.quoting import counted, short
from llama_bisect.results import Bisection, Column, Status, Step

logger = logging.getLogger(__name__)


@dataclass
class _Walk:
    observer: Observer
    cases: Sequence[Case]
    expected: Sequence[Observation | None]
    most_runs: int
    seconds: float
    runs: int = 0
    """How many the last revision took."""
    probes: dict[str, Probe] = field(default_factory=dict)

    def wrong_cases(self, revision: str) -> list[int]:
        """Those of the first run that has any."""
        self.runs, deadline = 0, math.inf
        while self.runs < self.most_runs and self.observer.clock() < deadline:
            probe = self.observer.observe(Job(revision, self.cases, is_repeat=True))
            self.probes[revision], self.runs = probe, self.runs + 1
            deadline = min(deadline, self.observer.clock() + self.seconds)
            pairs = enumerate(zip(probe.results, self.expected, strict=True))
            if wrong := [index for index, pair in pairs if _is_wrong(*pair)]:
                return wrong
        return []

    def was_judged(self, revision: str) -> bool:
        return any(seen.was_tried for seen in self.probes[revision].results)

    def find(self, line: Sequence[str], wrong: Sequence[int]) -> str | None:
        """One that gets any of the `wrong` cases right. `line` starts at the bad revision."""

        def is_good(distance: int) -> bool:
            logger.info("Looking for a good revision: %s", short(line[distance]))
            return not set(wrong) <= set(self.wrong_cases(line[distance]))

        last = len(line) - 1
        distances = [min(2**power, last) for power in range(last.bit_length() + 1)] if last else []
        judged = 0
        for distance in dict.fromkeys(distances):
            if is_good(distance):
                return line[distance]
            judged = distance if self.was_judged(line[distance]) else judged
        # The model may be too new for all beyond some point, and was perhaps right at first.
        beyond = min((distance for distance in distances if distance > judged), default=judged)
        while beyond - judged > 1:
            middle = (judged + beyond) // 2
            if is_good(middle):
                return line[middle]
            judged, beyond = (middle, beyond) if self.was_judged(line[middle]) else (judged, middle)
        return None


def _is_wrong(seen: Observation, expected: Observation | None) -> bool:
    if expected and expected.ok:
        return not is_right(seen, expected)
    return not seen.ok or bool(seen.failure)


def step_back(
    observer: Observer,
    bad: str,
    cases: Sequence[Case],
    expected: Sequence[Observation | None],
    repeat: int | None,
) -> str | Bisection:
    """A good revision, or the result that says why there is none."""
    usual, name = observer.descriptions[0], short(bad)
    effort = (repeat, math.inf) if repeat else (usual.runs, usual.seconds)
    walk = _Walk(observer, cases, expected, *effort)
    wrong = walk.wrong_cases(bad)
    index = wrong[0] if wrong else 0
    right = expected[index]
    seen = walk.probes[bad].results[index]
    if all(each.outcome in NOT_RUN for each in walk.probes[bad].results):
        status, message = Status.UNTESTABLE, f"{name} cannot be tested: {seen.detail}"
    elif not wrong:
        status = Status.NO_CHANGE
        message = f"{name} is right in {counted(walk.runs, 'run')}, so there is nothing to find."
        message += " For a fault that comes and goes, give --repeat N."
    elif hint := forgotten_specials(seen, right):
        status, message = Status.NEVER_RIGHT, f"{name} is not right, but {hint}."
    else:
        if walk.runs == 1 and not repeat:  # a fault that shows at once needs no repeats
            walk.most_runs = 1
        line = [bad, *observer.source.earlier(bad)]
        if good := walk.find(line, wrong):
            return good
        judged = [each for each in line if each in walk.probes and walk.was_judged(each)]
        status = Status.NEVER_RIGHT if judged else Status.UNTESTABLE
        message = f"No revision that was tried could be judged ({seen.summary})."
        if judged:
            message = (
                f"It was never right, in {counted(len(judged), 'revision')} from {name} back to"
                f" {short(judged[-1])}, the oldest that could be judged."
            )
    columns = [
        Column(f"bad ({name})", walk.probes[bad].only([index]), observer.source.describe(bad))
    ]
    if right:
        columns.append(Column("expected", Probe((right,))))
    path = [
        Step(each, 0 if walk.was_judged(each) else None, probe.results[index].summary, probe.level)
        for each, probe in walk.probes.items()
    ]
    result = Bisection(status=status, message=message, cases=[cases[index]], endpoints=columns)
    result.path, result.notes = path, [] if wrong else [scope(observer)]
    result.shown_at, result.proven = observer.clock(), not observer.is_lean
    return result
