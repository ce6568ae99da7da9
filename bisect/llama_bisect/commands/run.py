"""Find the commit that changed a behaviour."""

from collections.abc import Sequence
from dataclasses import replace

from llama_bisect.commands.command_line import command_line
from llama_bisect.commands.costs import Costs
from llama_bisect.commands.subjects import split_range
from llama_bisect.engine.regression import MOST_RUNS, Regression
from llama_bisect.engine.routes import bisect
from llama_bisect.engine.stepping_back import step_back
from llama_bisect.inputs.cases import Case
from llama_bisect.inputs.metric import Metric
from llama_bisect.lab import Lab
from llama_bisect.quoting import short
from llama_bisect.resources import Cases
from llama_bisect.results import Bisection
from llama_bisect.stages import search_in_two_stages
from llama_build import InputError


def _require_a_judge(lab: Lab, cases: Sequence[Case], metric: Metric | None) -> None:
    has_expectation = lab.reference or any(case.ids is not None for case in cases)
    if metric or not (has_expectation or lab.oracle.knows_what_is_right):
        raise InputError(
            "give --good, or say what is right with --expect, --reference, --exit-code or --crashes"
        )


def run(
    lab: Lab,
    good: str | None,
    bad: str,
    cases: Cases = (),
    *,
    explain: bool = False,
    budget: int = 30,
    prebuilt: bool = False,
    metric: str | None = None,
    repeat: int | None = None,
    max_runs: int = MOST_RUNS,
) -> Bisection:
    """Find where `bad` stopped behaving like `good`; if `good` is the newer one, find the fix.

    Without `good`, step back until a revision is right.
    `explain` shrinks the input, and narrows the culprit's diff in at most `budget` trials.
    `prebuilt` first narrows the range on upstream's binaries.
    `metric` compares a number: `time`, `memory`, `bench`, or what a regular expression captures.
    `repeat` is how often to observe a revision before believing that it is well.
    `max_runs` ends a search under noise, with a range.
    """
    for name, number in {
        "--repeat": 1 if repeat is None else repeat,
        "--max-runs": max_runs,
    }.items():
        if not isinstance(number, int) or number < 1:
            raise InputError(f"{name} takes a whole number from 1 up, not {number!r}")
    measured = None if metric is None else Metric(metric)
    named_good, bad, backend = split_range(lab, bad if good is None else good, bad)
    with lab.changed(backend=backend):
        costs = Costs(lab)
        given = lab.cases(cases)
        lab.oracle.check_cases(given)
        if measured:
            lab.oracle.check_metric(measured)
            if len(given) > 1 or lab.reference or any(case.ids is not None for case in given):
                raise InputError("--metric takes one input, and no --expect or --reference")
        if good is None:
            _require_a_judge(lab, given, measured)
            bad = lab.source.resolve(bad)
            lab.prepare(ends=[bad])
            found = step_back(lab.observer, bad, given, lab.resources.expected(given), repeat or 1)
            if isinstance(found, Bisection):
                return costs.add_to(found, (column.probe for column in found.endpoints))
            good = found
        else:
            good, bad = lab.source.resolve(named_good), lab.source.resolve(bad)
        if good == bad:
            raise InputError(f"--good and --bad are the same revision, {short(good)}")

        def search(good: str, bad: str, hints: Sequence[str] = (), last: bool = True) -> Bisection:
            base = lab.source.merge_base(good, bad)
            lab.prepare(ends=[good, bad, base])
            expected, trials = lab.resources.expected(given), budget if explain and last else None
            question = Regression(lab.observer, (good, bad), base, given, expected, trials, hints)
            return bisect(replace(question, metric=measured, repeat=repeat, most_runs=max_runs))

        result = search_in_two_stages(lab, good, bad, search) if prebuilt else search(good, bad)
        result.model, result.converted = lab.resources.model_name, bool(lab.convert)
        result.backend = backend
        words = ["run", "--good", good, "--bad", bad, *(["--prebuilt"] if prebuilt else [])]
        if metric:
            words += ["--metric", metric]
        if repeat:
            words += ["--repeat", str(repeat)]
        result.command = command_line(lab, words, result.cases[0])
        result.upstream_command = lab.oracle.upstream_command(result.cases[0])
        return costs.add_to(result, (column.probe for column in result.endpoints))
