"""A fault for each stage of `diagnose`, planted in the oldest tree whose server has them all."""

from support.repos import Repo

ERA = "0.3.8"
_INIT = "struct common_init_result common_init_from_params(common_params & params) {\n"
_DECODE = "    const int ret = llama_decode_impl(*ctx, batch);\n"


def _at_the_start(code):
    return "common/common.cpp", _INIT, f"{_INIT}    {code}\n"


def _before_decoding(code):
    return "src/llama.cpp", _DECODE, f"    {code}\n{_DECODE}"


def _waiting(microseconds):
    return f"for (const auto end = ggml_time_us() + {microseconds}; ggml_time_us() < end;) {{}}"


_TURN = 'ss << "<|im_start|>" << message->role << "\\n" << message->content << "<|im_end|>\\n";'
_CONTENT = 'msg.role = "assistant";\n    msg.content = input;\n    return msg;'
FAULTS = {
    "start": _at_the_start("GGML_ASSERT(params.n_parallel < 2);"),
    "settings": _at_the_start("params.sampling.penalty_repeat = 1.5f;"),
    "vocabulary": ("src/llama-vocab.cpp", "return pimpl->is_eog(id);", "return id < 0;"),
    "prompt": ("src/llama-chat.cpp", _TURN, f"if (message->role[0] != 's') {_TURN}"),
    "tokens": ("src/llama-vocab.cpp", "  text = ' ';", "  text.clear();"),
    "computation": ("ggml/src/ggml-cpu/ggml-cpu.c", "s = s*scale; //", "s = s*scale*1.05f; //"),
    "sampling": (
        "src/llama-sampling.cpp",
        "data[0].logit + logf(ctx->p);",
        "data[0].logit + logf(4*ctx->p);",
    ),
    "reply": (
        "common/chat.cpp",
        _CONTENT,
        _CONTENT.replace("input", "input.substr(!input.empty())"),
    ),
    "speed": _before_decoding(f"if (batch.n_tokens == 1) {_waiting(4000)}"),
    "memory": _at_the_start(
        "static char * volatile it; memset(it = new char[1 << 28], 1, 1 << 28);"
    ),
    "overlap": _before_decoding(
        "GGML_ASSERT(!batch.seq_id || batch.seq_id[0][0] == batch.seq_id[batch.n_tokens - 1][0]);"
    ),
}


def planted(path):
    """The tag `good`, and for each fault a branch and the tag NAME-fault.

    Each step of the model takes two milliseconds, so that two streams have the time to overlap.
    """
    repo = Repo(path, ERA)
    repo.commit("Take a model's time", _before_decoding(_waiting(2000)))
    repo.git("tag", "good")
    repo.notes(2)
    repo.commit("Comment", ("src/llama-io.cpp", None, "// The end.\n"))
    repo.git("tag", "harmless")
    for name, fault in FAULTS.items():
        repo.git("checkout", "-qb", name, "harmless")
        repo.notes(1)
        repo.commit("Tidy up", fault)
        repo.git("tag", f"{name}-fault")
        repo.notes(2)
    return repo
