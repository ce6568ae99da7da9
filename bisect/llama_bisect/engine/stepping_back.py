"""Find a good revision for a user who has only a bad one."""

import logging
from collections.abc import Sequence

from llama_bisect.engine.observer import Observer
from llama_bisect.engine.verdicts import forgotten_specials, is_right, was_not_run
from llama_bisect.inputs.cases import Case
from llama_bisect.jobs import Job
from llama_bisect.observations import SETUP_FAILURES, Observation, Probe
from llama_bisect.quoting import counted, short
from llama_bisect.results import NO_INPUT, Bisection, Column, Status, Step

logger = logging.getLogger(__name__)


class _Walk:
    def __init__(
        self,
        observer: Observer,
        cases: Sequence[Case],
        expected: Sequence[Observation | None],
        repeat: int,
    ) -> None:
        self._observer, self._cases, self._repeat = observer, cases, repeat
        self._expected = expected or [None]
        self.probes: dict[str, Probe] = {}

    def wrong_cases(self, revision: str) -> list[int]:
        """Those of the first run that has any."""
        for attempt in range(self._repeat):
            probe = self._observer.observe(Job(revision, self._cases, attempt=attempt))
            self.probes[revision] = probe
            pairs = enumerate(zip(probe.results, self._expected, strict=True))
            if wrong := [index for index, pair in pairs if self._is_wrong(*pair)]:
                return wrong
        return []

    def _is_wrong(self, seen: Observation, expected: Observation | None) -> bool:
        if expected and expected.ok:
            return not is_right(seen, expected)
        return not self._observer.oracle.can_be_good(seen)

    def was_judged(self, revision: str) -> bool:
        probe = self.probes[revision]
        return not was_not_run(probe) and probe.results[0].outcome not in SETUP_FAILURES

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


def step_back(
    observer: Observer,
    bad: str,
    cases: Sequence[Case],
    expected: Sequence[Observation | None],
    repeat: int,
) -> str | Bisection:
    """A good revision, or the result that says why there is none."""
    walk, name = _Walk(observer, cases, expected, repeat), short(bad)
    wrong = walk.wrong_cases(bad)
    index = wrong[0] if wrong else 0
    right = expected[index] if expected else None
    seen = walk.probes[bad].results[index]
    if was_not_run(walk.probes[bad]):
        status, message = Status.UNTESTABLE, f"{name} cannot be tested: {seen.detail}"
    elif not wrong:
        status = Status.NO_CHANGE
        message = f"{name} is right in {counted(repeat, 'run')}, so there is nothing to find."
        message += " For a fault that comes and goes, give --repeat N."
    elif hint := forgotten_specials(seen, right):
        status, message = Status.NEVER_RIGHT, f"{name} is not right, but {hint}."
    else:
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
    shown = cases[index] if cases else NO_INPUT
    return Bisection(status=status, message=message, cases=[shown], endpoints=columns, path=path)
