"""The command that shows a case with llama.cpp's own programs."""

from llama_bisect.inputs.cases import Case
from llama_bisect.inputs.settings import Value
from llama_bisect.oracles.base import as_argument
from llama_bisect.oracles.output.tasks import Task, context_size
from llama_build.system.shells import users_shell

_OPTIONS = {
    "n_ctx": "-c",
    "n_batch": "-b",
    "n_ubatch": "-ub",
    "n_threads": "-t",
    "n_threads_batch": "-tb",
    "n_gpu_layers": "-ngl",
    "main_gpu": "-mg",
    "split_mode": "-sm",
    "type_k": "-ctk",
    "type_v": "-ctv",
    "flash_attn": "-fa",
    "flash_attn_type": "-fa",
    "pooling_type": "--pooling",
    "attention_type": "--attention",
    "rope_scaling_type": "--rope-scaling",
}
_SWITCHES = {
    ("use_mmap", "off"): "--no-mmap",
    ("use_mlock", "on"): "--mlock",
    ("use_extra_bufts", "off"): "--no-repack",
    ("offload_kqv", "off"): "-nkvo",
    ("op_offload", "off"): "--no-op-offload",
    ("swa_full", "on"): "--swa-full",
    ("kv_unified", "on"): "-kvu",
}
_WORDS = {"True": "on", "enabled": "on", "False": "off", "disabled": "off"}


def _word(value: Value) -> str:
    return _WORDS.get(str(value), str(value))


def _prompt(case: Case) -> list[str]:
    if (text := as_argument(case.text)) is not None:
        return ["-p", text]
    is_a_file = case.origin[:1] == ("--file",)
    return ["-bf", case.origin[1] if is_a_file else "PROMPT_FILE"]  # -f drops a last newline


def upstream_command(model: str, case: Case, task: Task, prompt_ids: int) -> str:
    """Parameters for which the programs have no option are left out."""
    words = ["llama-completion" if task.to_generate else "llama-embedding", "-m", model]
    if task.to_generate:
        words += ["-n", str(task.to_generate), "--temp", "0", "-no-cnv", "--special"]
    else:
        words += ["--embd-normalize", "-1"]
        if b"\n" in case.text:  # or each line would be a prompt
            words += ["--embd-separator", "<#none#>"]
    params = {"n_ctx": context_size(prompt_ids + task.to_generate), **task.params}
    for name, value in params.items():
        if name in _OPTIONS:
            words += [_OPTIONS[name], _word(value)]
        elif name.startswith(("rope_freq_", "yarn_")):
            words += ["--" + name.replace("_", "-"), _word(value)]
        elif switch := _SWITCHES.get((name, _word(value))):
            words.append(switch)
    overrides = dict(task.overrides)
    if not task.add_special:
        overrides["tokenizer.ggml.add_bos_token"] = False
    for key, value in overrides.items():
        text = str(value).lower() if isinstance(value, bool) else value
        words += ["--override-kv", f"{key}={type(value).__name__}:{text}"]
    return users_shell().command([*words, "--no-escape", *_prompt(case)])
