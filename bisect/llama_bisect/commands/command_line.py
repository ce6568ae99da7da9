"""Write the command that gives a result again."""

from collections.abc import Sequence

from llama_bisect.resources import Resources
from llama_build.system.shells import users_shell
from llama_build.urls import without_secrets


def command_line(resources: Resources, task: Sequence[str], inputs: Sequence[str]) -> str:
    settings = resources.settings
    values = {
        "--repo": resources.source.name,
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
    switches = {
        "--full": settings.full,
        "--lean": settings.lean,
        "--trust-remote-code": settings.trust_remote_code,
    }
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
    for name in settings.watch if settings.watch != ("tokens",) else ():
        words += ["--watch", name]
    words += [switch for switch, is_on in switches.items() if is_on]
    return users_shell().command([*words, *inputs])
