"""Write the command that gives a result again."""

from collections.abc import Sequence

from llama_bisect.inputs.cases import Case
from llama_bisect.lab import Lab
from llama_build.system.shells import users_shell
from llama_build.urls import without_secrets


def command_line(lab: Lab, task: Sequence[str], case: Case) -> str:
    settings = lab.resources.settings
    values = {
        "--repo": lab.source.name,
        "--model": settings.model and without_secrets(str(settings.model)),
        "--convert": settings.convert,
        "--pre-tokenizer": settings.pre_tokenizer,
        "--architecture": settings.architecture,
        "--chat-template": settings.chat_template,
        "--reference": settings.reference,
        "--backend": None if settings.backend == "cpu" else settings.backend,
        "--cuda-arch": settings.cuda_arch,
        "--timeout": settings.timeout,
    }
    switches = {"--full": settings.full, "--trust-remote-code": settings.trust_remote_code}
    words = ["llama-bisect", *task]
    for option, value in values.items():
        if value:
            words += [option, str(value)]
    for path in settings.patches:
        words += ["--patch", str(path)]
    for key, text in settings.defines.items():
        words += ["-D", f"{key}={text}"]
    for key, override in settings.overrides.items():
        words += ["--override", f"{key}={type(override).__name__}:{override}"]
    words += [switch for switch, is_on in switches.items() if is_on]
    return users_shell().command([*words, *lab.oracle.options(case)])
