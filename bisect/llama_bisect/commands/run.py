"""Search a range: `run` finds the cause of a difference, and `timeline` lists every change."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from llama_bisect.commands.command_line import add_command
from llama_bisect.commands.named_ends import for_the_same_pin
from llama_bisect.commands.subjects import split_range
from llama_bisect.commands.work import Work
from llama_bisect.engine.bisection import MOST_RUNS, Question
from llama_bisect.engine.observer import Observer
from llama_bisect.engine.proof import Binaries, answer
from llama_bisect.engine.stepping_back import step_back
from llama_bisect.engine.timeline import Timeline
from llama_bisect.inputs.cases import Case, Kind
from llama_bisect.inputs.metric import Metric
from llama_bisect.inputs.random_model import is_random
from llama_bisect.lab import Lab
from llama_bisect.observations import Job
from llama_bisect.oracles.base import without_a_baseline
from llama_bisect.oracles.tokens.facts import differences
from llama_bisect.quoting import short
from llama_bisect.resources import Cases
from llama_bisect.results import Bisection, Status
from llama_bisect.search.boundaries import main_line
from llama_build import InputError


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
    for name, number in (("--repeat", 1 if repeat is None else repeat), ("--max-runs", max_runs)):
        if not isinstance(number, int) or number < 1:
            raise InputError(f"{name} takes a whole number from 1 up, not {number!r}")
    if lab.command and lab.command.ask and (explain or metric or repeat):
        raise InputError("--ask takes no --explain, --metric or --repeat: --record your requests")
    named_good, bad, named = split_range(lab, bad if good is None else good, bad)
    watch = lab.watch if good is not None else without_a_baseline(lab.snapshot().watch)
    with lab.changed(watch=watch, **named):
        work = Work(lab.resources, None if metric is None else Metric(metric))
        given, resources = work.cases(cases), lab.resources
        has_expectation = bool(lab.reference) or any(case.ids is not None for case in given)
        if metric and (len(given) > 1 or has_expectation):
            raise InputError("--metric takes one input, and no --expect or --reference")
        found = work.resolve_ends(named_good, bad)
        if settled := for_the_same_pin(found):
            return work.finish(settled, ())
        ends = found.revisions
        if is_random(lab.model):
            is_a_fix = resources.source.merge_base(*ends) != ends[0]
            jobs = [Job(end) for end in dict.fromkeys(ends[::-1] if is_a_fix else ends)]
            given = work.with_models(given, jobs, may_be_lean=True)
        question = Question(ends, given, resources.expected, repeat, max_runs)
        question = replace(question, budget=budget if explain else None)
        options = {"--metric": metric, "--repeat": repeat}
        words = [str(word) for pair in options.items() if pair[1] for word in pair]
        if good is None and (
            metric or not (has_expectation or work.observer().descriptions[0].only_failures)
        ):
            raise InputError(
                "give --good, or say what is right with --expect, --reference, --exit-code,"
                " --crashes or --watch output"
            )
        find = partial(_from_the_bad if good is None else _between, work, question, prebuilt, words)
        if lab.command and lab.command.ask:
            from llama_bisect.oracles.command.asking import with_a_person

            find = partial(with_a_person, resources, ends, find)
        result = find()
        result.model, result.converted = resources.model_name, bool(lab.convert)
        result.backend = lab.backend
        return work.finish(result, (column.probe for column in result.endpoints))


def _from_the_bad(work: Work, question: Question, prebuilt: bool, words: list[str]) -> Bisection:
    """Lean builds may find the good revision. That there is none, only real ones can say."""
    bad, cases, settings = question.ends[1], question.cases, work.resources.settings
    real = work.prepare([Job(bad, cases)])
    lean = None if settings.full else real.lean()
    for observer in filter(None, [lean, None if lean and settings.lean else real]):
        found = step_back(observer, bad, cases, question.expected(cases), question.repeat)
        if isinstance(found, Bisection):
            result = found
        elif (
            result := _between(work, replace(question, ends=(found, bad)), prebuilt, words)
        ).changes:
            break
    return result


def search(work: Work, question: Question, prebuilt: bool) -> tuple[Bisection, Observer]:
    good, bad = ends = question.ends
    if good == bad:
        raise InputError(f"--good and --bad are the same revision, {short(good)}")
    base = work.resources.source.merge_base(good, bad)
    observer = work.prepare([Job(end, question.cases) for end in ends], base)
    with _binaries(work, ends, base) if prebuilt else contextlib.nullcontext() as binaries:
        result = answer(question, observer, binaries=binaries)
    if prebuilt and not binaries:
        result.notes.append("upstream published no two builds on a line between the endpoints")
    return result, observer


def _between(work: Work, question: Question, prebuilt: bool, words: list[str]) -> Bisection:
    (result, observer), (good, bad) = search(work, question, prebuilt), question.ends
    if result.status == Status.NO_CHANGE and not observer.is_timed:
        result.notes += _nearby(observer if result.proven else observer.lean(), question)

    shown, seen = [result.cases[0]], result.endpoints[0].probe.results[0]
    shown += [it.case for change in result.changes for it in (change, *change.more_examples)]
    for case in question.cases:  # all that is watched needs an input, even if it did not change
        if all(case.watch != other.watch for other in shown):
            shown.append(case)
    told = [observer.oracle_of(case).reproduce(case, seen) for case in shown]
    inputs = [word for options in dict.fromkeys(tuple(its) for its, _ in told) for word in options]
    task = ["run", "--good", good, "--bad", bad, *["--prebuilt"] * prebuilt, *words]
    add_command(result, work.resources, task, inputs)
    result.upstream_command = told[0][1]
    return result


def _nearby(observer: Observer | None, question: Question) -> list[str]:
    """For endpoints that agree on the input, whether their vocabularies do."""
    case = observer and observer.descriptions[0].nearby
    if not observer or not case or any(each.kind == Kind.VOCABULARY for each in question.cases):
        return []
    good, bad = observer.observe_all(Job(end, [case]) for end in question.ends)
    lines = "; ".join(differences(good.results[0], bad.results[0]))
    return [f"they do differ in the vocabulary, which --watch vocab bisects: {lines}"] * bool(lines)


@contextlib.contextmanager
def _binaries(work: Work, ends: tuple[str, str], base: str) -> Iterator[Binaries | None]:
    from llama_build.prebuilt.releases import UpstreamBuilds
    from llama_build.sources.git.history import GitSource

    source, settings, host = work.resources.source, work.resources.settings, work.resources.host
    if not isinstance(source, GitSource):
        raise InputError("--prebuilt needs a git source: a clone or a URL")
    if settings.patches or settings.convert:
        raise InputError("--prebuilt cannot have --patch or --convert: binaries have no sources")
    published = UpstreamBuilds(host, settings.backend, settings.cuda_version)
    tip = ends[base == ends[0]]
    line = main_line(source.history(base, tip).parents, base, tip) if base in ends else []
    builds = published.builds_by_commit()
    commits = {builds[commit]: commit for commit in line if commit in builds}
    if len(commits) < 2:
        yield None
        return
    first, *_, last = commits
    theirs = (first, last) if base == ends[0] else (last, first)
    resources = work.resources.with_settings(repo=published, defines={}, cuda_arch=None)
    with contextlib.closing(resources):
        resources.provider.prepare()
        yield Binaries(work.observer([*map(Job, theirs)], resources), theirs, commits)


def timeline(
    lab: Lab, first: str, last: str, cases: Cases = (), *, exhaustive: bool = False, seed: int = 0
) -> Bisection:
    """Test each revision that touches what is watched, and bisect wherever neighbours differ.

    `exhaustive` tests every revision of the main line. Without cases, the audit's corpus is used.
    """
    first, last, named = split_range(lab, first, last)
    with lab.changed(**named):
        work, source = Work(lab.resources), lab.resources.source
        first, last = work.resolve_ends(first, last).revisions
        old = source.merge_base(first, last)
        if old not in (first, last) or first == last:
            raise InputError("a timeline needs two revisions of which one descends from the other")
        ends = old, last if old == first else first
        inputs: Sequence[Case] = lab.resources.complete(cases)
        given = work.cases(inputs, may_be_none=True)
        given = work.with_models(given, list(map(Job, ends)), may_be_lean=not exhaustive)
        observer = work.prepare([Job(end, given) for end in ends])
        if not inputs:
            corpus = [case for case, _ in work.corpus([Job(ends[1])], seed)]
            with_a_corpus = {case.watch for case in corpus}
            given = corpus + [case for case in given if case.watch not in with_a_corpus]
        question = Question(ends, given, lab.resources.expected, exhaustive=exhaustive)
        result = answer(question, observer, Timeline)
        result.converted = bool(lab.convert)
        return work.finish(result, (column.probe for column in result.endpoints))
