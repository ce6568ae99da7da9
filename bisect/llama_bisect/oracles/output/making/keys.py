"""The hyperparameters of a random model. No architecture is named here.

A few designs are tried in turn. Any other key that a library asks for gets a value by its name.
"""

import re
from typing import Any

from llama_bisect.oracles.output.workloads import WINDOW

Keys = dict[str, Any]
"""By their names after the architecture's."""

WIDTH = 256  # the K-quants take rows of a multiple of this
_HEADS, HEAD = 4, 64

_COMMON: Keys = {
    "context_length": 4096,
    "embedding_length": WIDTH,
    "block_count": 2,
    "feed_forward_length": WIDTH,
    "attention.head_count": _HEADS,
    "attention.head_count_kv": _HEADS // 2,
    "attention.layer_norm_epsilon": 1e-5,
    "attention.layer_norm_rms_epsilon": 1e-5,
    "attention.sliding_window": WINDOW,
    "attention.sliding_window_pattern": 2,
    "attention.gate_lora_rank": HEAD,
    "rope.dimension_sections": [8, 12, 12, 0],
    "full_attention_interval": 2,
}
_EXPERTS: Keys = {
    "expert_count": 4,
    "expert_used_count": 2,
    "expert_shared_count": 1,
    "expert_feed_forward_length": WIDTH,
    "expert_shared_feed_forward_length": WIDTH,
    "expert_gating_func": 1,
    "leading_dense_block_count": 1,
}
_LATENT: Keys = {
    "attention.head_count_kv": 1,
    "attention.q_lora_rank": WIDTH,
    "attention.kv_lora_rank": WIDTH,
    "attention.key_length": WIDTH + HEAD,
    "attention.value_length": WIDTH,
    "attention.key_length_mla": 2 * HEAD,
    "attention.value_length_mla": HEAD,
    "rope.dimension_count": HEAD,
}
_HYBRID: Keys = {"attention.head_count_kv": [0, _HEADS // 2]}
_ONE_JOB_A_LAYER: Keys = {
    "block_count": 3,
    "attention.head_count_kv": [0, _HEADS // 2, 0],
    "feed_forward_length": [0, 0, WIDTH],
}
_NO_HEADS: Keys = {"attention.head_count": 0, "attention.head_count_kv": 0}
_ALL_HEADS: Keys = {"attention.head_count_kv": _HEADS}
_ENCODER: Keys = _ALL_HEADS | {"attention.causal": False, "pooling_type": 1}
_DEEP: Keys = {"block_count": 6}
_ONE_SHIFT: Keys = _NO_HEADS | {"token_shift_count": 1}

_DENSE_DESIGNS = [{}, _HYBRID, _ONE_JOB_A_LAYER, _ALL_HEADS, _NO_HEADS, _DEEP]
_EXPERT_DESIGNS = [
    _EXPERTS | it
    for it in (
        {},
        _HYBRID,
        _LATENT,
        _LATENT | {"attention.head_count_kv": [0, 1]},
        _ALL_HEADS,
        _DEEP,
    )
]

OFTEN_NEEDED = (
    *("attn_qkv.weight", "attn_gate.weight", "attn_rel_b.weight"),
    *("ffn_gate.weight", "ssm_conv1d.bias"),
)
"""A library does not ask for these tensors of a layer, although many architectures need them."""
BIASES = ("attn_q.bias", "attn_k.bias", "attn_v.bias")
"""These are offered only if nothing works without, since a library may load and ignore them."""
RECURRENT = re.compile(r"ssm|shortconv|kda")
"""In the name of a key or of a tensor."""

# The first that matches gives the value.
_BY_NAME: dict[str, Any] = {
    r"eps(ilon)?$": 1e-5,
    r"lower_bound": -5.0,
    r"freq_base": 10_000.0,
    r"softcapping|clamp|clip": 30.0,
    r"ssm\.inner_size": 2 * WIDTH,
    r"ssm\.time_step_rank": 8,
    r"kernel|l_cache": 4,
    r"head_size|head_dim|state_size|key_length|value_length|extra_dim|dimension_count": HEAD,
    r"_length|hidden_size|latent_size": WIDTH,
    r"rank$": HEAD,
    r"top_k|buckets_count|window": 32,
    r"head_count$|expert_count": _HEADS,
    r"count$|pattern|iterations|_step$|every_n_layers": 2,
}


def designs(architecture: str) -> list[Keys]:
    """The name says which to try first."""
    kinds = [_DENSE_DESIGNS, _EXPERT_DESIGNS]
    found = [it for kind in kinds[:: -1 if "moe" in architecture else 1] for it in kind]
    found.append(_ONE_SHIFT)
    encoders = [_ENCODER, _ENCODER | _EXPERTS][:: -1 if "moe" in architecture else 1]
    is_an_encoder = re.search("bert|embed(?!ded)|encoder", architecture)
    found = encoders + found if is_an_encoder else found + encoders
    return [_COMMON | it for it in found]


def value_for(key: str) -> Any:
    return next((value for name, value in _BY_NAME.items() if re.search(name, key)), 1)
