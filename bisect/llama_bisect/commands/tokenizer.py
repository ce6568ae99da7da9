"""Open a model's tokenizer in this process, with a library that is fetched or built for it."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from llama_bindings import Tokenizer
from llama_bindings.loading import Overrides
from llama_bisect.commands.build import build
from llama_bisect.commands.subjects import Subject
from llama_bisect.commands.work import Work
from llama_bisect.lab import Lab
from llama_bisect.observations import Outcome
from llama_build import Untestable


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
        [trial] = (
            work.prepare([job]).observe(job).results
        )  # in a child, since a crash here would end us
        if trial.outcome in (Outcome.CRASH, Outcome.TIMEOUT, Outcome.UNTESTABLE):
            raise Untestable(f"{revision} cannot open {lab.resources.model_name} ({trial.summary})")
        return Tokenizer(file.path, library, overrides=overrides)
