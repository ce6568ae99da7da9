"""What a stranger's line may do. It runs with no shell, and only with flags that are known here.

No flag in these lists writes a file, opens a socket, starts a program or fetches anything. Upstream
adds flags every week, some of which do, so a flag that is not listed is never passed on.
"""

import re
import shlex
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

from llama_bisect.inputs.program_line import SAMPLING
from llama_build import InputError
from llama_build.system.shells import users_shell

PROGRAMS = (
    *("llama-server", "llama-cli", "llama-completion", "llama-mtmd-cli", "llama-bench"),
    *("llama-batched-bench", "llama-perplexity", "llama-embedding", "llama-tokenize"),
)
_READS_A_FILE = re.compile(
    r"-(m|md|mm|f|sysf|jf)|--(model(-draft)?|spec-draft-model|mmproj|lora|control-vector|file|image"
    r"|audio|(system-prompt|grammar|json-schema|chat-template)-file)"
)
_HARMLESS = re.compile(
    r"""-(t|tb|c|n|b|ub|fa|e|kvo|nkvo|nr|ctk|ctv|ctkd|ctvd|dt|np|cb|nocb|dio|ndio|dev|devd|ot|otd|cmoe
        |ncmoe|ngl|ngld|sm|ts|mg|fit|fitt|fitc|lm|v|lv|ctxcp|cpent|cram|kvu|no-kvu|r|sp|a|rea|sps|p|sys
        |cnv|no-cnv|st|cd|td|d|pg|mmp|npp|ntg|npl|pps|embd|nopo)
    |--(no-)?(threads(-batch|-draft|-http)?|ctx-size(-draft)?|(n-)?predict|u?batch-size|keep|swa-full
        |flash-attn|perf|escape|rope-(scaling|scale|freq-base|freq-scale)|yarn-[a-z-]+|kv-offload|repack
        |cache-type-[kv](-draft)?|defrag-thold|parallel|cont-batching|mlock|mmap|direct-io|load-mode|numa
        |device(-draft)?|override-tensor(-draft)?|override-kv|(n-)?cpu-(moe|ffn)(-draft)?|op-offload
        |(n-)?gpu-layers(-draft)?|split-mode|tensor-split|main-gpu|fit(-target|-ctx)?|check-tensors
        |verbose(-prompt)?|verbosity|offline|(ctx|swa)-checkpoints|checkpoint-(every-n-tokens|min-step)
        |cache-(ram|reuse|prompt|idle-slots)|kv-unified(-per-slot)?|context-shift|reverse-prompt|special
        |warmup|spm-infill|pooling|attention|embeddings?|rerank(ing)?|embd-normalize|alias|metrics|jinja
        |mmproj-offload|image-(min|max)-tokens|reasoning(-format|-budget(-message)?|-effort|-preserve)?
        |chat-template(-kwargs)?|skip-chat-parsing|prefill-assistant|slot-prompt-similarity|prompt
        |system-prompt|conversation|single-turn|display-prompt|chunks|ids|n-(prompt|gen|depth)|repetitions
        |draft(-max|-min|-n|-n-min|-p-min)?|spec-type|spec-draft-(n-max|n-min|p-min|p-split|ngl|type-[kv])
        |spec-ngram-[a-z0-9-]+|poll)
    |--no-(host|mmproj|webui|ui|slots|bos)""",
    re.VERBOSE,
)
_VARIABLE = re.compile(
    r"(GGML|LLAMA)_(?!ARG_)\w*(DISABLE|_NO_|FORCE|ENABLE_UNIFIED_MEMORY|SET_ROWS)\w*=\d+"
    r"|(CUDA|HIP|ROCR|GGML_VK)_VISIBLE_DEVICES=[\d,-]+|HSA_OVERRIDE_GFX_VERSION=[\d.]+",
    re.ASCII,
)
_LIKE_A_FLAG = re.compile(r"-(?![\d.]).*", re.DOTALL)


def reads_a_file(flag: str) -> bool:
    return bool(_READS_A_FILE.fullmatch(flag))


def is_harmless(flag: str, value: str = "") -> bool:
    """The chat takes a prompt such as `/read FILE` for a command."""
    if _LIKE_A_FLAG.fullmatch(value) or "\0" in value or value.lstrip().startswith("/"):
        return False
    return not reads_a_file(flag) and bool(_HARMLESS.fullmatch(flag) or SAMPLING.fullmatch(flag))


def is_a_harmless_variable(assignment: str) -> bool:
    return bool(_VARIABLE.fullmatch(assignment))


@dataclass(frozen=True)
class Confinement:
    files: frozenset[str]
    """Those that the user has agreed to, and our own."""

    def arguments(self, line: str, env: Mapping[str, str]) -> list[str]:
        """Check a line for the last time, after all that we did to it, and give it as it is run."""
        program, *words = shlex.split(line)
        if program not in PROGRAMS:
            raise InputError(f"a report may not run {program}")
        for flag, following in pairwise([*words, ""]):
            is_ours = flag == "--port" or (flag, following) == ("--host", "127.0.0.1")
            is_agreed = reads_a_file(flag) and following in self.files
            value = "" if _LIKE_A_FLAG.fullmatch(following) else following
            if _LIKE_A_FLAG.fullmatch(flag) and not (
                is_ours or is_agreed or is_harmless(flag, value)
            ):
                raise InputError(f"a report may not pass {flag} {following}")
        return [shutil.which(program, path=env["PATH"]) or program, *words]


def arguments_for(
    line: str, env: Mapping[str, str], confinement: Confinement | None
) -> Sequence[str] | str:
    """What runs a line: the user's shell for their own, and else the program itself."""
    return confinement.arguments(line, env) if confinement else users_shell().running(line)
