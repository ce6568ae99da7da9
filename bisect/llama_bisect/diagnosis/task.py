"""What is to be diagnosed: the user's own line and requests, or a report's once they are vetted."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from llama_bisect.diagnosis.vetting import Vetting
from llama_bisect.inputs.bug_report import BugReport
from llama_bisect.inputs.cases import CASE_LIMIT
from llama_bisect.inputs.files import read_text
from llama_bisect.inputs.program_line import ProgramLine
from llama_bisect.inputs.requests import Request, parse_requests
from llama_bisect.inputs.shell_line import steps_of
from llama_build import InputError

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
    if requests and not line.is_a_server:
        raise InputError(f"--request goes with llama-server, and the line runs {line.call.name}")
    if not requests and any(step.name == "curl" for step in steps_of(line.rest)):
        requests = parse_requests(line.rest, "the line", lambda name: read_text(name, CASE_LIMIT))
    return Task(line, requests, model, line.variables)


def tell_what_was_understood(report: BugReport) -> None:
    logger.warning("The report says:")
    for name, value in vars(report).items():
        logger.warning("  %-10s%s", name, " ".join(value.split())[:_LONGEST_SHOWN] or "(nothing)")


def reported_task(
    report: BugReport, vetting: Vetting, text: str | None, requests: Sequence[Request], model: str
) -> Task:
    """What the user gives goes before what the report says."""
    task = (
        own_task(text, requests, model) if text else Task(ProgramLine.parse(report.line), requests)
    )
    if not model and not (text and task.line.model):
        model = vetting.model(task.line, report.model)
    if not task.requests and report.requests and task.line.is_a_server:
        task = replace(task, requests=vetting.requests(report.requests))
    if text:
        return replace(task, model=model)
    line, variables = vetting.line(task.line)
    return Task(line, task.requests, model, variables, frozenset(vetting.files))
