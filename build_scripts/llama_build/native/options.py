"""What to build, and what was built."""

import enum
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from llama_build import upstream
from llama_build.backends import CPU_ONLY, NO_VULKAN, default_backend
from llama_build.system import files


class Level(enum.StrEnum):
    LEAN = "lean"
    """The units and functions that its `Scope` reaches."""
    WIDE = "wide"
    """Every unit of the library."""
    FULL = "full"
    """The ordinary Release build."""
    DOWNLOADED = "downloaded"
    """A build that someone has published."""
    OWN = "own"
    """A folder of the user's."""


SHORTCUTS = (Level.LEAN, Level.WIDE)
"""The levels that may behave otherwise than a user's own build."""


def levels_on(backend: str) -> list[Level]:
    """The cheapest comes first. A wide build for a GPU would take as long as a full one."""
    shortcuts = {"cpu": SHORTCUTS, "cuda": (Level.LEAN,), "vulkan": (Level.LEAN,)}
    return [*shortcuts.get(backend, ()), Level.FULL]


SOURCES = "sources.json"


class Use(enum.Enum):
    """What a lean or wide build is for. Only the units where that spends time are optimised."""

    TOKENS = enum.auto()
    MANY_TOKENS = enum.auto()
    INFERENCE = enum.auto()


@dataclass(frozen=True)
class Scope:
    """What a lean build must be able to do."""

    use: Use
    architecture: str
    reached: frozenset[str]
    """Symbols that earlier lean builds turned out to lack."""
    is_for_a_command: bool
    """It then has all of `llama.h` to link to, and a missing backend is a trap like any other."""


@dataclass(frozen=True)
class BuildOptions:
    backend: str = "cpu"
    defines: Mapping[str, str] = field(default_factory=dict)
    """CMake's `-D` settings."""
    cuda_arch: str | None = None
    """As in CMAKE_CUDA_ARCHITECTURES. Default: the local GPU's."""


@dataclass(frozen=True)
class Build:
    """A folder with `include/`, `build.log`, programs in `bin/`, and libraries in `lib/`.

    On Windows, and in upstream's archives, the libraries are in `bin/` too.
    """

    prefix: Path
    level: Level
    backend: str = "cpu"
    library_folders: Sequence[Path] | None = None
    """For the loader's search path. By default, the library's own."""
    origin: str = ""
    """For a copy of a user's folder, that folder as they named it."""
    variables: Mapping[str, str] = field(default_factory=dict, hash=False)
    """Further ones for all that runs on it."""
    linked_to: Path | None = None
    """The prefix of another build, if this one's programs and libraries are links to its files."""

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

    @property
    def programs(self) -> list[Path]:
        """llama.cpp's own, without the libraries and other packages' programs beside them."""
        suffix = files.PROGRAM_SUFFIX
        found = [path for folder in self.program_folders for path in folder.glob(f"*{suffix}")]
        if self.level == Level.DOWNLOADED:
            return [path for path in found if upstream.is_its_program(path.name)]
        return found

    def program(self, name: str) -> Path | None:
        """A program by its current name, whatever it is called here."""
        for spelling in (name, *upstream.targets_of(name)):
            for folder in self.program_folders:
                if (path := folder / (spelling + files.PROGRAM_SUFFIX)).is_file():
                    return path
        return None

    @property
    def has_an_unhidden_gpu(self) -> bool:
        """Whether it is meant for the CPU, but has a backend that variables may not hide."""
        if self.backend != "cpu" or self.level not in (Level.DOWNLOADED, Level.OWN):
            return False
        return default_backend() == "metal" or any(self.library.parent.glob("*ggml-sycl*"))

    def environment(self, first_on_path: Sequence[Path] = ()) -> dict[str, str]:
        """Variables under which its programs and libraries win over any of the user's."""
        libraries = [self.library.parent] if self.library_folders is None else self.library_folders
        paths = files.search_paths([*first_on_path, *self.program_folders], libraries)
        variables = {**self.variables, **paths}
        if self.level in (Level.DOWNLOADED, Level.OWN) and self.backend == "cpu":
            variables |= CPU_ONLY
        elif self.level == Level.DOWNLOADED and self.backend != "vulkan":
            variables |= NO_VULKAN  # which conda-forge's CUDA builds gained on the way
        return {**variables, "GGML_NO_BACKTRACE": "1"}

    @property
    def sources(self) -> set[str] | None:
        """The files of its tree that the compiler read, where that is known."""
        path = self.prefix / SOURCES
        return set(json.loads(path.read_bytes())) if path.is_file() else None

    @property
    def log(self) -> Path:
        return self.prefix / "build.log"
