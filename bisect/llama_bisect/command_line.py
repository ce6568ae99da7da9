"""Write the command that gives a result again."""

import os
from collections.abc import Sequence

from llama_bisect.inputs.cases import Case
from llama_bisect.lab import Lab
from llama_bisect.quoting import shell_command

_INLINE = 2000  # bytes of text, or ids, that still make a readable argument


def _inputs(case: Case) -> list[str]:
    words = ["--no-add-special"] * (not case.add_special) + ["--no-parse-special"] * (
        not case.parse_special
    )
    inline = len(case.text) <= _INLINE and b"\0" not in case.text
    words += (
        ["--text", os.fsdecode(case.text)] if inline else case.origin or ["--file", "PROMPT_FILE"]
    )
    if case.ids is not None and "--cases" not in words[-2:-1] and len(case.ids) <= _INLINE:
        words += ["--expect", str(list(case.ids)).replace(" ", "")]
    return words


def command_line(lab: Lab, task: Sequence[str], case: Case) -> str:
    values = {
        "--repo": lab.source.name,
        "--model": lab.model,
        "--convert": lab.convert,
        "--reference": lab.reference,
        "--exec": lab.command and lab.command.line,
        "--match": lab.command and lab.command.match,
        "--backend": lab.backend != "cpu" and lab.backend,
        "--cuda-arch": lab.cuda_arch,
        "--timeout": lab.timeout,
    }
    switches = {
        "--full": lab.full,
        "--trust-remote-code": lab.trust_remote_code,
        "--exit-code": lab.command and lab.command.exit_code,
    }
    pairs = [(option, str(value)) for option, value in values.items() if value]
    pairs += [("--target", name) for name in (lab.command.targets if lab.command else ())]
    pairs += [("--patch", str(path)) for path in lab.patches]
    pairs += [("-D", f"{key}={value}") for key, value in lab.defines.items()]
    pairs += [
        ("--override", f"{key}={type(value).__name__}:{value}")
        for key, value in lab.overrides.items()
    ]
    words = ["llama-bisect", *task, *(word for pair in pairs for word in pair)]
    words += [switch for switch, on in switches.items() if on]
    return shell_command(words if lab.command else words + _inputs(case))
