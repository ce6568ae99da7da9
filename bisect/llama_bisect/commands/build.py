"""Make or download a full build for the user, to install it or to open a model in it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from llama_bindings import Tokenizer
from llama_bindings.loading import Overrides
from llama_bindings.parameters import Parameters
from llama_bisect.commands.subjects import Subject
from llama_bisect.commands.work import Work
from llama_bisect.inputs.flags import by_the_headers_names
from llama_bisect.inputs.random_model import RandomModel, is_random
from llama_bisect.lab import Lab
from llama_bisect.observations import Needs, Outcome
from llama_build import Build, InputError, Untestable
from llama_build.install import install

if TYPE_CHECKING:
    from llama_bindings import Model, Tensor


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
    if isinstance(job.subject, Build):
        built = job.subject
    else:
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
    settings: dict[str, Any] = {
        "overrides": overrides or {},
        "patches": patches,
        "defines": defines or {},
    }
    with Lab(repo=repo, model=model, jobs=jobs, cache=cache, **settings) as lab:
        return Tokenizer(*_tried(lab, revision, ""), overrides=overrides)


def model(
    name: str | Path,
    revision: str,
    *,
    repo: str | Path | None = None,
    params: Parameters | None = None,
    sequences: int = 1,
    hook: "Callable[[Tensor], object] | None" = None,
    hook_filter: "Callable[[Tensor], bool] | None" = None,
    overrides: Overrides | None = None,
    patches: Sequence[str | Path] = (),
    defines: Mapping[str, str] | None = None,
    jobs: int | None = None,
    cache: str | Path | None = None,
) -> "Model":
    """As `tokenizer`, with the weights. `params`, `sequences` and the hooks are a `Model`'s."""
    from llama_bindings import Model

    settings: dict[str, Any] = {
        "overrides": overrides or {},
        "patches": patches,
        "defines": defines or {},
    }
    trial: dict[str, Any] = {
        "watch": "output",
        "workloads": "short",
        "tolerance": 0,
        "params": {**(params or {}), "n_predict": 2},
    }
    with Lab(repo=repo, model=name, jobs=jobs, cache=cache, **settings, **trial) as lab:
        file, library = _tried(lab, revision, "a")
        subject = Subject.parse(lab, revision)
        params = {**by_the_headers_names((params or {}).items()), **subject.params}
        if subject.backend == "cpu":
            params.setdefault("n_gpu_layers", 0)
        hooks: dict[str, Any] = {"hook": hook, "hook_filter": hook_filter}
        return Model(
            file, library, overrides=overrides, params=params, sequences=sequences, **hooks
        )


def _tried(lab: Lab, revision: str, text: str) -> tuple[Path, Path]:
    """The model's file and the library. A child tries them first, since a crash ends the caller."""
    if not isinstance(revision, str):
        raise TypeError(f"a revision is a str, such as 'b9222', not {revision!r}")
    work = Work(lab.resources)
    subject = Subject.parse(lab, revision)
    if is_random(lab.model) and RandomModel.parse(str(lab.model)).is_all:
        raise InputError("random:all is many models: name one architecture")
    job = subject.job(work.with_models(work.cases([text]), [subject.job()], may_be_lean=False))
    file, _ = lab.resources.model_for(job)  # a wrong name shows before a long build
    library = build(lab, revision).library
    [trial] = work.prepare([job]).observe(job).results
    if trial.outcome in (Outcome.CRASH, Outcome.TIMEOUT, Outcome.UNTESTABLE):
        raise Untestable(f"{revision} cannot open {lab.resources.model_name} ({trial.summary})")
    return file.path, library
