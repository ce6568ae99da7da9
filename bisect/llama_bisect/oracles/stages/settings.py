"""Whether a line's server starts, and the settings that are then in effect, defaults included."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import httpx2

from llama_bisect.aspects import Aspect, Key, Weight
from llama_bisect.inputs.requests import COMPLETION
from llama_bisect.observations import Observation, Outcome
from llama_bisect.oracles.command.server import Server
from llama_bisect.oracles.stages.base import Fields, Send, ServerOracle

SAMPLER: Key[Fields] = Key("sampler")
"""The settings of the samplers, as a request takes them."""
OF_SAMPLERS = re.compile(
    r"temperature|top_[kp]|min_p|top_n_sigma|typical_p|(xtc|dry|dynatemp|adaptive|repeat)_\w+"
    r"|mirostat\w*|(presence|frequency)_penalty|samplers|min_keep|grammar|json_schema|logit_bias"
)
# These change what is generated. The others do so only together with one of them, or not at all.
_ALWAYS_COUNT = (
    *("temperature", "repeat_penalty", "presence_penalty", "frequency_penalty", "dry_multiplier"),
    *("grammar", "logit_bias", "ignore_eos", "stop", "freq_base", "freq_scale", "causal_attn"),
)
_COUNT_IF_SAMPLED = (
    *("top_k", "top_p", "min_p", "typical_p", "top_n_sigma", "xtc_probability", "mirostat"),
    "dynatemp_range",
)
_OF_THE_REQUEST = ("seed", "stream", "n_predict", "max_tokens", "n_probs", "generation_prompt")
_LOGGED = re.compile(
    r"llama_(?:context|new_context_with_model|init_from_model): (\w+) += (\S+)$"
    r"|(?<=, )([KV]) \((\w+)\):|\b(offloaded) (\d+)/\d+ layers|\b(n_threads) = (\d+)",
    re.MULTILINE,
)
_NAMES = {"n_ctx_per_seq": "n_ctx_seq", "K": "type_k", "V": "type_v", "offloaded": "n_gpu_layers"}
_WORDS = {"0": "off", "1": "on", "disabled": "off", "enabled": "on"}


class _Room(Aspect[int]):
    def loses(self, good: int, bad: int) -> bool:
        return bad < good


CONTEXT = _Room("context of a slot", Weight.FORM)


def _logged(log: str) -> Iterator[tuple[str, Any]]:
    for found in _LOGGED.finditer(log):
        name, value = filter(None, found.groups())
        yield _NAMES.get(name, name), _WORDS.get(value, value) if name == "flash_attn" else value


def _rounded(value: Any) -> Any:
    return float(f"{value:.6g}") if isinstance(value, float) else value


def _as_a_request(settings: Fields) -> Fields:
    fields = {name: value for name, value in settings.items() if OF_SAMPLERS.fullmatch(name)}
    biases = [[it["token"], it["bias"]] for it in fields.get("logit_bias") or ()]
    return fields | {"logit_bias": [pair for pair in biases if pair[1] is not None]}


class SettingsOracle(ServerOracle):
    watched = "whether the server starts, and the settings in effect"
    flags_of_ours = "--verbose"  # since May 2026 only then does it log those of its context

    @staticmethod
    def question(server: Server, send: Send, fields: Fields) -> Observation:
        """A failure to answer belongs to a later stage."""
        log, props, settings = server.log, {}, {}
        with contextlib.suppress(httpx2.HTTPError, ValueError, LookupError):
            props = send("/props", None)
            asked = {**fields, "prompt": "Hi", "n_predict": 1}
            settings = send(COMPLETION, asked)["generation_settings"]
        settings = {
            name: _rounded(it) for name, it in settings.items() if name not in _OF_THE_REQUEST
        }
        sampler = _as_a_request(settings)
        if "grammar" in settings:  # its text is rewritten now and then, with the same meaning
            settings["grammar"] = "set" if settings["grammar"] else "none"
        if "logit_bias" in settings:
            settings["logit_bias"] = sampler["logit_bias"]
        counted = {*_ALWAYS_COUNT, *(_COUNT_IF_SAMPLED if settings.get("temperature") else ())}
        values: dict[Key[Any], Any] = {
            Aspect(name, Weight.SUBSTANCE if name in counted else Weight.FORM): value
            for name, value in (dict(_logged(log)) | settings).items()
        }
        if context := props.get("default_generation_settings", {}).get("n_ctx"):
            trained = re.search(r"n_ctx_train += (\d+)", log)
            values[CONTEXT] = min(context, int(trained[1])) if trained else context
        return Observation(Outcome.OK, {**values, SAMPLER: sampler}, summary="it starts")
