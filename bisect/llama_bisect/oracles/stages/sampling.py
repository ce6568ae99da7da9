"""What the samplers make of logits that are the same for every revision."""

import math
from collections.abc import Sequence
from typing import Any

from llama_bisect.aspects import Aspect, Key
from llama_bisect.inputs.requests import COMPLETION
from llama_bisect.observations import Observation, Outcome
from llama_bisect.oracles.command.server import Server
from llama_bisect.oracles.stages.base import Fields, Send, ServerOracle

_CANDIDATES, _GREEDY_TOKENS, _DRAWS = 40, 24, 300
_LEAST_CHANCE, _MOST_MOVED = 1e-4, 2e-3  # the logits are exact, so only sums are rounded
_LUCK = 5  # standard deviations

Chances = dict[int, float]


class _Distribution(Aspect[Chances]):
    def distance(self, one: Chances, other: Chances) -> float:
        return sum(abs(one.get(it, 0) - other.get(it, 0)) for it in {*one, *other}) / 2

    def is_same(self, one: Chances, other: Chances) -> bool:
        return self.distance(one, other) <= _MOST_MOVED


_CHANCES = _Distribution("chances of the next token")


def _chances(step: Fields) -> Chances:
    return {
        it["id"]: round(it["prob"], 4) for it in step["top_probs"] if it["prob"] > _LEAST_CHANCE
    }


def _are_fair(steps: Sequence[Fields]) -> bool:
    """Whether the likeliest token was drawn as often as it should. Which draws is up to the era."""
    excess = variance = 0.0
    for step in steps:
        if chances := _chances(step):
            likeliest = max(chances, key=chances.__getitem__)
            excess += (step["id"] == likeliest) - chances[likeliest]
            variance += chances[likeliest] * (1 - chances[likeliest])
    return abs(excess) <= _LUCK * math.sqrt(variance) + 1


class SamplingOracle(ServerOracle):
    watched = "the chances that the samplers leave, and the draws from them"

    @staticmethod
    def question(server: Server, send: Send, fields: Fields) -> Observation:
        """The chances are taken with no grammar, which some eras apply before the samplers."""
        free = {name: it for name, it in fields.items() if name != "json_schema"} | {"grammar": ""}
        free |= {
            "n_probs": _CANDIDATES,
            "post_sampling_probs": True,
            "n_predict": _DRAWS,
            "seed": 1,
        }
        steps = send(COMPLETION, free).get("completion_probabilities")
        if not steps or "top_probs" not in steps[0]:
            return Observation(Outcome.UNSUPPORTED, detail="its server tells no probabilities")
        limits = {"temperature": 0, "n_predict": _GREEDY_TOKENS, "return_tokens": True}
        greedy = send(COMPLETION, fields | limits)
        values: dict[Key[Any], Any] = {
            _CHANCES: _chances(steps[0]),
            Aspect("fair draws"): _are_fair(steps),
            Aspect("greedy tokens"): greedy["tokens"],
        }
        return Observation(Outcome.OK, values, summary="it samples")
