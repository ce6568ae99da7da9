"""Hold every revision's output for one case against that of the first."""

import logging
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

from llama_bisect.observations import Candidate, Inference, Observation, Outcome
from llama_bisect.oracles.output import divergence
from llama_bisect.oracles.output.groups import MARGIN, Groups
from llama_bisect.oracles.output.running import Run, Runs
from llama_bisect.oracles.output.tasks import Noise
from llama_build import HostError

logger = logging.getLogger(__name__)

# The model's own rounding is how far its output moves when every matrix product is off by as much
# as an honest kernel may be. Between CPUs that is half precision's last bit. Quantised weights
# need no more there: the CPU quantises their activations, which any disturbance sets off anew.
_CPU = Noise(2**-11, 2**-11)
_CPU_TO_GPU = Noise(2**-7, 2**-7)  # GPUs sum in half precision, or multiply in bf16
_GPU = Noise(2**-7, 2**-6)  # and the baseline's may not quantise activations, while others do
_LEAST_WITHOUT_NOISE = 0.005  # what `_CPU` does to SmolLM2-135M's logits
_SHOWN_OF_VECTOR = 6


def noise_between(baseline: str, other: str) -> Noise:
    """For two backends."""
    if baseline != "cpu":
        return _GPU
    return _CPU if other == "cpu" else _CPU_TO_GPU


class Baseline:
    def __init__(self, runs: Runs, first: Run, tolerance: float | None, rope_base: float) -> None:
        self._runs, self._first = runs, first
        self._tolerance, self._rope_base = tolerance, rope_base
        self._folders: dict[str, Path] = {first.answer.bits: first.numbers}
        self._rounding = cache(self._measure_rounding)
        self._divergences = cache(self._measure_divergences)
        self.task, self.script = first.task, first.answer.script
        self.groups = Groups(self._distance, first.answer.bits, is_measured=tolerance is None)

    def judge(self, run: Run) -> Observation:
        answer, first = run.answer, self._first
        self._folders[answer.bits] = run.numbers
        rounding, allowance = None, self._tolerance
        if allowance is None:
            noise = noise_between(first.setup.build.backend, run.setup.build.backend)
            rounding = self._rounding(noise)
            allowance = MARGIN * rounding
        divergences = self._divergences(first.answer.bits, answer.bits)
        inference = Inference(
            group=self.groups.group_of(answer.bits, allowance),
            bits=answer.bits,
            divergences=tuple(zip(first.answer.paths, divergences, strict=True)),
            allowance=allowance,
            rounding=rounding,
            is_identical=answer.bits == first.answer.bits,
            steps=tuple(tuple(Candidate(*token) for token in step) for step in answer.steps),
            vector=() if run.task.to_generate else self._start_of_vector(run),
        )
        return Observation(
            Outcome.OK, answer.ids, answer.pieces, inference=inference, probe=run.key
        )

    def by_path(self, one: str, other: str) -> dict[str, float]:
        return dict(zip(self._first.answer.paths, self._divergences(one, other), strict=True))

    def _distance(self, one: str, other: str) -> float:
        return max(self._divergences(*sorted((one, other))))

    def _measure_divergences(self, one: str, other: str) -> list[float]:
        measure = divergence.of_logits if self._first.task.to_generate else divergence.of_vectors
        return [
            0.0 if one == other else measure(self._load(one, path), self._load(other, path))
            for path in self._first.answer.paths
        ]

    def _load(self, bits: str, path: str) -> divergence.Numbers:
        return np.asarray(np.load(self._folders[bits] / f"{path}.npy", mmap_mode="r"))

    def _start_of_vector(self, run: Run) -> tuple[float, ...]:
        rows = self._load(run.answer.bits, run.answer.paths[0])
        return tuple(map(float, rows[0, :_SHOWN_OF_VECTOR]))

    def _measure_rounding(self, noise: Noise) -> float:
        logger.info("Measuring the model's own rounding")
        first, least = self._first, 0.0
        task = replace(first.task, script=self.script)
        run = self._runs.run(first.setup, replace(task, noise=noise))
        if isinstance(run, Observation) and run.outcome == Outcome.UNSUPPORTED:  # it has no hook
            run = self._runs.run(first.setup, replace(task, rope_base=self._rope_base))
            least = _LEAST_WITHOUT_NOISE * noise.with_quantised / _CPU.with_quantised
        if isinstance(run, Observation) or run.answer.not_finite:
            cause = run.summary if isinstance(run, Observation) else "NaN"
            raise HostError(f"cannot measure the model's own rounding ({cause}): give --tolerance")
        self._folders[run.answer.bits] = run.numbers
        return max(least, self._distance(first.answer.bits, run.answer.bits))
