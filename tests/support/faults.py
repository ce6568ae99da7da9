"""Faults to plant in real trees, each behind a commit that only rounds otherwise."""

from support.repos import Repo

OLD, NEW = "0.2.90", "0.3.38"
_OPS = {OLD: "ggml/src/ggml.c", NEW: "ggml/src/ggml-cpu/ops.cpp"}
_GRAPH = {OLD: "src/llama.cpp", NEW: "src/models/llama.cpp"}
LOAD_QUANTS = "        __m256i qx = _mm256_loadu_si256((const __m256i *)x[ib].qs);"
_MINIMUM = "GGML_FP16_TO_FP32(x[i].dmin);\n\n        memcpy(utmp, x[i].scales, 12);"


def rounding(era):
    edit = (_OPS[era], "1.0f/sqrtf(mean + eps);", "sqrtf(1.0f/(mean + eps));")
    return [edit] * (2 if era == NEW else 1)


def rope(era):
    """The base is 10,000, and not the model's 100,000."""
    return _OPS[era], "powf(freq_base, -2.0f/n_dims)", "powf(10000.0f, -2.0f/n_dims)"


def one_layer(era, factor=4.0):
    """The scale of layer 15's attention."""
    old = "nullptr, kq_scale, il);" if era == NEW else "n_kv, 1.0f/sqrtf(float(n_embd_head)), cb"
    return _GRAPH[era], old, old.replace(", ", f", (il == 15 ? {factor}f : 1.0f)*", 1)


def kernel(era):
    """With AVX2. Q8_0 takes its last block's scale from the one before; Q4_K's minimum is short."""
    if era == OLD:
        return "ggml/src/ggml-quants.c", _MINIMUM, f"0.9f * {_MINIMUM}"
    old = f"(y[ib].d));\n{LOAD_QUANTS}"
    return "ggml/src/ggml-cpu/arch/x86/quants.c", old, old.replace("ib", "ib - (ib == nb - 1)", 1)


def kv_cache(era):
    """A lone token's key goes into the cell before its own."""
    if era == OLD:
        old = "n_embd_k_gqa))*kv_head);"
        return _GRAPH[era], old, "n_embd_k_gqa))*(kv_head - (n_tokens == 1 && kv_head > 0)));"
    old = "data[s*sinfo.size() + i] = offs + sinfo.idxs[s][i]"
    return "src/llama-kv-cache.cpp", old, f"{old} - (n_tokens == 1 && sinfo.idxs[s][i] > 0)"


def pooling(era):
    """The mean leaves the first token out."""
    if era == OLD:
        return _GRAPH[era], "+ i] = div[seq_id];", "+ i] = i ? div[seq_id] : 0;"
    return "src/llama-graph.cpp", "+ j] = div[seq_idx];", "+ j] = i + j ? div[seq_idx] : 0;"


FAULTS = {fault.__name__: fault for fault in (rope, one_layer, kernel, kv_cache, pooling)}


def rope_base(era):
    path, old = (
        "src/llama-context.cpp" if era == NEW else _GRAPH[OLD],
        "hparams.rope_freq_base_train  :",
    )
    return path, old, f"1.001f * {old}"


def attention_scale(era):
    return one_layer(era, 1.01)


def epsilon(era):
    old = "cur, hparams.f_norm_rms_eps); break;"
    return "src/llama-graph.cpp" if era == NEW else _GRAPH[OLD], old, old.replace("hp", "10 * hp")


def kernel_gain(era):
    """With AVX2, in Q8_0's product for a lone token, which the old era leaves to llamafile."""
    if era == OLD:
        old = " " * 55 + "unhalf(B[ldb * (jj + j) + l].d)"
        return "ggml/src/llamafile/sgemm.cpp", old, f"1.005f * {old}"
    path, old = kernel(era)[0], f"(y[ib].d));\n{LOAD_QUANTS}"
    return path, old, old.replace("));", ") * 1.005f);", 1)


def experts(era):
    if era == OLD:
        return _GRAPH[era], "    if (scale_w) {", "    w_scale = 1.01f;\n    if (true) {"
    old = "    if (w_scale != 0.0f && w_scale != 1.0f) {"
    return "src/llama-graph.cpp", old, f"    w_scale = 1.01f;\n{old}"


SMALL = {it.__name__: it for it in (rope_base, attention_scale, epsilon, kernel_gain, experts)}
"""The logits of a quantised model hide these."""


_CACHE = {OLD: "src/llama.cpp", NEW: "src/llama-kv-cache.cpp"}
_MASK = "if (!kv_self.cells[i].has_seq_id(seq_id) || kv_self.cells[i].pos > pos) {"


def long(era):
    """A token does not see keys that are more than 1,000 positions before it."""
    if era == OLD:
        return _CACHE[era], _MASK, _MASK.replace(") {", " || pos - kv_self.cells[i].pos > 1000) {")
    return _CACHE[era], "  if (p0 > p1) {", "  if (p0 > p1 || p1 - p0 > 1000) {"


def parallel(era):
    """The third sequence does not see its first token."""
    if era == OLD:
        hidden = "(seq_id == 2 && pos > 0 && kv_self.cells[i].pos == 0)"
        return _CACHE[era], _MASK, _MASK.replace(") {", f" || {hidden}) {{")
    return _CACHE[era], "  if (p0 > p1) {", "  if (p0 > p1 || (seq_id == 2 && p1 > 0 && p0 == 0)) {"


