"""Run a command on one build, and say how it ended."""

import contextlib
import os
import re
from collections.abc import Sequence
from pathlib import Path

from llama_bisect.inputs.command import Command
from llama_bisect.observations import Observation, Outcome
from llama_build import Build, Host, HostError, Level
from llama_build.backends import BACKENDS, used_a_device
from llama_build.errors import DISK_TROUBLE, blame_limits, blame_loader, blame_signal
from llama_build.process import Finished
from llama_build.system import signals
from llama_build.system.children import leaving_nothing
from llama_build.system.shells import users_shell

_SKIP = 125
_NO_LAYERS = re.compile(r"(-ngl|gpu-layers)[ =]+0\b")  # a device then still takes large batches
_ENOUGH_MEMORY = 4 << 30  # under a lower limit, no failure is believed
_OUT_OF_MEMORY = re.compile(r"bad_alloc|(cannot|failed to) (allocate|map)|out of memory", re.I)


def run_command(
    host: Host, command: Command, build: Build, timeout: float, first_on_path: Sequence[Path] = ()
) -> Observation:
    env = {**build.environment(first_on_path), "LLAMA_BISECT_PREFIX": str(build.prefix)}
    shell = leaving_nothing(users_shell().running(command.line))
    done = host.runner.run(shell, env=env, timeout=timeout)
    host.counts["probes"] += 1
    if done.timed_out:
        return Observation(Outcome.TIMEOUT)
    _require_backend(command, build, done.log)
    return _observation(command, build, done)


def _require_backend(command: Command, build: Build, log: str) -> None:
    on_device = used_a_device(log)
    if build.backend == "cpu":
        if on_device and build.level == Level.DOWNLOADED:
            raise HostError("the command used a GPU: name its --backend, or add -ngl 0")
    elif on_device is False and not _NO_LAYERS.search(command.line):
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
    may_be_memory = status in signals.MAY_LACK_MEMORY or _OUT_OF_MEMORY.search(errors)
    blame_limits("the command", float("inf") if may_be_memory else _ENOUGH_MEMORY)


def _observation(command: Command, build: Build, done: Finished) -> Observation:
    errors = done.errors[-2000:].decode(errors="backslashreplace").strip()
    detail = errors.rpartition("\n")[2]
    status = signals.from_shell(done.status)
    if status:
        _blame_machine(status, errors)
    if command.exit_code:
        if not 0 <= status < 128:
            raise HostError(
                f"the command ended with {signals.ending(status)}, which stops a bisect under"
                " --exit-code"
            )
        if status == _SKIP:
            return Observation(Outcome.UNTESTABLE, detail=f"the command exited with {_SKIP}")
        return Observation(Outcome.OK, status=status, detail=detail)
    if status < 0:
        return Observation(Outcome.CRASH, signal=signals.ending(status), detail=detail)
    if done.flooded:
        return Observation(Outcome.ERROR, detail="more than 16 MiB of output")
    output = done.output.replace(os.fsencode(build.prefix), b"$LLAMA_BISECT_PREFIX")
    if command.match:
        found = re.finditer(os.fsencode(command.match), output, re.MULTILINE)
        output = b"".join(b" ".join(match.groups(b"") or [match[0]]) + b"\n" for match in found)
    return Observation(Outcome.OK, output=output, status=status, detail=detail)


class ReadWatch:
    """Tells, by their access times, whether anything reads a build's files from now on."""

    def __init__(self, build: Build) -> None:
        self._files = [*build.library.parent.glob("*llama*"), *build.library.parent.glob("*ggml*")]
        self._files += build.prefix.glob("bin/*")
        with contextlib.suppress(PermissionError):  # another user made the build
            for path in (*self._files, build.log):
                os.utime(path, ns=(0, path.stat().st_mtime_ns))
        was_reset = not build.log.stat().st_atime_ns
        build.log.read_bytes()
        self.works = was_reset and bool(build.log.stat().st_atime_ns)
        """False on a file system that keeps no access times."""

    @property
    def saw_a_read(self) -> bool:
        return any(path.stat().st_atime_ns for path in self._files)
