"""Write the command that gives a result again, and gather the files that it reads."""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise

from llama_bisect.inputs.files import read_bytes
from llama_bisect.inputs.requests import as_a_recording, read_requests
from llama_bisect.inputs.shell_line import joined, steps_of
from llama_bisect.resources import Resources
from llama_bisect.results import Bisection
from llama_build import InputError
from llama_build.backends import default_backend
from llama_build.system.shells import users_shell
from llama_build.upstream import UPSTREAM
from llama_build.urls import without_secrets

_AS_GIVEN = ["convert", "pre_tokenizer", "architecture", "chat_template", "reference", "cuda_arch"]
_AS_GIVEN += ["cuda_version", "serve", "timeout", "full", "lean", "trust_remote_code"]
# Only what these name is published. Another flag's file may hold a key.
_OF_A_TEXT = re.compile(
    r"-(f|sysf|jf)|--(chat|file|cases|patch|chat-template"
    r"|(grammar|chat-template|json-schema|system-prompt)-file)"
)
_MOST_INLINE = 30_000  # bytes of all files; a GitHub issue holds 65,536 characters


def _words(
    resources: Resources, task: Sequence[str], inputs: Sequence[str], repo: str
) -> list[str]:
    settings, words = resources.settings, ["llama-bisect", *task]
    values = {
        "repo": repo,
        "model": settings.model and without_secrets(str(settings.model)),
        "backend": None if settings.backend == "cpu" == default_backend() else settings.backend,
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
    return [*words, *inputs]


def _named(words: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Each word that may name a file, in our own command or in a line, with the one before it."""
    for flag, word in pairwise(words):
        yield flag, word
        for step in () if flag == "--text" else steps_of(joined(word)):
            for inner, value in pairwise(["", *(it.text for it in step.words)]):
                if (
                    step.name == "curl"
                    and value.startswith("@")
                    and re.match("-d|--data|--json", inner)
                ):
                    yield "--file", value[1:]
                else:
                    yield inner if step.name.startswith("llama") else "", value


def _files(words: Sequence[str], written: Mapping[str, bytes]) -> dict[str, bytes | None]:
    files: dict[str, bytes | None] = dict(written)
    for flag, name in _named(words):
        path = os.path.expanduser(name)
        if flag in ("--text", "--match", "-p", "--prompt") or files.get(name) or "\0" in name:
            continue
        if os.path.isfile(path) or (flag == "--repo" and os.path.isdir(path)):
            files[name] = None
        with contextlib.suppress(InputError):
            if flag == "--request":
                files[name] = as_a_recording(read_requests(path))
            elif name in files and _OF_A_TEXT.fullmatch(flag):
                files[name] = read_bytes(path, _MOST_INLINE)
    room = _MOST_INLINE
    for name, data in files.items():
        fits = data is not None and len(data) <= room and b"\0" not in data
        files[name], room = (data, room - len(data or b"")) if fits else (None, room)
    return files


def add_command(
    result: Bisection,
    resources: Resources,
    task: Sequence[str],
    inputs: Sequence[str],
    written: Mapping[str, bytes] = {},
) -> None:
    """`written` has the contents of files that the command names, and that need not exist."""
    own = public = _words(resources, task, inputs, resources.source.name)
    links = [end.revision.link for end in result.endpoints if end.revision]
    if all(link.startswith(f"{UPSTREAM}/commit/") for link in links) and os.path.isdir(
        resources.source.name
    ):
        public = _words(resources, task, inputs, UPSTREAM)
    result.command, result.public_command = map(users_shell().command, (own, public))
    result.files = _files(public, written)
