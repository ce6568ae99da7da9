"""From a line and two revisions to the stage and the commit. The search is that of `run`."""

import logging
import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from llama_bisect.aspects import Weight
from llama_bisect.commands.command_line import add_command
from llama_bisect.commands.named_ends import for_the_same_pin
from llama_bisect.commands.run import search
from llama_bisect.commands.subjects import split_range
from llama_bisect.commands.work import Work
from llama_bisect.diagnosis.costs import MEASURED, Costs
from llama_bisect.diagnosis.task import Task, complete, own_task, reported_task
from llama_bisect.diagnosis.vetting import Ask, Vetting
from llama_bisect.engine.bisection import Question
from llama_bisect.engine.observer import Observer
from llama_bisect.engine.sampler import Sampler
from llama_bisect.inputs.bug_report import BugReport, read_report
from llama_bisect.inputs.cases import Case
from llama_bisect.inputs.files import StrPath
from llama_bisect.inputs.requests import as_a_recording, read_requests
from llama_bisect.lab import Lab
from llama_bisect.observations import Job
from llama_bisect.oracles.base import Oracle, require_workloads
from llama_bisect.quoting import short
from llama_bisect.resources import Resources
from llama_bisect.results import Bisection, Change, Column, Status
from llama_build import InputError
from llama_build.products import release_named
from llama_build.repos import enclosing_clone
from llama_build.sources.spellings import stated_version

if TYPE_CHECKING:  # they load every oracle, for which other commands must not wait
    from llama_bisect.diagnosis.overview import Overview
    from llama_bisect.diagnosis.plan import Plan, Watch

logger = logging.getLogger(__name__)


class _StagedWork(Work):
    def __init__(self, resources: Resources) -> None:
        super().__init__(resources)
        self.watches: Mapping[str, Watch] = {}
        self.variables: Mapping[str, str] = {}

    def _oracles(self, resources: Resources, ends: Sequence[Job] = ()) -> dict[str, Oracle]:
        return {name: watch.open(resources, ends) for name, watch in self.watches.items()}

    def observer(self, ends: Sequence[Job] = (), resources: Resources | None = None) -> Observer:
        return replace(super().observer(ends, resources), variables=self.variables)


def _names_a_tag(end: str) -> bool:
    stated = stated_version(end)
    return bool(stated.tag if stated else re.fullmatch(r"b?\d{3,6}|v\d+\.\d+\.\d+", end))


def _default_repo(lab: Lab, ends: Sequence[str], prebuilt: bool) -> str | None:
    """Upstream's binaries, unless something needs sources."""
    are_builds = all(release_named(end) or _names_a_tag(end) for end in ends)
    needs_sources = lab.patches or lab.defines or lab.cuda_arch or prebuilt
    return "releases" if are_builds and not needs_sources and not enclosing_clone() else None


def _without_a_search(overview: "Overview", status: Status, message: str = "") -> Bisection:
    sampler, ends = overview.sampler, {"good": overview.good, "bad": overview.bad}
    shown = [] if overview.blocked is None else [overview.blocked]
    columns = [
        Column(
            f"{role} ({short(end)})",
            sampler.probe(end, shown),
            sampler.observer.source.describe(end),
        )
        for role, end in ends.items()
    ]
    cases = [sampler.cases[at] for at in shown]
    return Bisection(status=status, message=message, cases=cases, endpoints=columns)


def _search(
    work: _StagedWork,
    overview: "Overview",
    question: Question,
    prebuilt: bool,
    cases: Sequence[Case],
) -> Bisection:
    """Only the stages of these cases are watched, so lean builds can often guide."""
    watches = {case.watch: overview.plan.watches[case.watch] for case in cases}
    for name in watches.keys() & MEASURED:
        watches[name] = replace(watches[name], metric=Costs(only=overview.costs_in(name)))
    work.watches = watches
    question = replace(
        question, cases=cases, ignored=overview.ignored, downstream=("reply", *MEASURED)
    )
    result, _ = search(work, replace(question, known=overview.sampler), prebuilt)
    for change in result.changes:
        change.stage = overview.stage_at(change)
    return result


def _place(change: Change) -> str:
    last = short(change.candidates[-1].id)
    return f"at {last}" if change.revision else f"in {short(change.previous.id)}..{last}"


def _in_words(result: Bisection, plan: "Plan") -> None:
    if result.status in (Status.NO_CHANGE, Status.ROUNDING):
        result.message = f"No stage that was watched got worse. {result.message}".strip()
        result.notes = [note for note in result.notes if not note.startswith("watched: ")]
        result.notes.append(
            f"watched: {plan.inputs}; not watched: other inputs, a GPU's memory, and faults that"
            " come and go, which need --repeat N. If your own client shows the fault, run --serve"
            " LINE --ask --record FILE saves its requests for --request"
        )
    elif culprit := result.culprit:
        result.message += f" The stage is {culprit.stage}."
        if culprit.weight > Weight.SUBSTANCE:
            result.message = (
                f"No stage differs in substance, but a lesser change is there. {result.message}"
            )
    elif result.status == Status.SEVERAL:
        weight = min(change.weight for change in result.changes)
        causes = (it for it in result.changes if it.weight == weight and it.is_a_cause)
        each = (f"the {it.stage} {_place(it)}" for it in causes)
        result.message = f"There is more than one cause: {', '.join(each)}."


