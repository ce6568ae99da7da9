"""What to build, and what was built."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path


class Level(enum.StrEnum):
    LEAN = "lean"
    """The tokenizer's units and the model's architecture, at -O0."""
    WIDE = "wide"
    """Every unit of the library, at -O0."""
    FULL = "full"
    """The ordinary Release build."""


@dataclass(frozen=True)
class BuildOptions:
    backend: str = "cpu"
    defines: Mapping[str, str] = field(default_factory=dict)
    """CMake's `-D` settings."""
    cuda_arch: str | None = None
    """As in CMAKE_CUDA_ARCHITECTURES. Default: the local GPU's."""


@dataclass(frozen=True)
class Build:
    """A folder with `lib/`, `include/`, `build.log` and, if programs were asked for, `bin/`."""

    prefix: Path
    level: Level

    @property
    def key(self) -> str:
        """Equal keys mean that all build inputs were identical."""
        return self.prefix.name

    @property
    def library(self) -> Path:
        dylib = self.prefix / "lib" / "libllama.dylib"
        return dylib if dylib.exists() else dylib.with_suffix(".so")

    @property
    def log(self) -> Path:
        return self.prefix / "build.log"
