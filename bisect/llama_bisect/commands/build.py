"""Make or download a full build for the user."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from llama_bisect.commands.subjects import Subject
from llama_bisect.lab import Lab
from llama_bisect.observations import Needs
from llama_build import Build, InputError
from llama_build.install import install


def build(
    lab: Lab, revision: str, *, targets: Sequence[str] = (), prefix: str | Path | None = None
) -> Build:
    """Build the library and the programs in `targets`; with `prefix`, copy them there.

    Raises `Untestable` if the revision does not build.
    """
    subject = Subject.parse(lab, revision)
    destination = Path(prefix).absolute() if prefix else None
    if destination:
        try:
            destination.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"cannot install into {prefix}: {error.strerror}") from error
    provider = lab.resources.provider.local
    job, needs = subject.job(), Needs(programs=targets)
    built = provider.build(job, needs, provider.levels(job.backend)[-1])
    if not destination:
        return built
    install(built, destination)
    return replace(built, prefix=destination, library_folders=None)
