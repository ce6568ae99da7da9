"""Say how a command ended, and whose fault a failure is."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from llama_bisect.aspects import BLIND, EXIT_STATUS, FAILURE, SERVER_LOG, Key
from llama_bisect.inputs.command import Command
from llama_bisect.inputs.metric import Metric
from llama_bisect.observations import Observation, Outcome
from llama_bisect.oracles.command.parts import Part, Said
from llama_bisect.oracles.command.replies import first_error, split_replies
from llama_bisect.oracles.probing import last_words, measured
from llama_build import HostError
from llama_build.errors import DISK_TROUBLE, OUT_OF_MEMORY, blame_limits, blame_loader, blame_signal
from llama_build.process import Finished
from llama_build.system import signals

if TYPE_CHECKING:  # they load HTTP libraries, for which other commands must not wait
    from llama_bisect.oracles.command.relay import Exchange
    from llama_bisect.oracles.command.server import Server

_SKIP = 125
_STATUS = Part("HTTP status")
_LOG_LINES, _LONGEST_END = 15, 8000
_NAMES_THE_MODEL = re.compile(r".*failed to load model '.*")
_COMPLAINT = re.compile(
    r"^(error: (invalid|unknown) (argument|parameter)|error while handling (argument|environment)"
    r"|Error: unknown option).*",
    re.MULTILINE,
)
_USAGE = re.compile(r"\A\s*(example )?usage:\s+\S*llama-")
# A shell tells so of a program whose status is hidden by a pipe or by a later command.
_DIED = re.compile(r"^(?:.*: +\d+ +)?(Aborted|Segmentation fault)(?: +\(core| {2}|$)", re.MULTILINE)
_SIGNALS = {"Aborted": "SIGABRT", "Segmentation fault": "SIGSEGV"}
_PORT_TAKEN = re.compile(r"couldn't bind|Address already in use")
_ENOUGH_MEMORY = 4 << 30  # under a lower limit, no failure is believed


def _last_lines(log: str) -> list[str]:
    return [line[:300] for line in log.strip().splitlines()[-_LOG_LINES:]]


def _refusal(output: str, errors: str) -> Observation | None:
    """A program that does not take its arguments has not been tested."""
    complaint = _COMPLAINT.search(errors) or _COMPLAINT.search(output)
    if not complaint and not _USAGE.match(output):
        return None
    words = complaint[0] if complaint else errors.rpartition("\n")[2] or "it prints its usage"
    detail = f"it refuses the line ({words[:300]}); if that is the fault, add --as-written"
    return Observation(Outcome.UNSUPPORTED, detail=detail)


def server_failure(server: "Server", as_written: bool = False) -> Observation:
    lines = _last_lines(server.log) or [""]
    log = "\n".join(lines)
    if not server.has_ended():
        detail = f"the server never answered at {server.url}/health"
        return Observation(Outcome.TIMEOUT, {SERVER_LOG: log}, detail=detail)
    status = signals.from_shell(server.status)
    _blame_machine(status, log)
    if _PORT_TAKEN.search(log):
        raise HostError(f"the server could not listen at {server.url}: run the command again")
    if refusal := status > 0 and not as_written and _refusal("", server.log):
        return refusal
    detail = f"the server died: {last_words(server.log[-_LONGEST_END:])}".removesuffix(": ")
    return Observation(Outcome.CRASH, {SERVER_LOG: log}, signals.ending(status), detail)


def ending_of(
    command: Command,
    done: Finished,
    metric: Metric | None,
    server_log: str = "",
    exchanges: Sequence["Exchange"] = (),
) -> Observation:
    if done.timed_out:
        return Observation(Outcome.TIMEOUT)
    seen = _status(command, done)
    if command.serve and seen.ok and not seen.failure:  # curl exits with 0 all the same
        seen = _with_the_servers_errors(command, seen, exchanges)
    if not metric or not seen.ok or seen.failure:  # a run that failed is no timing
        return seen
    numbers = measured(metric, done.seconds, done.peak_bytes, server_log + done.log)
    return replace(numbers, values={**numbers.values, EXIT_STATUS: 0})


def _blame_machine(status: int, errors: str) -> None:
    blame_signal("the command", status)
    blame_loader(errors)
    if status in signals.LACKS_A_LIBRARY:
        raise HostError(
            f"the command ended with {signals.ending(status)}: this machine lacks a DLL that the"
            " build needs, such as the Visual C++ runtime's or a backend's"
        )
    if trouble := DISK_TROUBLE.search(errors):
        raise HostError(f"the command failed on this machine: {trouble[0]}")
    may_be_memory = status in signals.MAY_LACK_MEMORY or OUT_OF_MEMORY.search(errors)
    blame_limits("the command", float("inf") if may_be_memory else _ENOUGH_MEMORY)


def _status(command: Command, done: Finished) -> Observation:
    errors = done.errors[-_LONGEST_END:].decode(errors="backslashreplace").strip()
    output = done.output[:_LONGEST_END].decode(errors="backslashreplace")
    detail, status = last_words(errors), signals.from_shell(done.status)
    if status:
        _blame_machine(status, errors)
    if command.exit_code and not 0 <= status < 128:
        raise HostError(
            f"the command ended with {signals.ending(status)}, which stops a bisect under"
            " --exit-code; with --crashes it is a verdict"
        )
    if status < 0:
        return Observation(Outcome.CRASH, signal=signals.ending(status), detail=detail)
    may_refuse = command.programs and not command.as_written
    if may_refuse and (refusal := _refusal(output if status else "", errors)):
        return refusal
    if not command.exit_code and (died := _DIED.search(errors)):
        return Observation(Outcome.CRASH, signal=_SIGNALS[died[1]], detail=detail)
    if command.ignores_output and status == _SKIP:
        return Observation(Outcome.UNTESTABLE, detail=f"the command exited with {_SKIP}")
    summary = f"exit status {status}"
    if command.requests:
        summary = "a reply that breaks off" if status else "it answers"
    values: dict[Key[Any], Any] = {EXIT_STATUS: status}
    if status:  # for git, 1 is as bad as 2
        values[FAILURE] = "a bad exit status" if command.ignores_output else summary
    if model := status and _NAMES_THE_MODEL.search(errors):
        detail = model[0]  # upstream's last line tells only of what followed from it
    return Observation(Outcome.OK, values, detail=detail if status else "", summary=summary)


def _with_the_servers_errors(
    command: Command, seen: Observation, exchanges: Sequence["Exchange"]
) -> Observation:
    """One fault's status and wording change now and then, so a failure is known by its page."""
    failed = []
    for exchange in exchanges:
        error = first_error(split_replies(exchange.reply.decode(errors="backslashreplace"))[0])
        if exchange.status >= 400 or error:
            failed.append((exchange.page.partition("?")[0], exchange.status, error))
    if not failed:
        return seen
    (page, status, error), values = failed[0], dict(seen.values)
    summary = f"an error from {page}, with HTTP status {status}"
    if len(failed) == len(exchanges):
        values[BLIND] = f"both answer with {summary} {error}".strip()
    if command.ignores_output:
        return replace(seen, values=values)
    values[FAILURE] = f"an error from {', '.join(sorted({page for page, _, _ in failed}))}"
    values[_STATUS] = Said(sorted({status for _, status, _ in failed}))
    return replace(seen, values=values, summary=summary, detail=error)
