"""Make sure that a line's programs run on the backend that was asked for, in every era."""

import re
from collections.abc import Callable

from llama_bisect.inputs.command import Command
from llama_bisect.inputs.pasted_line import programs_in_script, scripts_in
from llama_bisect.inputs.program_line import MODEL_FLAGS
from llama_bisect.inputs.shell_line import Edit, calls_in, edited
from llama_bisect.oracles.command.eras import Ask
from llama_build import Build, HostError, InputError, Level
from llama_build.backends import BACKENDS, used_a_device

# The flags are those of upstream's `common/arg.cpp` and `llama-bench`.
_PLACING = ("-ngl", "--gpu-layers", "--n-gpu-layers", "-dev", "--device")
_QUIETING = ("--log-disable", "-lv", "--verbosity", "--log-verbosity", "--log-file")
_NO_LAYERS = re.compile(r"(-ngl|gpu-layers)[ =]+0\b")  # a device then still takes large batches


def on_the_cpu(line: str, ask: Ask) -> str:
    """Keep a line's programs off a GPU that variables cannot hide, by their own flags."""
    for name, text in scripts_in(line).items():
        if "llama-bench" in programs_in_script(name, text) and not _NO_LAYERS.search(text):
            raise InputError(f"for --backend cpu, llama-bench needs -ngl 0 in {name}")
    edits: list[Edit] = []
    for call in calls_in(line):
        if "-ngl" in (flags := ask(call)):
            edits += [call.removing(it) for it in call.options if it.flag.raw in _PLACING]
            edits.append(call.adding("-ngl 0" + " -dev none" * ("-dev" in flags)))
    return edited(line, edits)


def made_to_log(line: str, ask: Ask) -> str:
    """The line up to its first program that runs a model, which logs all. Empty if there is none.

    Since May 2026 the programs tell where the weights are only if asked, as llama-bench always has.
    """
    for call in calls_in(line):
        if call.find(*MODEL_FLAGS) and "--verbose" in ask(call):
            edits = [call.removing(it) for it in call.options if it.flag.raw in _QUIETING]
            return edited(line[: call.step.words[-1].end], edits) + " --verbose"
    return ""


def require_backend(command: Command, build: Build, log: str, find_out: Callable[[], str]) -> None:
    """`find_out` gives the log of a further run, in case the line's own does not tell."""
    on_device = used_a_device(log)
    if build.backend == "cpu":
        if on_device and build.level in (Level.DOWNLOADED, Level.OWN):
            raise HostError("the command used a GPU: name its --backend, or add -ngl 0")
    elif not _NO_LAYERS.search(command.lines):
        if on_device is None:
            on_device = used_a_device(find_out())
        if on_device is False:
            raise HostError(
                f"the command ran on the CPU, not on {BACKENDS[build.backend].title}: add -ngl 99,"
                " or check the driver"
            )
