"""Edits to the tree of 0.3.38: faults, and rewrites that compute the same.

All are compiled into one library, and a file says which is on. In an edit, `$` is its size while it
is on and else 0, and `@` is the same for the layer `il`.
"""

from dataclasses import dataclass, field

from support.faults import LOAD_QUANTS

MODEL, GRAPH, CACHE = "src/models/llama.cpp", "src/llama-graph.cpp", "src/llama-kv-cache.cpp"
OPS, QUANTS = "ggml/src/ggml-cpu/ops.cpp", "ggml/src/ggml-cpu/arch/x86/quants.c"
BINARY, BASE_QUANTS = "ggml/src/ggml-cpu/binary-ops.cpp", "ggml/src/ggml-quants.c"
SWITCH = "MUTANT_FILE"
_READER = f"""#include <stdio.h>
#include <stdlib.h>
static int mutant_number = -1, mutant_layer = -1;
static float mutant_size;
__attribute__((constructor)) static void read_mutant(void) {{
    FILE * file = fopen(getenv("{SWITCH}"), "r");
    if (fscanf(file, "%d %d %f", &mutant_number, &mutant_layer, &mutant_size) != 3) abort();
    fclose(file);
}}
#define HALVED(x) GGML_CPU_FP16_TO_FP32(GGML_CPU_FP32_TO_FP16(x))
#define MUTANT(n) (mutant_number == n ? mutant_size : 0.0f)
#define MUTANT_IN(n, il) (mutant_layer < 0 || mutant_layer == il ? MUTANT(n) : 0.0f)
"""
UNFUSED = {"flash_attn": False}


@dataclass(frozen=True)
class Mutant:
    name: str
    edits: list[tuple[str, str, str]]
    params: dict[str, object] = field(default_factory=dict)
    kinds: tuple[str, ...] = ("f16", "Q8_0", "Q4_K_M")


def before(path, anchor, code):
    return path, anchor, f"if ({'@' if path != OPS else '$'}) {{ {code} }}\n{anchor}"


def after(path, anchor, code):
    return path, anchor, f"{anchor}\nif ({'@' if path != OPS else '$'}) {{ {code} }}"


def scaled(name, by="1 + @"):
    return f"{name} = ggml_scale(ctx0, {name}, {by});"


ROPED, ATTENDED = '            cb(Vcur, "Vcur", il);', '            cb(cur, "attn_out", il);'
NORMED, FED = '            cb(cur, "ffn_norm", il);', '            cb(cur, "ffn_out", il);'
SUMMED, ENDED = '        cb(ffn_inp, "ffn_inp", il);', "        cur = build_cvec(cur, il);"
GATED = "                cur = ggml_swiglu_split(ctx0, cur, tmp);"
ROPE_Q, ROPE_K = (f"{it}cur = build_rope({it}cur, inp_pos, il);" for it in "QK")
MHA = "    const bool v_trans = v->nb[1] > v->nb[2];"
NORM = "cur = ggml_rms_norm(ctx0, cur, hparams.f_norm_rms_eps)"
NORM_SCALE = "const float mean  = sum/ne00;\n                const float scale = "
SQUARES = f"sum += (ggml_float)(x[i00] * x[i00]);\n{16 * ' '}}}\n\n{16 * ' '}const float mean  ="
BASE = "hparams.rope_freq_base_train  :"
SPELT_OUT = "ggml_mul(ctx0, ggml_mul(ctx0, cur, ggml_sigmoid(ctx0, cur)), tmp)"
SWIGLU = (
    "ggml_vec_swiglu_f32(nc, (float *) ((char *) dst->data + i1*(dst->nb[1])), src0_p, src1_p);"
)
ROW = "float * y = (float *) ((char *) dst->data + i1*(dst->nb[1]));"
THETA, SCORE = "theta *= theta_scale;", "s = s*scale; // scale KQ value"
SOFTENED = "ggml_float sum = ggml_vec_soft_max_f32(ne00, dp, wp, max);"
Q8_SCALE = f"(y[ib].d));\n{LOAD_QUANTS}"
Q5_SCALE = (
    "(y[ib].d));\n\n        __m256i qx = bytes_from_nibbles_32(x[ib].qs);\n        __m256i bxhi"
)
QUANTISED = ("Q8_0", "Q4_K_M")


def fault(name, *edit, **more):
    return Mutant(name, [edit[0] if len(edit) == 1 else edit], **more)


