"""A Llama of random weights that every era loads, and what it should compute."""

import gguf
import numpy as np

WIDTH, HEADS, LAYERS, HIDDEN, EPSILON = 64, 2, 3, 128, 1e-5
SPECIAL = ["<unk>", "<s>", "</s>"]
WORDS = ["▁", *"abcdefghijklmnopqrstuvwxyz"]
TOKENS = [*SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), *WORDS]


EXPERTS, EXPERTS_USED = 8, 2


def random_weights(experts=0):
    rng = np.random.default_rng(1)
    shapes = {"token_embd": (len(TOKENS), WIDTH), "output": (len(TOKENS), WIDTH)}
    norms = ["output_norm"]
    for layer in range(LAYERS):
        shapes |= {f"blk.{layer}.attn_{name}": (WIDTH, WIDTH) for name in ("q", "k", "v", "output")}
        each, end = ((experts,), "_exps") if experts else ((), "")
        shapes |= {f"blk.{layer}.ffn_{it}{end}": (*each, HIDDEN, WIDTH) for it in ("gate", "up")}
        shapes[f"blk.{layer}.ffn_down{end}"] = (*each, WIDTH, HIDDEN)
        if experts:
            shapes[f"blk.{layer}.ffn_gate_inp"] = (experts, WIDTH)
        norms += [f"blk.{layer}.attn_norm", f"blk.{layer}.ffn_norm"]
    weights = {name: rng.normal(0, shape[-1] ** -0.5, shape) for name, shape in shapes.items()}
    weights |= {name: rng.uniform(0.5, 1.5, WIDTH) for name in norms}
    return {name: values.astype(np.float32) for name, values in weights.items()}


def describe(writer, width, layers, hidden, heads, context=256, head_size=None):
    writer.add_context_length(context)
    writer.add_embedding_length(width)
    writer.add_block_count(layers)
    writer.add_feed_forward_length(hidden)
    writer.add_head_count(heads)
    writer.add_rope_dimension_count(head_size or width // heads)
    if head_size:
        writer.add_key_length(head_size)
        writer.add_value_length(head_size)
    writer.add_layer_norm_rms_eps(EPSILON)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(TOKENS)
    writer.add_token_scores([0.0] * len(TOKENS))
    writer.add_token_types([2, 3, 3] + [6] * 256 + [1] * len(WORDS))


def write_llama(path, weights=None, kind=None, experts=0, heads=HEADS, template=""):
    """`kind` quantises the matrices."""
    writer = gguf.GGUFWriter(path, "llama")
    describe(writer, WIDTH, LAYERS, HIDDEN, heads)
    if template:
        writer.add_chat_template(template)
    if experts:
        writer.add_expert_count(experts)
        writer.add_expert_used_count(EXPERTS_USED)
    for name, values in (weights or random_weights(experts)).items():
        if kind and values.ndim > 1 and "gate_inp" not in name:
            writer.add_tensor(f"{name}.weight", gguf.quantize(values, kind), raw_dtype=kind)
        else:
            writer.add_tensor(f"{name}.weight", values)
    return finish(writer, path)


def write_wide_headed_llama(path):
    """Its cache takes 96 KiB a token in f32, and little else does."""
    writer, size = gguf.GGUFWriter(path, "llama"), 2048
    describe(writer, WIDTH, LAYERS, HIDDEN, HEADS, head_size=size)
    for name, values in random_weights().items():
        times = size * HEADS // WIDTH
        if name.endswith(("attn_q", "attn_k", "attn_v")):
            values = np.tile(values, (times, 1))
        elif name.endswith("attn_output"):
            values = np.tile(values, (1, times)) / times
        writer.add_tensor(f"{name}.weight", values)
    return finish(writer, path)


def write_lora(path):
    """Returns the file, and what it adds to the output's weights."""
    a, b = (np.random.default_rng(2).normal(0, 0.2, it) for it in ((4, WIDTH), (len(TOKENS), 4)))
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", 4)
    writer.add_tensor("output.weight.lora_a", a.astype(np.float32))
    writer.add_tensor("output.weight.lora_b", b.astype(np.float32))
    return finish(writer, path), b @ a


def finish(writer, path):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _norm(x, weight):
    return x / np.sqrt((x**2).mean(-1, keepdims=True) + EPSILON) * weight


def _heads(x):
    return x.reshape(len(x), HEADS, -1).swapaxes(0, 1)


def _rotated(heads, positions):
    size = heads.shape[-1]
    angles = np.outer(positions, 10_000 ** (-np.arange(0, size, 2) / size))
    turned = (heads[..., 0::2] + 1j * heads[..., 1::2]) * np.exp(1j * angles)
    return np.stack([turned.real, turned.imag], axis=-1).reshape(heads.shape)


def _scores(q, k, dropped):
    """The last token does not see the `dropped` ones, and for it the later ones have moved up."""
    at = np.arange(q.shape[1])
    moved = at - len(dropped) * (at >= dropped.stop)
    scores, last = (
        np.tril(np.exp(_rotated(q, it) @ _rotated(k, it).swapaxes(1, 2) / q.shape[-1] ** 0.5))
        for it in (at, moved)
    )
    scores[:, -1] = last[:, -1] * ~np.isin(at, dropped)
    return scores


def hidden_states(ids, dropped=range(0)):
    """By the textbook, in double precision."""
    weights = {name: values.astype(float) for name, values in random_weights().items()}
    x = weights["token_embd"][ids]
    for layer in range(LAYERS):
        w = {name.split(".")[-1]: w for name, w in weights.items() if f"blk.{layer}." in name}
        q, k, v = (_heads(_norm(x, w["attn_norm"]) @ w[f"attn_{name}"].T) for name in "qkv")
        scores = _scores(q, k, dropped)
        mixed = scores / scores.sum(-1, keepdims=True) @ v
        x = x + mixed.swapaxes(0, 1).reshape(x.shape) @ w["attn_output"].T
        gate, up = (_norm(x, w["ffn_norm"]) @ w[f"ffn_{name}"].T for name in ("gate", "up"))
        x = x + (gate / (1 + np.exp(-gate)) * up) @ w["ffn_down"].T
    return _norm(x, weights["output_norm"])


def after_a_shift(ids, start, count, token):
    return (
        hidden_states([*ids, token], range(start, start + count))[-1] @ random_weights()["output"].T
    )


def logits(ids):
    return hidden_states(ids) @ random_weights()["output"].T
