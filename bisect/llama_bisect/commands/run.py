"""Find the commit that changed a behaviour."""

from collections.abc import Sequence

from llama_bisect.command_line import command_line
from llama_bisect.costs import Costs
from llama_bisect.engine.pipeline import answer
from llama_bisect.engine.regression import Regression
from llama_bisect.lab import Lab
from llama_bisect.resources import Cases
from llama_bisect.results import Bisection, short
from llama_bisect.stages import search_in_two_stages
from llama_bisect.subjects import split_range
from llama_build import InputError


def run(
    lab: Lab,
    good: str,
    bad: str,
    cases: Cases = (),
    *,
    explain: bool = False,
    budget: int = 30,
    prebuilt: bool = False,
) -> Bisection:
    """Find where `bad` stopped behaving like `good`; if `good` is the newer one, find the fix.

    `explain` shrinks the input, and narrows the culprit's diff in at most `budget` trials.
    `prebuilt` first narrows the range on upstream's binaries.
    """
    good, bad, backend = split_range(lab, good, bad)
    with lab.changed(backend=backend):
        costs = Costs(lab)
        given = lab.resources.complete(cases)
        lab.oracle.check_cases(given)
        good, bad = lab.source.resolve(good), lab.source.resolve(bad)
        if good == bad:
            raise InputError(f"--good and --bad are the same revision, {short(good)}")

        def search(good: str, bad: str, hints: Sequence[str] = (), last: bool = True) -> Bisection:
            base = lab.source.merge_base(good, bad)
            lab.prepare(ends=[good, bad, base])
            expected, trials = lab.resources.expected(given), budget if explain and last else None
            return answer(
                Regression(lab.observer, (good, bad), base, given, expected, trials, hints)
            )

        result = search_in_two_stages(lab, good, bad, search) if prebuilt else search(good, bad)
        result.model, result.converted = str(lab.model or lab.convert or ""), bool(lab.convert)
        result.backend = backend
        words = ["run", "--good", good, "--bad", bad, *(["--prebuilt"] if prebuilt else [])]
        result.command = command_line(lab, words, result.cases[0])
        result.upstream_command = lab.oracle.upstream_command(result.cases[0])
        return costs.add_to(result, (column.probe for column in result.endpoints))
