"""Find the operation in which a commit's error begins."""

import logging

from llama_bisect.observations import Departure, Observation
from llama_bisect.oracles.output.operations.findings import FUSED
from llama_bisect.oracles.output.running import Run, Runs

logger = logging.getLogger(__name__)

_FUSED = "the fault does not show when each operation runs alone, so it is in a fused one"
_WITHIN_ROUNDING = "no tensor's error stands out from rounding; this is the first to differ at all"
_NOT_IN_A_KERNEL = (
    "the commit changes what the operation is given, so any build computes the saved one as the"
    " culprit does"
)


def find_departure(runs: Runs, before: Run, after: Run) -> Departure:
    logger.info("Comparing the operations of both sides")
    compared = runs.compare(before, after, saves=True)
    if isinstance(compared, Observation):
        return Departure(None, "", remark=compared.detail or compared.summary)
    if not (first := compared.first):
        return Departure(None, "", remark="all that both sides have in common are equal")
    remark = "" if compared.findings else _WITHIN_ROUNDING
    if first.tensor.operation == FUSED:
        remark = _FUSED
    elif first.changes and compared.saved:
        remark = _NOT_IN_A_KERNEL
    about = first.statement(), compared.saved, first.is_by_bound
    return Departure(first.tensor, first.path, compared.layers, remark, *about)
