"""llama.cpp's own flags for the parameters of a model, in both directions."""

import contextlib
import os
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from difflib import get_close_matches

from llama_bisect.inputs.settings import Value, parse_pairs, parse_value
from llama_build import InputError

ALL_LAYERS = 999
PLACES = "tensor_buft_overrides"
_EXPERTS = r"\.ffn_(up|down|gate|gate_up)_(ch|)exps"

# Each parameter's flags. A report is written with the first.
# The source of both tables is upstream's `common/arg.cpp`.
_WITH_A_VALUE = {
    "n_ctx": "-c --ctx-size",
    "n_batch": "-b --batch-size",
    "n_ubatch": "-ub --ubatch-size",
    "n_threads": "-t --threads",
    "n_threads_batch": "-tb --threads-batch",
    "n_predict": "-n --predict --n-predict",
    "n_gpu_layers": "-ngl --gpu-layers --n-gpu-layers",
    "main_gpu": "-mg --main-gpu",
    "split_mode": "-sm --split-mode",
    "tensor_split": "-ts --tensor-split",
    "devices": "-dev --device",
    PLACES: "-ot --override-tensor",
    "type_k": "-ctk --cache-type-k",
    "type_v": "-ctv --cache-type-v",
    "flash_attn": "-fa --flash-attn",
    "pooling_type": "--pooling",
    "attention_type": "--attention",
    "rope_scaling_type": "--rope-scaling",
    "rope_freq_base": "--rope-freq-base",
    "rope_freq_scale": "--rope-freq-scale",
    "rope_scale": "--rope-scale",
    "yarn_orig_ctx": "--yarn-orig-ctx",
    "yarn_ext_factor": "--yarn-ext-factor",
    "yarn_attn_factor": "--yarn-attn-factor",
    "yarn_beta_fast": "--yarn-beta-fast",
    "yarn_beta_slow": "--yarn-beta-slow",
    "load_mode": "--load-mode -lm",
    "lora": "--lora",
    "lora_scaled": "--lora-scaled",
    "n_cpu_moe": "--n-cpu-moe -ncmoe",
}
_SWITCHES: dict[tuple[str, Value], str] = {
    ("use_mmap", False): "--no-mmap",
    ("use_mlock", True): "--mlock",
    ("use_extra_bufts", False): "--no-repack -nr",
    ("offload_kqv", False): "-nkvo --no-kv-offload",
    ("op_offload", False): "--no-op-offload",
    ("swa_full", True): "--swa-full",
    ("kv_unified", True): "-kvu --kv-unified",
    ("embeddings", True): "--embeddings --embedding",
    (PLACES, f"{_EXPERTS}=CPU"): "--cpu-moe -cmoe",
}
_NAME_OF = {flag: name for name, flags in _WITH_A_VALUE.items() for flag in flags.split()}
_SETTING_OF = {flag: setting for setting, flags in _SWITCHES.items() for flag in flags.split()}
FLAGS = (*_NAME_OF, *_SETTING_OF)
_TEXTS = ("tensor_split", "devices", PLACES, "lora", "lora_scaled")
_WORDS = {"True": "on", "enabled": "on", "False": "off", "disabled": "off"}
_MOST_LAYERS = 1000


def parameter_of(flag: str) -> str | None:
    """The name of the parameter that a flag sets, in any of its spellings."""
    return _NAME_OF.get(flag) or _SETTING_OF.get(flag, [None])[0]


def experts_on_the_cpu(layers: Iterable[int]) -> str:
    return rf"blk\.({'|'.join(map(str, layers))}){_EXPERTS}=CPU"


