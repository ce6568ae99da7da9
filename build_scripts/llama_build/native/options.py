"""What to build, and what was built."""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from llama_build import upstream
from llama_build.system import files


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
        places = [self.prefix / name for name in files.LIBRARIES]
        return next(filter(Path.exists, places), places[0])

    @property
    def program_folders(self) -> list[Path]:
        return [self.prefix / name for name in files.PROGRAM_FOLDERS]

    def program(self, name: str) -> Path | None:
        """A program by its current name, whatever it is called here."""
        for spelling in (name, *upstream.targets_of(name)):
            for folder in self.program_folders:
                if (path := folder / (spelling + files.PROGRAM_SUFFIX)).is_file():
                    return path
        return None

    def environment(self, first_on_path: Sequence[Path] = ()) -> dict[str, str]:
        """Variables under which its programs and libraries win over any of the user's."""
        programs = [*first_on_path, *self.program_folders]
        return {**files.search_paths(programs, [self.library.parent]), "GGML_NO_BACKTRACE": "1"}

    @property
    def log(self) -> Path:
        return self.prefix / "build.log"
