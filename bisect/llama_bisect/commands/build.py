"""Make or download a full build for the user, to install it or to open its tokenizer."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from llama_bindings import Tokenizer
from llama_bindings.loading import Overrides
from llama_bisect.commands.subjects import Subject
from llama_bisect.commands.work import Work
from llama_bisect.lab import Lab
from llama_bisect.observations import Needs, Outcome
from llama_build import Build, InputError, Untestable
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


def tokenizer(
    model: str | Path,
    revision: str,
    *,
    repo: str | Path | None = None,
    overrides: Overrides | None = None,
    patches: Sequence[str | Path] = (),
    defines: Mapping[str, str] | None = None,
    jobs: int | None = None,
    cache: str | Path | None = None,
) -> Tokenizer:
    """The arguments mean what they do for a `Lab`. Only the first call waits for the library.

    Raises `Untestable` if the revision does not build, or crashes on loading the model.
    """
    if not isinstance(revision, str):
        raise TypeError(f"a revision is a str, such as 'b9222', not {revision!r}")
    with Lab(
        repo=repo,
        model=model,
        overrides=overrides or {},
        patches=patches,
        defines=defines or {},
        jobs=jobs,
        cache=cache,
    ) as lab:
        work = Work(lab.resources)
        job = Subject.parse(lab, revision).job(work.cases([""]))
        file, _ = lab.resources.model_for(job)  # a wrong name shows before a long build
        library = build(lab, revision).library
        # It is loaded in a child first, since a crash here would end the caller.
        [trial] = work.prepare([job]).observe(job).results
        if trial.outcome in (Outcome.CRASH, Outcome.TIMEOUT, Outcome.UNTESTABLE):
            raise Untestable(f"{revision} cannot open {lab.resources.model_name} ({trial.summary})")
        return Tokenizer(file.path, library, overrides=overrides)
