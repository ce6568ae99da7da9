"""Measure a model's own rounding.

That is how far its output moves when every matrix product is off by as much as an honest kernel
may be. Between CPUs that is half precision's last bit. Quantised weights need no more there: the
CPU quantises their activations, which any disturbance sets off anew.
"""

from dataclasses import replace

from llama_bisect.observations import Observation, Outcome
from llama_bisect.oracles.output.logits import MARGIN, divergences
from llama_bisect.oracles.output.running import Run, Runs
from llama_bisect.oracles.output.tasks import Noise
from llama_build import HostError

_CPU = Noise(2**-11, 2**-11)
_CPU_TO_GPU = Noise(2**-7, 2**-7)  # GPUs sum in half precision, or multiply in bf16
_GPU = Noise(2**-7, 2**-6)  # and the baseline's may not quantise activations, while others do
_LEAST_WITHOUT_NOISE = 0.005  # what `_CPU` does to SmolLM2-135M's logits
_EXACT_CACHES = ("f32", "f16", "bf16")
_MOST_BY_ROTATION = 4  # a fault can magnify a revision's own rounding without limit


class UnknownRounding(HostError):
    """The baseline does not survive the noise."""


def noise_between(baseline: str, other: str) -> Noise:
    """The error that one backend may have against another."""
    if baseline != "cpu":
        return _GPU
    return _CPU if other == "cpu" else _CPU_TO_GPU


def rounding_between(runs: Runs, baseline: Run, run: Run, rope_base: float) -> float:
    """That of the baseline, unless a quantised cache accounts for more.

    Newer builds rotate such a cache, which rounds it anew, and about half as much.
    """
    backend = run.build.backend
    rounding = _measure(runs, baseline, backend, rope_base)
    is_beyond = max(divergences(baseline.numbers, run.numbers).values()) > MARGIN * rounding
    if not is_beyond or not _quantised_caches(run):
        return rounding
    least, most = sorted(_effect_of_its_cache(runs, side) for side in (baseline, run))
    shared = max(rounding, least)
    own = max(most, _measure(runs, run, backend, rope_base))
    return max(shared, min(own, _MOST_BY_ROTATION * shared))


def _quantised_caches(run: Run) -> list[str]:
    types = {name: str(run.task.params.get(name, "f16")) for name in ("type_k", "type_v")}
    return [name for name, kind in types.items() if not kind.lower().endswith(_EXACT_CACHES)]


def _effect_of_its_cache(runs: Runs, run: Run) -> float:
    """How far its output is from that with a cache in half precision."""
    if not (names := _quantised_caches(run)):
        return 0
    params = run.task.params | dict.fromkeys(names, "f16")
    exact = runs.run(
        run.build, run.model, replace(run.task, script=run.answer.script, params=params)
    )
    if isinstance(exact, Observation) or exact.answer.not_finite:
        return 0
    return max(divergences(exact.numbers, run.numbers).values())


def _measure(runs: Runs, baseline: Run, backend: str, rope_base: float) -> float:
    """Only the first call runs the model: later ones find that run in the cache."""
    noise, least = noise_between(baseline.build.backend, backend), 0.0
    task = replace(baseline.task, script=baseline.answer.script, checks_itself=False)
    run = runs.run(baseline.build, baseline.model, replace(task, noise=noise))
    if isinstance(run, Observation) and run.outcome == Outcome.UNSUPPORTED:  # it has no hook
        run = runs.run(baseline.build, baseline.model, replace(task, rope_base=rope_base))
        least = _LEAST_WITHOUT_NOISE * noise.with_quantised / _CPU.with_quantised
    if isinstance(run, Observation) or run.answer.not_finite:
        cause = run.summary if isinstance(run, Observation) else "NaN"
        raise UnknownRounding(
            f"cannot measure the model's own rounding ({cause}): give --tolerance"
        )
    return max(least, *divergences(baseline.numbers, run.numbers).values())
