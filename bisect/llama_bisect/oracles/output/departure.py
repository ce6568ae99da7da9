"""Find the first tensor in which a commit's error shows."""

import logging
from dataclasses import replace
from pathlib import Path

from llama_bisect.observations import Departure, Observation, TensorError
from llama_bisect.oracles.output import traces
from llama_bisect.oracles.output.rounding import noise_between
from llama_bisect.oracles.output.running import Run, Runs
from llama_bisect.oracles.output.tasks import Noise, Trace

logger = logging.getLogger(__name__)

# A run has a thousand tensors, so one must stand further above rounding than the output must.
_MARGIN = 3
_FUSED = (
    "the fault does not show when each operation runs alone, so it may be in a fused one; only"
    " whole layers were compared"
)
_WITHIN_ROUNDING = "no tensor's error stands out from rounding; this is the first to differ at all"


class _NoTrace(Exception):
    pass


def find_departure(runs: Runs, before: Run, after: Run, path: str, is_exact: bool) -> Departure:
    """`is_exact` counts any difference, and not only one above rounding."""
    logger.info("Comparing the tensors of both sides")
    script = before.answer.script
    noise = noise_between(before.build.backend, after.build.backend)

    def trace(run: Run, only_layers: bool, noise: Noise | None = None) -> Path:
        task = replace(run.task, script=script, trace=Trace(path, only_layers), noise=noise)
        traced = runs.run(run.build, run.model, task)
        if isinstance(traced, Observation):
            raise _NoTrace(traced.detail or traced.summary)
        return traced.numbers.folder

    def errors(only_layers: bool) -> list[TensorError]:
        sides = trace(before, only_layers), trace(after, only_layers)
        return traces.errors(*sides, trace(before, only_layers, noise), least=noise.with_floats)

    try:
        every = errors(only_layers=False)
        margin = 0 if is_exact else _MARGIN
        return (
            _first_above(every, margin, path)
            or _first_above(errors(only_layers=True), margin, path, _FUSED)
            or _first_above(every, 0, path, _WITHIN_ROUNDING)
            or Departure(None, path, remark="all that both sides have in common are equal")
        )
    except _NoTrace as reason:
        return Departure(None, path, remark=str(reason))


def _first_above(
    errors: list[TensorError], margin: float, path: str, remark: str = ""
) -> Departure | None:
    first = next((tensor for tensor in errors if tensor.error > margin * tensor.rounding), None)
    layers = {tensor.layer: tensor for tensor in errors if tensor.layer is not None}
    return Departure(first, path, tuple(layers.values()), remark) if first else None
