"""Write the command that gives a result again."""

from collections.abc import Sequence

from llama_bisect.resources import Resources
from llama_build.system.shells import users_shell
from llama_build.urls import without_secrets

_AS_GIVEN = ["convert", "pre_tokenizer", "architecture", "chat_template", "reference", "cuda_arch"]
_AS_GIVEN += ["serve", "timeout", "full", "lean", "trust_remote_code"]


def command_line(resources: Resources, task: Sequence[str], inputs: Sequence[str]) -> str:
    settings, words = resources.settings, ["llama-bisect", *task]
    values = {
        "repo": resources.source.name,
        "model": settings.model and without_secrets(str(settings.model)),
        "backend": None if settings.backend == "cpu" else settings.backend,
        **{name: getattr(settings, name) for name in _AS_GIVEN},
    }
    for name, value in values.items():
        if value:
            option = "--" + name.replace("_", "-")
            words += [option] if value is True else [option, str(value)]
    for path in settings.patches:
        words += ["--patch", str(path)]
    for key, text in settings.defines.items():
        words += ["-D", f"{key}={text}"]
    for key, override in settings.overrides.items():
        words += ["--override", f"{key}={type(override).__name__}:{override}"]
    for name in settings.watch if settings.watch != ("tokens",) else ():
        words += ["--watch", name]
    return users_shell().command([*words, *inputs])
