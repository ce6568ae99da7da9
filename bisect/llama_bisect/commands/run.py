"""Find the commit that changed a behaviour."""

from llama_bisect.command_line import command_line
from llama_bisect.costs import Costs
from llama_bisect.engine.pipeline import answer
from llama_bisect.engine.regression import Regression
from llama_bisect.lab import Lab
from llama_bisect.resources import Cases
from llama_bisect.results import Bisection, short
from llama_build import InputError


def run(
    lab: Lab, good: str, bad: str, cases: Cases = (), *, explain: bool = False, budget: int = 30
) -> Bisection:
    """Find where `bad` stopped behaving like `good`; if `good` is the newer one, find the fix.

    `explain` shrinks the input, and narrows the culprit's diff in at most `budget` trials.
    """
    costs = Costs(lab)
    given = lab.resources.complete(cases)
    lab.oracle.check_cases(given)
    good, bad = lab.source.resolve(good), lab.source.resolve(bad)
    if good == bad:
        raise InputError(f"--good and --bad are the same revision, {short(good)}")
    base = lab.source.merge_base(good, bad)
    lab.prepare(ends=[good, bad, base])
    expected = lab.resources.expected(given)
    result = answer(
        Regression(lab.observer, (good, bad), base, given, expected, budget if explain else None)
    )
    result.model, result.converted = str(lab.model or lab.convert or ""), bool(lab.convert)
    result.backend = lab.backend
    result.command = command_line(lab, ["run", "--good", good, "--bad", bad], result.cases[0])
    return costs.add_to(result, (column.probe for column in result.endpoints))
