"""Whether a revision agrees with itself, which takes no good revision to tell.

A sequence that was batched with others, reused or restored must give what the same ids give when
they run fresh and alone.
"""

from dataclasses import replace

from llama_bisect.inputs.cases import Case
from llama_bisect.observations import Departure, Observation, Outcome
from llama_bisect.oracles.base import Description
from llama_bisect.oracles.output.oracle import OutputOracle
from llama_bisect.oracles.output.running import Run
from llama_bisect.oracles.output.workloads import SHORT


class ConsistencyOracle(OutputOracle):
    checks_itself = True

    def _judged(self, case: Case, baseline: Run, run: Run, is_repeat: bool) -> Observation:
        other = "in one batch" if case.workload == SHORT else "fresh and alone"
        if not (divergence := run.answer.inconsistency):
            return Observation(Outcome.OK, summary=f"identical to the same ids run {other}")
        allowance, _ = self._allowance(run, run)
        words = (
            f"divergence {divergence:.2g} from the same ids run {other},"
            f" where the allowance is {allowance:.2g}"
        )
        if divergence <= allowance:
            return Observation(Outcome.OK, summary=words)
        return Observation(Outcome.INCONSISTENT, detail=words)

    def describe(self, reached: frozenset[str] | None) -> Description:
        usual = super().describe(reached)
        return replace(
            usual,
            topic="consistency",
            watched="that the model's output agrees, within its rounding, with that of the same"
            " ids run fresh and alone",
            unwatched=["a fault that is the same in a fresh run", *usual.unwatched],
            advice="with a good revision, --watch output sees far smaller faults",
            only_failures=True,
        )

    def departure(self, before: Observation, after: Observation) -> Departure | None:
        return None
