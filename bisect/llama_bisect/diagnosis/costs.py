"""The request and the numbers of the stages `speed` and `memory`."""

import math
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from llama_bisect.aspects import Number
from llama_bisect.inputs.metric import Metric, read_bench
from llama_bisect.inputs.requests import COMPLETION, Request
from llama_bisect.observations import Observation

MEASURED = ("speed", "memory")
MEMORY = "peak memory"
# Nobody notices less than these, and builds differ by as much in their libraries and their start.
LEAST_CHANGE, _LEAST_SECONDS, _LEAST_MIB = 0.1, 0.03, 100
_LEAST_STEP = 1 / 3  # of those, for one commit: a change that counts may have come in steps
_TIMINGS = {"prompt_ms": "time for the prompt", "predicted_ms": "time to generate"}
_RATE = r"{} time = +(?P<ms>[\d.]+) ms .* (?P<rate>[\d.]+) tokens per|{}: (?P<told>[\d.]+) t/s"
_RATES = {
    "speed of the prompt": _RATE.format("prompt eval", "Prompt"),
    "speed of generating": _RATE.format(": +eval", "Generation"),
}
_LEAST_IDS, _USUAL_IDS, _LEAST_TOKENS, _MOST_TOKENS = 32, 512, 8, 128
_SECONDS_TO_TIME = 0.4  # of the prompt and of generating; a search makes thirty to ninety runs


def request_to_time(
    ids: Sequence[int], word: int, prompt: int = _LEAST_IDS, tokens: int = _LEAST_TOKENS
) -> Request:
    """Every revision does the same work, and answers with one `word` over and over."""
    fields = {"prompt": ([*ids] * prompt)[:prompt], "n_predict": tokens, "grammar": ""}
    return Request.of(
        COMPLETION, fields | {"logit_bias": [[word, 1000]], "response_fields": ["timings"]}
    )


def sizes_for(smallest: Observation, ids: int, context: int) -> tuple[int, int]:
    """How long a prompt and a reply to time, given how long the smallest request has taken.

    A user's long prompt is timed whole, since some slowdowns show only deep in a context.
    """

    def size(timing: str, least: int, most: int) -> int:
        seconds = smallest.values.get(Number(_TIMINGS[timing])) or _SECONDS_TO_TIME
        doublings = max(0, math.floor(math.log2(_SECONDS_TO_TIME / seconds)))
        return min(least << doublings, most)

    room = context or _USUAL_IDS
    tokens = size("predicted_ms", _LEAST_TOKENS, min(_MOST_TOKENS, room // 4))
    prompt = ids if ids > _USUAL_IDS else size("prompt_ms", _LEAST_IDS, _USUAL_IDS)
    return min(prompt, room - 2 * tokens), tokens


def _cost(name: str, unit: str, value: float, least: float) -> tuple[Number, float]:
    least_change = max(LEAST_CHANGE, math.log1p(least / (value or least)))  # a ratio's log
    return Number(name, unit=unit, better=-1, least_change=least_change), value


def _rates(printed: str, seconds: float) -> Iterator[tuple[Number, float]]:
    """Those that a program logs, which unlike its time do not follow the length of its text."""
    for name, pattern in _RATES.items():
        for found in list(re.finditer(pattern, printed))[-1:]:
            took = float(found["ms"]) / 1000 if found["ms"] else seconds
            least_change = _cost(name, "s", took, _LEAST_SECONDS)[0].least_change
            number = Number(name, unit="t/s", better=1, least_change=least_change)
            if rate := float(found["rate"] or found["told"]):  # the chat tells 0 after an error
                yield number, rate


@dataclass(frozen=True)
class Costs(Metric):
    """The peak memory, and the times that a run tells, or else the time that it takes."""

    text: str = "time"
    only: Collection[str] = ()
    """The names of the numbers to keep, if not all. Those are known to differ, so less counts."""

    def read(self, seconds: float, peak_bytes: int, printed: str = "") -> dict[Number, float]:
        costs = [
            (replace(it, least_change=LEAST_CHANGE), its) for it, its in read_bench(printed).items()
        ]
        for field, name in _TIMINGS.items():
            if told := re.findall(rf'"{field}": ?([\d.]+)', printed):
                costs.append(_cost(name, "s", float(told[-1]) / 1000, _LEAST_SECONDS))
        costs += [] if costs else _rates(printed, seconds)
        costs += [] if costs else [_cost("time", "s", seconds, 4 * _LEAST_SECONDS)]
        if peak_bytes:
            costs.append(_cost(MEMORY, "MiB", peak_bytes / 2**20, _LEAST_MIB))
        if not self.only:
            return dict(costs)
        kept = ((number, value) for number, value in costs if number.name in self.only)
        return {replace(it, least_change=it.least_change * _LEAST_STEP): its for it, its in kept}