FAULTS = [
    fault("Q is scaled", before(MODEL, ROPED, scaled("Qcur"))),
    fault("K is scaled", before(MODEL, ROPED, scaled("Kcur"))),
    fault("V is scaled", before(MODEL, ROPED, scaled("Vcur"))),
    fault("K and V are swapped", before(MODEL, ROPED, "std::swap(Kcur, Vcur);")),
    fault("RoPE's base", "src/llama-context.cpp", BASE, f"(1 + $) * {BASE}"),
    fault("K is not rotated", MODEL, ROPE_K, f"if (!@) {ROPE_K}"),
    fault("Q is rotated twice", after(MODEL, ROPE_Q, ROPE_Q)),
    fault("attention's scale", before(GRAPH, MHA, "kq_scale *= 1 + @;")),
    fault("unfused attention's scale", before(GRAPH, MHA, "kq_scale *= 1 + @;"), params=UNFUSED),
    fault("attention's result is scaled", before(MODEL, ATTENDED, scaled("cur"))),
    fault("the residual is scaled", before(MODEL, ATTENDED, scaled("inpSA"))),
    fault("the residual is dropped", before(MODEL, SUMMED, "ffn_inp = cur;")),
    fault("a norm is skipped", before(MODEL, NORMED, "cur = ffn_inp;")),
    fault(
        "a norm has another's weights",
        before(
            MODEL,
            NORMED,
            "cur = build_norm(ffn_inp, model.layers[il].attn_norm, NULL, LLM_NORM_RMS, il);",
        ),
    ),
    fault("a norm's epsilon", GRAPH, NORM, NORM.replace("eps)", "eps * (1 + 100*@))")),
    fault(
        "a norm is centred",
        GRAPH,
        "    switch (type) {\n        case LLM_NORM:  ",
        "    switch (@ ? LLM_NORM : type) {\n        case LLM_NORM:  ",
    ),
    fault("gate and up are swapped", before(GRAPH, GATED, "std::swap(cur, tmp);")),
    fault("the gate is scaled", before(GRAPH, GATED, scaled("cur"))),
    fault(
        "GELU for SiLU",
        MODEL,
        "LLM_FFN_SILU, LLM_FFN_PAR",
        "@ ? LLM_FFN_GELU : LLM_FFN_SILU, LLM_FFN_PAR",
    ),
    fault("the feed-forward's result is scaled", before(MODEL, FED, scaled("cur"))),
    fault("a layer's result is scaled", before(MODEL, ENDED, scaled("cur"))),
    fault(
        "the logits are scaled",
        MODEL,
        "        res->t_logits = cur;",
        f"if ($) {scaled('cur', '1 + $')}\n        res->t_logits = cur;",
    ),
    fault("the mask shows the next token", CACHE, "if (p0 > p1) {", "if (p0 > p1 + ($ > 0)) {"),
    fault("the mask hides far tokens", CACHE, "if (p0 > p1", "if (($ && p1 - p0 > 40) || p0 > p1"),
    fault(
        "the norm kernel's mean",
        OPS,
        NORM_SCALE,
        NORM_SCALE.replace("sum/ne00", "(1 + $)*sum/ne00"),
    ),
    fault("the norm kernel skips a value", OPS, SQUARES, f"if (i00 || !$) {SQUARES}"),
    fault(
        "the fused norm kernel's scale",
        OPS,
        "y[i00] = x[i00] * scale * w[i00];",
        "y[i00] = (1 + $) * x[i00] * scale * w[i00];",
    ),
    fault(
        "the RoPE kernel's base",
        OPS,
        "powf(freq_base, -2.0f/n_dims)",
        "powf(freq_base * (1 + $), -2.0f/n_dims)",
    ),
    fault(
        "the RoPE kernel's sine", OPS, "sinf(theta) * mscale;", "sinf(theta) * mscale * (1 + $);"
    ),
    fault("the RoPE kernel's last pair", before(OPS, THETA, "if (i0 == 40) theta = 0;")),
    fault("the attention kernel's scale", before(OPS, SCORE, "s *= 1 + $;")),
    fault(
        "the attention kernel's sum",
        OPS,
        "S = S*ms + vs; // scale",
        "S = S*ms + vs * (1 + $); // scale",
    ),
    fault("the attention kernel skips a key", before(OPS, SCORE, "if (ic == 17) continue;")),
    fault("the softmax kernel's sum", after(OPS, SOFTENED, "sum *= 1 + $;"), params=UNFUSED),
    fault(
        "the SwiGLU kernel's scale", after(OPS, SWIGLU, f"{ROW} ggml_vec_scale_f32(nc, y, 1 + $);")
    ),
    fault("the SwiGLU kernel's last value", after(OPS, SWIGLU, f"{ROW} y[nc - 1] = 0;")),
    fault("the kernel of sums", BINARY, "return a + b;", "return a + b * (1 + $);"),
    fault(
        "the kernel of Q8_0's product",
        QUANTS,
        Q8_SCALE,
        Q8_SCALE.replace("));", ") * (1 + $));", 1),
        kinds=QUANTISED,
    ),
    fault(
        "Q8_0's last block",
        QUANTS,
        LOAD_QUANTS,
        f"if ($ && ib == nb - 1) continue;\n{LOAD_QUANTS}",
        kinds=QUANTISED,
    ),
    fault(
        "the kernel of Q5_0's product",
        QUANTS,
        Q5_SCALE,
        Q5_SCALE.replace("));", ") * (1 + $));", 1),
        kinds=("Q4_K_M",),
    ),
    fault(
        "the activations' scale",
        QUANTS,
        "const float d = maxScalar / 127.f;",
        "const float d = (1 + $) * maxScalar / 127.f;",
        kinds=QUANTISED,
    ),
    fault(
        "reading Q8_0",
        BASE_QUANTS,
        "y[i*qk + j] = x[i].qs[j]*d;",
        "y[i*qk + j] = x[i].qs[j]*d * (1 + $);",
        kinds=QUANTISED,
    ),
]

