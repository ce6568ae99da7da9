"""Run a probe in a child process, tell whose fault a failure is, and keep what it gave."""

import contextlib
import os
import pickle
import platform
import re
import sys
import uuid
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from llama_bisect.aspects import AN_ERROR, OWN_LOG, Key
from llama_bisect.inputs.metric import Metric
from llama_bisect.inputs.model import ModelFile
from llama_bisect.observations import Observation, Outcome
from llama_bisect.resources import Resources
from llama_bisect.version import version
from llama_build import Build, Host, HostError, LeftOut, Untestable
from llama_build.cache import digest
from llama_build.errors import blame_limits, blame_loader, blame_log, blame_signal, first_error
from llama_build.native.lean.link import LEFT_OUT_MARK, require_nothing_left_out
from llama_build.process import Finished, import_path
from llama_build.system.identity import identity
from llama_build.system.limits import memory_limits
from llama_build.system.signals import OUR_FAULT, TIMED_OUT, ending

_SHELLS_OWN = ("_", "OLDPWD", "PWD", "SHLVL")
_LAST_LINES = 8
_LOG_KEPT = 3000  # characters at each end
_THIS_PROCESS = uuid.uuid4().hex

Record = tuple[Any, ...]
"""`(kind, case index, *values)`, as a child writes them."""


def _conditions(backend: str) -> str:
    """All on this machine that can change what a build answers.

    Nobody can list the variables that llama.cpp and its runtimes read, so every one counts. Only
    NVIDIA's driver tells its version, so on other devices a probe lasts as long as this process.
    """
    variables = sorted(item for item in os.environ.items() if item[0] not in _SHELLS_OWN)
    libraries = 0
    with contextlib.suppress(OSError):  # the loader's list is written anew whenever one changes
        libraries = os.stat("/etc/ld.so.cache").st_mtime_ns
    driver = backend in ("cpu", "cuda") or (_THIS_PROCESS, os.getpid())
    machine = identity(backend), platform.version(), libraries, driver, memory_limits()
    return digest(backend, variables, machine)


def recall_or_run(
    resources: Resources,
    build: Build,
    request: object,
    run: Callable[[], list[Record]],
    is_repeat: bool,
) -> tuple[list[Record], bool]:
    """The one cache of probes. Returns the records, and whether they came from it."""
    if is_repeat:
        return run(), False
    cache = resources.host.cache
    conditions = resources.provider.run_beside(build, partial(_conditions, build.backend))
    key = digest(version(), build.key, sorted(build.variables.items()), request, conditions)
    with cache.making("probes", key):
        if entry := cache.get("probes", key):
            return list(_read_records(entry.path / "records")), True
        records = run()
        if all(map(_lasts, records)):
            with cache.temporary() as folder:
                (folder / "records").write_bytes(b"".join(map(pickle.dumps, records)))
                cache.put("probes", key, folder, None)
    return records, False


def _read_records(path: Path) -> Iterator[Record]:
    with path.open("rb") as file:
        while file.peek(1):
            yield pickle.load(file)


def blame_machine(records: Sequence[Record], memory: int) -> None:
    """Raise `HostError` if any failure may be the doing of this machine or of an outside signal."""
    for kind, _, *values in records:
        if kind == "died" and values[0] != TIMED_OUT and LEFT_OUT_MARK not in values[1]:
            blame_signal("a probe", values[0])
            blame_limits(f"a probe ({ending(values[0])})", memory)
        elif kind in ("error", "load-error", "unusable"):
            blame_loader(values[0])
            blame_log("a probe", values[0])
            blame_limits(f"a probe ({values[0]})", memory)


def _lasts(record: Record) -> bool:
    """A time-out depends on the machine's load, and a load error on files outside the key."""
    kind, _, *values = record
    passing = ("unusable", "load-error", "passing")
    return kind not in passing and (kind, values[0]) != ("died", TIMED_OUT)


def measured(metric: Metric, seconds: float, peak_bytes: int, printed: str = "") -> Observation:
    numbers = metric.read(seconds, peak_bytes, printed)
    words = (f"{key.name} {value:.4g} {key.unit}".strip() for key, value in numbers.items())
    summary = ", ".join(words) or metric.if_missing
    return Observation(Outcome.OK, dict(numbers.items()), summary=summary)


def failure(record: Record) -> Observation:
    """Raises `LeftOut` if the build, and not the revision, is to blame."""
    kind, _, *values = record
    if kind == "unusable":
        raise LeftOut(values[0])
    if kind != "died":
        return Observation(Outcome(kind), detail=values[0])
    status, output = values
    require_nothing_left_out(output)
    if status == TIMED_OUT:
        return Observation(Outcome.TIMEOUT)
    return Observation(Outcome.CRASH, own_log(output), ending(status), last_words(output))


def own_log(log: str) -> dict[Key[Any], Any]:
    """The start of a log names the build, the devices and the model, and its end the trouble."""
    if len(log) > 2 * _LOG_KEPT:
        start, end = log[:_LOG_KEPT].rpartition("\n")[0], log[-_LOG_KEPT:].partition("\n")[2]
        log = f"{start}\n[…]\n{end}"
    return {OWN_LOG: log.strip()}


def last_words(log: str) -> str:
    """The line that tells best why a program ended."""
    lines = [line.strip() for line in log.splitlines() if line.strip()] or [""]
    telling = [line for line in lines if re.search(r"what\(\):|ASSERT|fatal|\.c(pp)?:\d+: ", line)]
    errors = [line for line in lines[-_LAST_LINES:] if AN_ERROR.search(line)]
    return (telling[-1] if telling else errors[0] if errors else lines[-1])[:300]


def run_child(
    host: Host,
    build: Build,
    model: ModelFile | None,
    script: str,
    request: dict[str, Any],
    folder: Path,
    patience: float,
) -> tuple[list[Record], Finished]:
    """The child works in `folder`. There is a record even if it dies before writing one."""
    if not build.library.exists():
        raise Untestable("it has no shared libllama, so only --exec can watch it")
    env = {**build.environment(), **import_path(), "LLAMA_BISECT_CACHE": str(host.cache.root)}
    command = [sys.executable, "-P", script, "request", "records"]
    paths = {"library": str(build.library), "model": model and str(model.path)}
    (folder / "request").write_bytes(pickle.dumps(request | paths))
    done = host.fork_servers.run(command, digest(request), folder, env, patience)
    blame_signal("a probe", done.status)
    if done.status == OUR_FAULT or not (folder / "records").exists():
        raise HostError(f"the probe itself failed: {first_error(done.log)}")
    if model:
        model.require_unchanged()
    records = list(_read_records(folder / "records")) or [death(None, done)]
    kind, _, detail, *_ = records[0]
    if kind == "load-error" and model and str(model.path) in detail and done.log.strip():
        return [(kind, None, first_error(done.log))], done  # the log callback did not hear why
    return records, done


def death(index: int | None, done: Finished) -> Record:
    return "died", index, done.status, done.log[-4096:]
