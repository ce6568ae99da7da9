"""The name of a model of random weights: `random:ARCHITECTURE[:TYPE]`, or `random:all`."""

import re
from dataclasses import dataclass

from llama_build.errors import InputError
from llama_build.upstream import ALL_ARCHITECTURES

_PREFIX = "random:"


def is_random(model: object) -> bool:
    return isinstance(model, str) and model.startswith(_PREFIX)


@dataclass(frozen=True)
class RandomModel:
    """Its files are made once the builds are known, and each case then carries its own."""

    architecture: str
    type: str
    """In lower case. Without one, the weights are f32."""
    has_changed = False

    @classmethod
    def parse(cls, name: str) -> "RandomModel":
        rest = name.removeprefix(_PREFIX).lower()
        if not (parts := re.fullmatch(r"([a-z\d][\w.-]{0,63})(?::(\w{1,20}))?", rest)):
            raise InputError(
                f"{name!r} is not of the form random:ARCHITECTURE[:TYPE], such as"
                " random:qwen3moe:Q4_K or random:all"
            )
        return cls(parts[1], "" if parts[2] in (None, "f32") else parts[2])

    @property
    def is_all(self) -> bool:
        return self.architecture == ALL_ARCHITECTURES
