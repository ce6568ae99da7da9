"""One observation to be made, and what it asks of a build. Both are plain data."""

from collections.abc import Sequence
from dataclasses import dataclass

from llama_bisect.inputs.cases import Case
from llama_bisect.inputs.metric import Metric
from llama_bisect.inputs.model import ModelFile
from llama_build import Patch, Tree


@dataclass(frozen=True)
class Job:
    subject: str | Tree | None
    """A resolved revision, a tree that is none (such as a graft), or None for the work tree."""
    cases: Sequence[Case] = ()
    """With their flags filled in. Empty where the oracle takes no input."""
    full: bool = False
    """Take no shortcut in building."""
    attempt: int = 0
    """Each number is a sample of its own, never answered from another's cache."""
    backend: str | None = None
    patch: Patch | None = None
    """Applied on top of the patches that every revision gets."""
    converter_from: str | None = None
    """Convert the model with this revision, and not with the subject."""
    configured_as: Tree | None = None
    """Borrow this tree's compiler flags. The result is then only a guess."""
    metric: Metric | None = None
    """Measure this of the one case. Such a run is never answered from the cache."""

    @property
    def size(self) -> int:
        """How many observations it yields."""
        return len(self.cases) or 1


@dataclass(frozen=True)
class Needs:
    """What an oracle needs for one job."""

    full: bool = False
    programs: Sequence[str] = ()
    architecture: str = "llama"
    optimise: bool = False
    """The job is so large that a faster tokenizer repays its longer build."""
    inference: bool = False
    for_a_command: bool = False
    """What it will ask of the build is unknown."""
    reached: frozenset[str] = frozenset()
    """Symbols that earlier lean builds lacked."""
    model: ModelFile | None = None
    notes: Sequence[str] = ()
