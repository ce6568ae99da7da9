"""Judge the two endpoints: pick the case to follow, or say why there is nothing to bisect."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from llama_bisect.engine.verdicts import (
    Judge,
    behaviour,
    forgotten_specials,
    is_right,
    judge_by_text,
)
from llama_bisect.lab import Lab
from llama_bisect.observations import Observation, Outcome, Probe
from llama_bisect.results import Column, Status

_NOT_RUN = (126, 127)  # the shell could not find or start the command


@dataclass(frozen=True)
class Lead:
    index: int
    judge: Judge
    others: int = 0
    """How many further cases differ."""


@dataclass(frozen=True)
class DeadEnd:
    status: Status
    message: str
    index: int = 0
    advice: Sequence[str] = ()


def one_case(probe: Probe, index: int) -> Probe:
    return replace(probe, results=(probe.results[index],))


def untestable(*ends: Column) -> DeadEnd | None:
    for end in ends:
        if Judge.for_endpoints([end.probe]).verdict(end.probe) is None:
            return DeadEnd(
                Status.UNTESTABLE, f"{end.name} cannot be tested: {end.probe.results[0].detail}"
            )
    return None


def _agreement(lab: Lab, good: Column) -> DeadEnd:
    ideas = [
        (good.probe.level != "full", "--full, for a fault that needs the optimiser"),
        (lab.model, "--convert with the Hugging Face model, for a fault in the converter"),
        (not (lab.reference or lab.command), "--reference, for a fault that was always there"),
        (not lab.command, "the timeline command, for a change that was undone"),
    ]
    message = f"Both endpoints behave the same on {good.probe.level} builds."
    if lab.command and lab.command.match and not good.probe.results[0].output:
        message = "--match finds nothing in the standard output of either endpoint."
    return DeadEnd(
        Status.NO_CHANGE, message, advice=[f"try {idea}" for fits, idea in ideas if fits]
    )


def _good_fails(good: Column, bad: Column, index: int, good_is_older: bool) -> DeadEnd:
    seen, other = good.probe.results[index], bad.probe.results[index]
    if (
        seen.outcome == Outcome.LOAD_ERROR
        and good_is_older
        and (other.ok or "unknown" in seen.detail)
    ):
        return DeadEnd(
            Status.MODEL_TOO_NEW,
            f"The model is too new for {good.name} ({seen.detail}). Choose a later good revision,"
            " a file of that time, or --convert.",
            index,
        )
    swap = " The bad one does not: to find where that changed, swap them." * (
        other.ok and not other.status
    )
    return DeadEnd(Status.GOOD_FAILS, f"{good.name} fails ({seen.summary}).{swap}", index)


def examine(
    lab: Lab, good: Column, bad: Column, expected: Sequence[Observation | None], good_is_older: bool
) -> Lead | DeadEnd:
    if dead_end := untestable(good, bad):
        return dead_end
    leads, failing, swapped, never, agreeing = (list[int]() for _ in range(5))
    exit_code = lab.command and lab.command.exit_code
    for index, (one, other, right) in enumerate(
        zip(good.probe.results, bad.probe.results, expected, strict=True)
    ):
        if not one.ok or (one.status and (exit_code or one.status in _NOT_RUN)):
            failing.append(index)
        elif right and right.ok and not is_right(one, right):
            (swapped if is_right(other, right) else never).append(index)
        elif other.outcome != Outcome.UNSUPPORTED and behaviour(one) != behaviour(other):
            leads.append(index)
        elif not right and other.ok:
            agreeing.append(index)
    if leads:
        # Wrong ids are quicker to prove than a crash, which needs full builds.
        index = min(leads, key=lambda i: bad.probe.results[i].broke)
        return Lead(index, Judge.for_endpoints([one_case(bad.probe, index)]), len(leads) - 1)
    for index in agreeing:
        if judge := judge_by_text(good.probe, bad.probe, index):
            return Lead(index, judge)
    if swapped:
        message = "Only the bad revision gives the expected ids: swap --good and --bad."
        return DeadEnd(Status.SWAPPED, message, swapped[0])
    if never:
        message = (
            "Neither endpoint gives the expected ids, so this is not a regression in this range."
        )
        if behaviour(good.probe.results[never[0]]) != behaviour(bad.probe.results[never[0]]):
            message += (
                " They do differ from each other: leave out the expectation to find that change."
            )
        if hint := forgotten_specials(good.probe.results[never[0]], expected[never[0]]):
            message = f"Neither endpoint gives the expected ids, but for the good one {hint}."
        return DeadEnd(Status.NEVER_RIGHT, message, never[0])
    if failing:
        return _good_fails(good, bad, failing[0], good_is_older)
    return _agreement(lab, good)
