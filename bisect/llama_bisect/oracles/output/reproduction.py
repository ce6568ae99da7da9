"""The command that shows a case with llama.cpp's own programs."""

from llama_bisect.inputs.cases import Case
from llama_bisect.inputs.flags import as_flags
from llama_bisect.oracles.base import as_argument
from llama_bisect.oracles.output.tasks import Task, context_size
from llama_build.system.shells import users_shell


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
    lora = {"lora": str(task.lora.path)} if task.lora else {}
    words += as_flags({"n_ctx": context_size(prompt_ids + task.to_generate), **task.params, **lora})
    overrides = dict(task.overrides)
    if not task.add_special:
        overrides["tokenizer.ggml.add_bos_token"] = False
    for key, value in overrides.items():
        text = str(value).lower() if isinstance(value, bool) else value
        words += ["--override-kv", f"{key}={type(value).__name__}:{text}"]
    return users_shell().command([*words, "--no-escape", *_prompt(case)])