def _diagnose(
    work: _StagedWork, task: Task, question: Question, prebuilt: bool
) -> tuple[Bisection, str]:
    """The result, and how the bad revision was spared the line as that is written."""
    from llama_bisect.diagnosis.overview import Overview
    from llama_bisect.diagnosis.plan import Planner

    work.watches = {}
    ends = list(map(Job, question.ends))
    logger.info("Comparing %s and %s in each stage", *map(short, question.ends))
    plan = Planner(work.resources, work.prepare(ends), ends, task).plan()
    work.watches = plan.watches
    overview = Overview(Sampler(work.observer(ends), plan.cases), *question.ends, plan)
    overview.compare_all(question.repeat)
    good, bad = (overview.sampler.typical(end, overview.blocked or 0) for end in question.ends)
    if overview.blocked is not None and good.ok and good.failure and not bad.failure:
        message = (
            f"Only the good revision fails ({good.summary}): to find where that changed, swap them."
        )
        result = _without_a_search(overview, Status.GOOD_FAILS, message)
    elif overview.to_search():
        if cases := overview.doubtful_sampling:
            logger.info("A server with these flags samples otherwise. Does the line, too?")
            only_where = replace(question, budget=None)  # its explanation would not be shown
            overview.weigh_sampling(_search(work, overview, only_where, prebuilt, cases).changes)
        for stage in overview.stages():
            logger.info("  %-12s%-13s%s", stage.name, stage.standing, stage.detail)
        result = _search(work, overview, question, prebuilt, overview.to_search())
        overview.settle(result)
    else:
        is_rounding = any(stage.standing == "rounding" for stage in overview.stages())
        result = _without_a_search(overview, Status.ROUNDING if is_rounding else Status.NO_CHANGE)
    _in_words(result, plan)
    result.stages, result.notes = overview.stages(), result.notes + overview.gaps
    return result, overview.what_was_adjusted


def diagnose(
    lab: Lab,
    good: str | None = None,
    bad: str | None = None,
    line: str | None = None,
    *,
    request: StrPath | None = None,
    report: StrPath | None = None,
    allow: Collection[str] = (),
    ask: Ask | None = None,
    workloads: Sequence[str] = (),
    as_written: bool = False,
    explain: bool = False,
    budget: int = 30,
    prebuilt: bool = False,
    repeat: int | None = None,
) -> Bisection:
    """Find the stage in which a line of llama.cpp's got worse, and the commit that did it.

    `request` is a file with JSON, curl lines or a recording.
    `report` is a file with upstream's bug form, which gives whatever is not given here. It may read
    or fetch only the names in `allow`, and those for which `ask(question, choices)` says `yes`.
    The rest is as for `run`.
    """
    told, model = read_report(report) if report else BugReport(), os.fspath(lab.model or "")
    own = BugReport(
        good or "", bad or "", lab.chosen_backend, model, line or "", os.fspath(request or "")
    )
    meant = complete(told, own, is_a_report=bool(report))
    requests = read_requests(request) if request else ()
    names = require_workloads([name for each in workloads for name in each.split(",")])
    with lab.changed(backend=meant.backend):
        good, bad, named = split_range(lab, meant.good, meant.bad, runs_a_model=True)
    with lab.changed(repo=lab.repo or _default_repo(lab, (good, bad), prebuilt), **named):
        work = _StagedWork(lab.resources)
        found = work.resolve_ends(good, bad)
        if settled := for_the_same_pin(found):
            return work.finish(settled, ())
        ends = found.revisions
        if ends[0] == ends[1]:
            raise InputError(f"--good and --bad are the same revision, {short(ends[0])}")
        if report:
            task = reported_task(told, Vetting(allow, ask), line, requests, model)
        else:
            task = own_task(meant.line, requests, model)
        settings = replace(lab.resources.settings, workloads=names, model=task.model or None)
        resources = lab.resources.sharing_builds(settings)
        work.resources, work.variables = resources, task.variables
        question = Question(
            ends, (), resources.expected, repeat, budget=budget if explain else None
        )
        result, adjusted = _diagnose(work, replace(task, as_written=as_written), question, prebuilt)
        if adjusted and not (result.changes or as_written):
            logger.warning("No change so far, but %s. Now the line runs as it is written", adjusted)
            as_written = True
            result, _ = _diagnose(work, replace(task, as_written=True), question, prebuilt)
        elif adjusted and not as_written:
            result.notes.append(f"{adjusted}: if that is the fault, add --as-written")

        words = ["diagnose", "--good", ends[0], "--bad", ends[1], *["--prebuilt"] * prebuilt]
        words += [*["--repeat", str(repeat)] * bool(repeat), *["--as-written"] * as_written]
        words += ["--workload", ",".join(names)] * bool(names)
        file = os.fspath(request or "request.json")
        inputs = [task.text, *["--request", file] * bool(task.requests)]
        written = {file: as_a_recording(task.requests)} if task.requests else {}
        add_command(result, resources, words, inputs, written)
        result.model, result.backend = resources.model_name or task.line.model, lab.backend
        return work.finish(result, (column.probe for column in result.endpoints))