RENAME = 'ggml_format_name({0}, "other_{0}_%d", il);'
REWRITES = [
    Mutant(
        "a block's ends are renamed",
        [
            after(MODEL, SUMMED, RENAME.format("ffn_inp")),
            after(MODEL, '        cb(cur, "l_out", il);', RENAME.format("cur")),
        ],
    ),
    Mutant("a sum is commuted", [before(MODEL, SUMMED, "ffn_inp = ggml_add(ctx0, inpSA, cur);")]),
    Mutant("a copy is added", [before(MODEL, NORMED, "cur = ggml_cont(ctx0, cur);")]),
    Mutant(
        "SwiGLU is split",
        [(GRAPH, GATED, f"if (@) cur = ggml_mul(ctx0, ggml_silu(ctx0, cur), tmp); else\n{GATED}")],
    ),
    Mutant(
        "SiLU is spelt out",
        [
            (
                GRAPH,
                GATED,
                f"if (@) cur = {SPELT_OUT}; else\n{GATED}",
            )
        ],
    ),
    Mutant(
        "attention's scale moves to Q",
        [before(MODEL, ROPED, scaled("Qcur", "0.3f")), before(GRAPH, MHA, "kq_scale /= 0.3f;")],
    ),
    Mutant(
        "a scale moves from Q to K",
        [before(MODEL, ROPE_Q, scaled("Qcur", "1.1f") + scaled("Kcur", "1/1.1f"))],
    ),
    Mutant(
        "V is scaled and the result scaled back",
        [
            before(MODEL, ROPED, scaled("Vcur", "0.1f")),
            before(MODEL, ATTENDED, scaled("cur", "10.0f")),
        ],
    ),
    Mutant(
        "up is scaled and the result scaled back",
        [
            (
                GRAPH,
                '    cb(tmp, "ffn_up", il);',
                f'if (@) {scaled("tmp", "1/3.0f")}\n    cb(tmp, "ffn_up", il);',
            ),
            before(MODEL, FED, scaled("cur", "3.0f")),
        ],
    ),
    Mutant(
        "Q is cast to half precision and back",
        [
            before(
                MODEL,
                ROPED,
                "Qcur = ggml_cast(ctx0, ggml_cast(ctx0, Qcur, GGML_TYPE_F16), GGML_TYPE_F32);",
            )
        ],
    ),
    Mutant(
        "flash attention is off",
        [
            (
                GRAPH,
                "cparams.flash_attn && kq_b == nullptr;",
                "cparams.flash_attn && kq_b == nullptr && !(@ && !kv_rows);",
            )
        ],
    ),
    Mutant(
        "the norm takes one root less",
        [
            (
                OPS,
                "mean + eps);\n\n                // if you hit",
                "mean + eps) * !$ + ($ ? sqrtf(1.0f/(mean + eps)) : 0);\n\n // if you hit",
            )
        ],
    ),
    Mutant(
        "the norm sums in single precision",
        [(OPS, SQUARES, f"if ($) sum = (float) sum + x[i00] * x[i00]; else {SQUARES}")],
    ),
    Mutant(
        "RoPE's angles come from powers",
        [(OPS, THETA, f"if ($) theta = theta_base * pow(theta_scale, i0/2 + 1); else {THETA}")],
    ),
    Mutant(
        "SiLU goes through half precision",
        [
            after(
                OPS,
                SWIGLU,
                f"{ROW} for (int k = 0; k < nc; k++) y[k] = HALVED(y[k]);",
            )
        ],
    ),
    Mutant(
        "attention sums in half precision",
        [
            (
                OPS,
                "            S = S*ms + vs",
                "if ($) for (int k = 0; k < DV; k++) VKQ32[k] = HALVED(VKQ32[k]);\n S = S*ms + vs",
            )
        ],
    ),
    Mutant(
        "activations are quantised by their stored scale",
        [
            (
                QUANTS,
                "? 127.f / maxScalar : 0.0f;",
                "? ($ && d > 1e-4f ? 1/HALVED(d) : 127.f / maxScalar) : 0.0f;",
            )
        ],
        kinds=QUANTISED,
    ),
]


def all_edits():
    """Each mutant's number is its place among the faults and then the rewrites."""
    edits = []
    for number, mutant in enumerate(FAULTS + REWRITES):
        for path, old, new in mutant.edits:
            code = new.replace("$", f"MUTANT({number})").replace("@", f"MUTANT_IN({number}, il)")
            edits.append((path, old, code))
    paths = dict.fromkeys(path for path, _, _ in edits)
    return edits + [(path, "", _READER) for path in paths]
