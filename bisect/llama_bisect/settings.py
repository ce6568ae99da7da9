"""What a user can set. The fields are the command's options of the same names."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path

from llama_bisect.inputs.command import Command
from llama_bisect.inputs.confinement import Confinement
from llama_bisect.inputs.flags import by_the_headers_names
from llama_bisect.inputs.random_model import is_random
from llama_bisect.inputs.server_flags import ServerFlags
from llama_bisect.inputs.settings import Value
from llama_build import InputError, Source
from llama_build.backends import default_backend


class _Unchosen(str):
    """A default, which gives way to what a folder holds or the name of an archive says."""


_USUAL_BACKEND = _Unchosen(default_backend())


@dataclass(kw_only=True)
class Settings:
    repo: str | Path | Source | None = None
    model: str | Path | None = None
    convert: str | Path | None = None
    pre_tokenizer: str | None = None
    architecture: str | None = None
    keep: str | Path | None = None
    reference: str | Path | None = None
    command: Command | None = None
    watch: str | Sequence[str] = "tokens"
    chat_template: str | Path | None = None
    serve: str | None = None
    """For `watch="template"`: the line of a server, or only its flags."""
    tolerance: float | None = None
    params: Mapping[str, Value] = field(default_factory=dict)
    workloads: str | Sequence[str] = ()
    add_special: bool = True
    parse_special: bool = True
    overrides: Mapping[str, Value] = field(default_factory=dict)
    patches: Sequence[str | Path] = ()
    backend: str = _USUAL_BACKEND
    cuda_arch: str | None = None
    cuda_version: int | None = None
    defines: Mapping[str, str] = field(default_factory=dict)
    full: bool = False
    lean: bool = False
    jobs: int | None = None
    timeout: float | None = None
    trust_remote_code: bool = False
    converter_python: str | Path | None = None
    cache: str | Path | None = None
    scheduler: str | None = None
    confinement: Confinement | None = field(default=None, repr=False)
    """`diagnose` sets it for the line of a report."""

    @property
    def chosen_backend(self) -> str:
        """Empty unless the user has named one."""
        return "" if isinstance(self.backend, _Unchosen) else self.backend

    def snapshot(self) -> "Settings":
        """A copy that no later change reaches. Raises `InputError` for senseless settings."""
        if self.model and self.convert:
            raise InputError("give --model or --convert, not both")
        if (self.pre_tokenizer or self.architecture or self.keep) and not self.convert:
            raise InputError("--pre-tokenizer, --architecture and --keep go with --convert")
        if self.full and self.lean:
            raise InputError("give --full or --lean, not both")
        for name, number in (("timeout", self.timeout or 0), ("tolerance", self.tolerance or 0)):
            if not isinstance(number, int | float) or not 0 <= number < math.inf:
                raise InputError(f"--{name} takes a number from 0 up, not {number!r}")
        copy = Settings(**{item.name: getattr(self, item.name) for item in fields(Settings)})
        copy.backend = self.chosen_backend or default_backend()
        copy.overrides, copy.defines = dict(self.overrides), dict(self.defines)
        server = ServerFlags.parse(self.serve)
        copy.model = self.model or (None if self.convert else server.model or None)
        copy.chat_template = self.chat_template or server.template_file or None
        copy.params = by_the_headers_names(self.params.items())
        copy.watch = (self.watch,) if isinstance(self.watch, str) else (*self.watch,)
        if is_random(self.model) and copy.watch == ("tokens",):  # it has no tokens worth watching
            copy.watch = ("output",)
        named = (self.workloads,) if isinstance(self.workloads, str) else self.workloads
        copy.workloads = tuple(name for each in named for name in each.split(","))
        copy.patches = (self.patches,) if isinstance(self.patches, str | Path) else (*self.patches,)
        return copy