def reuse(era):
    """Removing a tail keeps one token too many."""
    path, old = "src/llama-context.cpp", "mem->seq_rm(seq_id, p0, p1);"
    if era == OLD:
        path, old = _CACHE[era], "llama_kv_cache_seq_rm(ctx->kv_self, seq_id, p0, p1);"
    return path, old, old.replace("p0", "p0 + (p0 > 0 && p1 < 0)")


def shift(era):
    """Keys are turned back by one position too few."""
    cell = "lctx.kv_self.cells[i].delta" if era == OLD else "cells.get_shift(i)"
    start = "= " if era == OLD else "? 0 : "
    return _CACHE[era], f"{start}{cell};", f"{start}{cell} + ({cell} < 0);"


def restore(era):
    """The keys of layer 1 are restored one cell too far."""
    if era == OLD:
        old = "kv_self.head * k_size_row, cell_count"
        return _CACHE[era], old, old.replace("kv_self.head", "(kv_self.head + (il == 1))")
    old = "io.read_tensor(k, (size_t) r.from"
    return _CACHE[era], old, old.replace("r.from", "(r.from + (il == 1))")


def window(era):
    """A sliding window is one token too long."""
    path, old = "src/llama-hparams.h", "p1 - p0 >= (int32_t) n_swa"
    if era == OLD:
        path, old = _CACHE[era], "cells[i].pos >= (int32_t)hparams.n_swa"
    return path, old, old.replace(">=", ">")


def recurrent(era):
    """After a batch, Mamba's convolution keeps the columns of one token earlier."""
    path, old = "src/models/mamba-base.cpp", "n_seq_tokens * (conv_x->nb[0])"
    if era == OLD:
        path, old = _CACHE[era], "n_seq_tokens*(conv_x->nb[0])"
    return path, old, old.replace("n_seq_tokens", "(n_seq_tokens - (n_seq_tokens > 200))")


WORKLOADS = {it.__name__: it for it in (long, parallel, reuse, shift, restore, window, recurrent)}
"""No short prompt in one sequence shows these."""
_SCALE = "1.0f/sqrtf(float(n_embd_head)), il);"
IN_OLMOE = ("src/models/olmoe.cpp", _SCALE, f"1.01f * {_SCALE}")


_DECODE = "    const int ret = llama_decode_internal(*ctx, batch);\n"


def slowdown(era):
    """A lone token takes a ninth longer, so 10% fewer are generated in a second."""
    start = "    const int64_t start = ggml_time_us();\n"
    wait = (
        "    const int64_t end = ggml_time_us() + (ggml_time_us() - start) / 9;\n"
        "    while (batch.n_tokens == 1 && ggml_time_us() < end) {}\n"
    )
    return _GRAPH[era], _DECODE, start + _DECODE + wait


def leak(era):
    """Two megabytes at each call."""
    lost = "    static char * volatile lost; memset(lost = new char[2 << 20], 1, 2 << 20);\n"
    return _GRAPH[era], _DECODE, lost + _DECODE


def crash(era):
    """In one process of five."""
    draw = (
        "    static bool doomed = ggml_time_us() % 5 == 0; if (doomed) *(volatile int *) 0 = 0;\n"
    )
    return _GRAPH[era], _DECODE, draw + _DECODE


NOISY = {fault.__name__: fault for fault in (slowdown, leak, crash)}
"""For the old era only."""


ON_A_DEVICE = "0.3.16"
"""The era of the next two functions, which edit a backend's own kernels. HIP compiles CUDA's."""
_SHADERS = "ggml/src/ggml-vulkan/vulkan-shaders"
_METAL = "ggml/src/ggml-metal/ggml-metal.metal"


def rounding_on(backend):
    """The norm takes the root of three times as much, and makes up for it."""
    path, old = {
        "cuda": ("ggml/src/ggml-cuda/norm.cu", "rsqrtf(mean + eps);"),
        "metal": (_METAL, "1.0f/sqrt(mean + args.eps);"),
        "vulkan": (f"{_SHADERS}/rms_norm.comp", "inversesqrt(mean + FLOAT_TYPE(p.param1));"),
    }["cuda" if backend == "hip" else backend]
    return path, old, old.replace("(mean", "(3.0f*(mean").replace(";", ")*1.7320508f;")


def kernel_on(backend):
    """SwiGLU's sigmoid is 5% too steep."""
    path, old = {
        "cuda": ("ggml/src/ggml-cuda/unary.cu", "return x / (1.0f + expf(-x));"),
        "metal": (_METAL, "silu = x0 / (1.0f + exp(-x0));"),
        "vulkan": (f"{_SHADERS}/swiglu.comp", "return a / (1.0f + exp(-a)) * b;"),
    }["cuda" if backend == "hip" else backend]
    return path, old, old.replace("(-", "(-1.05f*")


def planted(path, era, faults=FAULTS):
    """The tags `good` and `rounds`, and for each fault a branch and the tag NAME-fault."""
    repo = Repo(path, era)
    repo.git("tag", "good")
    repo.notes(3)
    repo.commit("Take one root less", *rounding(era))
    repo.git("tag", "rounds")
    for name in faults:
        repo.git("checkout", "-qb", name, "rounds")
        repo.notes(3)
        harmless = [("README.md", None, "Faster.\n"), ("src/unicode.cpp", None, "// The end.\n")]
        repo.commit("Make it faster", (FAULTS | SMALL | WORKLOADS | NOISY)[name](era), *harmless)
        repo.git("tag", f"{name}-fault")
        repo.notes(4)
    return repo
