"""What is to be diagnosed: the user's own line and requests, or a report's once they are vetted."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from llama_bisect.diagnosis.vetting import Vetting, may_be_had
from llama_bisect.inputs.bug_report import BugReport
from llama_bisect.inputs.cases import CASE_LIMIT
from llama_bisect.inputs.files import read_text
from llama_bisect.inputs.program_line import ProgramLine
from llama_bisect.inputs.requests import Request, parse_requests
from llama_bisect.inputs.shell_line import steps_of
from llama_build import InputError
from llama_build.backends import default_backend
from llama_build.products import release_named

logger = logging.getLogger(__name__)

_LONGEST_SHOWN = 600


@dataclass(frozen=True)
class Task:
    line: ProgramLine
    requests: Sequence[Request]
    model: str = ""
    """It goes before the line's own."""
    variables: Mapping[str, str] = field(default_factory=dict)
    files: frozenset[str] | None = None
    """For a stranger's line, all that it may read."""
    as_written: bool = False

    @property
    def text(self) -> str:
        """The line, for a user to run as their own."""
        own = {} if self.files is None else self.variables
        return " ".join([*(f"{name}={value}" for name, value in own.items()), self.line.text])


def own_task(text: str, requests: Sequence[Request], model: str) -> Task:
    line = ProgramLine.parse(text)
    if model and line.takes_its_model_by_place:
        raise InputError(f"{line.call.name} has no -m: name the model in the line, not by --model")
    if requests and not line.is_a_server:
        raise InputError(f"--request goes with llama-server, and the line runs {line.call.name}")
    if not requests and any(step.name == "curl" for step in steps_of(line.rest)):
        requests = parse_requests(line.rest, "the line", lambda name: read_text(name, CASE_LIMIT))
    return Task(line, requests, model, line.variables)


def _tell(meant: BugReport) -> None:
    logger.warning("From the report and your options:")
    for name in ("good", "bad", "backend", "model", "line", "requests"):
        value = " ".join(getattr(meant, name).split())[:_LONGEST_SHOWN]
        nothing = "(nothing)" + f", so {default_backend()}" * (name == "backend")
        logger.warning("  %-10s%s", name, value or nothing)


def complete(told: BugReport, own: BugReport, is_a_report: bool) -> BugReport:
    """What the user gives, and for the rest what a report has told. It asks for all that lacks."""
    meant = replace(told, **{name: value for name, value in vars(own).items() if value})
    given = {
        "--good": meant.good,
        "--bad": meant.bad,
        "--line" if is_a_report else "a line": meant.line,
    }
    if is_a_report:
        line = ProgramLine.parse(meant.line) if meant.line else None
        named = line.model if line else ""
        if not (line and line.takes_its_model_by_place):
            given["--model"] = meant.model or (named if own.line or may_be_had(named) else "")
        _tell(replace(meant, model=own.model or named or meant.model))
    if lacking := " and ".join(name for name, value in given.items() if not value):
        others = "" if meant.good else ", ".join(told.others)
        if not meant.good and (release := release_named(meant.bad)):
            lacking = lacking.replace("--good", f"--good {release.name}@VERSION")
        raise InputError(f"give {lacking}" + f"; the report also names {others}" * bool(others))
    return meant


def reported_task(
    report: BugReport, vetting: Vetting, text: str | None, requests: Sequence[Request], model: str
) -> Task:
    """What the user gives goes before what the report says."""
    task = (
        own_task(text, requests, model) if text else Task(ProgramLine.parse(report.line), requests)
    )
    has_its_model = task.line.model or task.line.takes_its_model_by_place
    if not model and not (text and has_its_model):
        model = vetting.model(task.line, report.model)
    if not task.requests and report.requests and task.line.is_a_server:
        task = replace(task, requests=vetting.requests(report.requests))
    if report.requests and not task.line.is_a_server:
        logger.warning("The report's requests are left out, since the line runs no server")
    if text:
        return replace(task, model=model)
    line, variables = vetting.line(task.line)
    logger.warning("With the model, it runs as: %s", line.text)
    return Task(line, task.requests, model, variables, frozenset(vetting.files))
