"""Compute a saved operation on given revisions, with no model."""

from collections.abc import Sequence
from pathlib import Path

from llama_bindings import ParameterError
from llama_bisect.commands.build import build
from llama_bisect.commands.work import Work
from llama_bisect.inputs.model import ModelFile
from llama_bisect.lab import Lab
from llama_bisect.oracles import probing
from llama_bisect.oracles.output.running import REPLAYING_CHILD
from llama_bisect.results import Replay, Replayed
from llama_build import InputError

_SECONDS = 600


def replay(lab: Lab, file: str | Path, revisions: Sequence[str]) -> Replay:
    """`file` is what `--explain` has saved. Raises `Untestable` if a revision does not build."""
    from llama_bisect.oracles.output.operations.saved import Saved  # which imports numpy

    path, work, host = Path(file).absolute(), Work(lab.resources), lab.resources.host
    try:
        result = Replay(finding=Saved.read(path).finding)
    except ParameterError as error:
        raise InputError(f"cannot replay {file}: {error}") from error
    saved = ModelFile(path, "", "", is_gguf=False)
    for name in [revisions] if isinstance(revisions, str) else revisions:
        built = build(lab, name)
        lab.resources.provider.local.require_device(built)
        request = {"timeout": _SECONDS, "on_a_gpu": built.backend != "cpu"}
        with host.cache.temporary() as folder:
            [record], _ = probing.run_child(
                host, built, saved, REPLAYING_CHILD, request, folder, 60
            )
        if record[0] == "answer":
            result.revisions.append(Replayed(name, *record[2]))
        else:
            probing.blame_machine([record], path.stat().st_size)
            failure = record[2] if record[0] == "unusable" else probing.failure(record).summary
            result.revisions.append(Replayed(name, failure=failure))
    return work.finish(result, [])
