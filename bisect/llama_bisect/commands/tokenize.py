"""Show one revision's tokens."""

from dataclasses import replace

from llama_bisect.commands.compare import compare
from llama_bisect.lab import Lab
from llama_bisect.observations import Outcome
from llama_bisect.resources import Cases
from llama_bisect.results import Tokenization
from llama_build import InputError


def tokenize(lab: Lab, revision: str, cases: Cases) -> Tokenization:
    """One revision's tokens. A request that its era cannot meet is an error."""
    unjudged = [replace(case, ids=None) for case in lab.resources.complete(cases)]
    result = Tokenization(**vars(compare(lab, [revision], unjudged)))
    if all(seen.outcome == Outcome.UNSUPPORTED for seen in result.results):
        raise InputError(f"{revision}: {result.results[0].detail}")
    return result