def _words(argument: str) -> list[str]:
    if re.match(r"-[\w-]+=|[^-]", argument):  # one setting, whose value may hold spaces
        return [argument]
    lexer = shlex.shlex(argument, posix=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    lexer.escape = "" if os.name == "nt" else lexer.escape
    try:
        return list(lexer)
    except ValueError as error:
        raise InputError(f"cannot read the flags {argument!r}: {error}") from None


def _pairs(argument: str) -> Iterator[tuple[str, Value]]:
    words = _words(argument)[::-1]
    while words:
        word = words.pop()
        if name := re.match(r"--[\w-]+", word):  # llama.cpp takes --ctx_size too
            word = name[0].replace("_", "-") + word[name.end() :]
        if not word.startswith("-") or "=" in word:
            [(key, text)] = parse_pairs([word]).items()
        elif word in _NAME_OF and words and not re.match(r"-\D", words[-1]):
            key, text = word, words.pop()
        else:
            yield word, True
            continue
        yield key, text if _NAME_OF.get(key, key) in _TEXTS else parse_value(text)


def _settings(key: str, value: Value) -> dict[str, Value]:
    """One flag or parameter, in the header's terms. `auto` is what happens without it."""
    key = f"-{key}" if f"-{key}" in FLAGS else key  # as in ctk=q8_0
    if key in _SETTING_OF:
        if value not in (True, "on"):
            raise InputError(f"{key} takes no value: give it or leave it out")
        return dict([_SETTING_OF[key]])
    if key in ("-np", "--parallel"):
        raise InputError(f"leave {key} out: the workloads parallel, reuse and restore use slots")
    if key.startswith("-") and key not in _NAME_OF:
        hint = "".join(f": is it {it}?" for it in get_close_matches(key, FLAGS, 1, 0.7))
        raise InputError(f"{key} is no flag of a model or its context that --param knows{hint}")
    name = _NAME_OF.get(key, key)
    if key != name and value is True and name != "flash_attn":
        raise InputError(f"{key} needs a value, as in --param {key}=VALUE")
    match name, value:
        case "flash_attn" | "n_gpu_layers", "auto" if key != name:
            return {}
        case "flash_attn", 0 | 1:
            return {name: bool(value)}
        case "n_gpu_layers", "all":
            return {name: ALL_LAYERS}
        case "n_cpu_moe", int(count) if 0 <= count < _MOST_LAYERS:
            return {PLACES: experts_on_the_cpu(range(count))} if count else {}
        case "n_cpu_moe", _:
            raise InputError(f"{key} takes a number of layers, not {value!r}")
        case "rope_scale", int(factor) | float(factor) if factor > 0:
            return {"rope_freq_scale": 1 / factor}
        case "rope_scale", _:
            raise InputError(f"{key} takes a number above 0, not {value!r}")
        case "lora_scaled", _:
            path, _, scale = str(value).rpartition(":")
            with contextlib.suppress(ValueError):
                return {"lora": path, "lora_scale": float(scale)}
            raise InputError(f"{key} takes FILE:SCALE, not {value!r}")
    return {name: str(value) if name in _TEXTS else value}


def by_the_headers_names(pairs: Iterable[tuple[str, Value]]) -> dict[str, Value]:
    params: dict[str, Value] = {}
    for pair in pairs:
        for name, value in _settings(*pair).items():
            if name == "lora" and params.get(name, value) != value:
                raise InputError("--param takes only one LoRA")
            params[name] = f"{params[name]},{value}" if name == PLACES and name in params else value
    return params


def parse_params(arguments: Iterable[str]) -> dict[str, Value]:
    """Each argument is `NAME=VALUE`, `FLAG=VALUE`, or flags as a command line has them."""
    return by_the_headers_names(pair for argument in arguments for pair in _pairs(argument))


def as_flags(params: Mapping[str, Value]) -> list[str]:
    """Parameters for which the programs have no flag are left out."""
    words = []
    for name, value in params.items():
        word = _WORDS.get(str(value), str(value))
        if name == "lora" and "lora_scale" in params:
            words += ["--lora-scaled", f"{value}:{params['lora_scale']}"]
        elif flags := _WITH_A_VALUE.get("flash_attn" if name == "flash_attn_type" else name):
            words += [flags.split()[0], word]
        elif name != "embeddings" and (flags := _SWITCHES.get((name, word == "on"))):
            words.append(flags.split()[0])
    return words
