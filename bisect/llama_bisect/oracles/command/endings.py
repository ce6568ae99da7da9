"""Say how a command ended, and whose fault a failure is."""

import os
import re
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from llama_bisect.aspects import BLIND, EXIT_STATUS, FAILURE, OUTPUT, SERVER_LOG, Key
from llama_bisect.inputs.command import Command
from llama_bisect.inputs.metric import Metric
from llama_bisect.observations import Observation, Outcome
from llama_bisect.oracles.command.replies import first_error, without_passing_fields
from llama_bisect.oracles.probing import measured
from llama_build import Build, HostError, Level
from llama_build.backends import BACKENDS, used_a_device
from llama_build.errors import DISK_TROUBLE, OUT_OF_MEMORY, blame_limits, blame_loader, blame_signal
from llama_build.process import Finished
from llama_build.system import signals
from llama_build.system.shells import users_shell

if TYPE_CHECKING:  # it loads an HTTP client, for which other commands must not wait
    from llama_bisect.oracles.command.server import Server

_SKIP = 125
_LOG_LINES = 15
_NAMES_THE_MODEL = re.compile(r".*failed to load model '.*")
_PORT_TAKEN = re.compile(r"couldn't bind|Address already in use")
_NO_LAYERS = re.compile(r"(-ngl|gpu-layers)[ =]+0\b")  # a device then still takes large batches
_ENOUGH_MEMORY = 4 << 30  # under a lower limit, no failure is believed


def _last_lines(log: str) -> list[str]:
    return [line[:300] for line in log.strip().splitlines()[-_LOG_LINES:]]


def server_failure(server: "Server") -> Observation:
    lines = _last_lines(server.log) or [""]
    log = "\n".join(lines)
    if not server.has_ended():
        detail = f"the server never answered at {server.url}/health"
        return Observation(Outcome.TIMEOUT, {SERVER_LOG: log}, detail=detail)
    status = signals.from_shell(server.status)
    _blame_machine(status, log)
    if _PORT_TAKEN.search(log):
        raise HostError(f"the server could not listen at {server.url}: run the command again")
    detail = f"the server died: {lines[-1]}".removesuffix(": ")
    return Observation(Outcome.CRASH, {SERVER_LOG: log}, signals.ending(status), detail)


def judge(
    command: Command, build: Build, done: Finished, metric: Metric | None, server_log: str = ""
) -> Observation:
    if done.timed_out:
        return Observation(Outcome.TIMEOUT)
    _require_backend(command, build, server_log + done.log)
    seen = _observation(command, build, done, is_timed=bool(metric))
    if not metric or not seen.ok or seen.failure:  # a run that failed is no timing
        return seen
    numbers = measured(metric, done.seconds, done.peak_bytes, server_log + done.log)
    return replace(numbers, values={**numbers.values, EXIT_STATUS: 0})


def _require_backend(command: Command, build: Build, log: str) -> None:
    on_device = used_a_device(log)
    if build.backend == "cpu":
        if on_device and build.level == Level.DOWNLOADED:
            raise HostError("the command used a GPU: name its --backend, or add -ngl 0")
    elif on_device is False and not _NO_LAYERS.search(command.lines):
        raise HostError(
            f"the command ran on the CPU, not on {BACKENDS[build.backend].title}: add -ngl 99,"
            " or check the driver"
        )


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


def _observation(command: Command, build: Build, done: Finished, is_timed: bool) -> Observation:
    errors = done.errors[-2000:].decode(errors="backslashreplace").strip()
    detail = errors.rpartition("\n")[2]
    status = signals.from_shell(done.status)
    if status:
        _blame_machine(status, errors)
    if command.exit_code and not 0 <= status < 128:
        raise HostError(
            f"the command ended with {signals.ending(status)}, which stops a bisect under"
            " --exit-code; with --crashes it is a verdict"
        )
    if status < 0:
        return Observation(Outcome.CRASH, signal=signals.ending(status), detail=detail)
    if status and (refusal := _NAMES_THE_MODEL.search(errors)):
        detail = refusal[0]  # upstream's last line tells only of what followed from it
    if command.ignores_output and status == _SKIP:
        return Observation(Outcome.UNTESTABLE, detail=f"the command exited with {_SKIP}")
    summary = f"exit status {status}"
    values: dict[Key[Any], Any] = {EXIT_STATUS: status}
    if status:  # for git, 1 is as bad as 2
        values[FAILURE] = "a bad exit status" if command.ignores_output else summary
    elif command.serve and (error := first_error(done.output)):  # curl exits with 0 all the same
        values[BLIND] = f"the server answers both with the error {error}"
        if not command.ignores_output:
            summary, detail = "an error from the server", error
            values[FAILURE] = summary
    if not (command.ignores_output or is_timed or status in users_shell().not_found):
        if done.flooded:
            return Observation(Outcome.ERROR, detail="more than 16 MiB of output")
        values[OUTPUT] = _compared(command, build, done.output)
    return Observation(Outcome.OK, values, detail=detail, summary=summary)


def _compared(command: Command, build: Build, output: bytes) -> bytes:
    output = output.replace(os.fsencode(build.prefix), b"$LLAMA_BISECT_PREFIX")
    if command.match:
        found = re.finditer(os.fsencode(command.match), output, re.MULTILINE)
        return b"".join(b" ".join(match.groups(b"") or [match[0]]) + b"\n" for match in found)
    return without_passing_fields(output) if command.serve else output
