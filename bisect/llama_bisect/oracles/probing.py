"""Run a script on a build's library in a child process, and tell whose fault a failure is.

The script gets two paths: a pickled request, and a file to which it appends pickled records.
"""

import pickle
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from llama_bisect.observations import Observation, Outcome
from llama_build import Build, Host, HostError, Untestable
from llama_build.errors import blame_limits, blame_loader, blame_log, blame_signal, first_error
from llama_build.native.lean.link import LEFT_OUT_MARK, require_nothing_left_out
from llama_build.process import Finished, import_path
from llama_build.system.signals import OUR_FAULT, TIMED_OUT, ending

Record = tuple[Any, ...]
"""`(kind, case index, *values)`, as a child writes them."""


def read_records(path: Path) -> Iterator[Record]:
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


def lasts(record: Record) -> bool:
    """A time-out depends on the machine's load, and a load error on files outside the key."""
    kind, _, *values = record
    return kind not in ("unusable", "load-error") and (kind, values[0]) != ("died", TIMED_OUT)


def death(status: int, output: str) -> Observation:
    require_nothing_left_out(output)
    if status == TIMED_OUT:
        return Observation(Outcome.TIMEOUT)
    lines = [line.strip() for line in output.splitlines() if line.strip()] or [""]
    telling = [line for line in lines if "what():" in line or "ASSERT" in line or "fatal" in line]
    return Observation(Outcome.CRASH, signal=ending(status), detail=(telling or lines)[-1][:300])


def require_library(build: Build) -> None:
    if not build.library.exists():
        raise Untestable("it has no shared libllama, so only --exec can watch it")


def run_child(
    host: Host, build: Build, script: str, request: bytes, folder: Path, patience: float
) -> tuple[list[Record], Finished]:
    """The child works in `folder`."""
    env = {**build.environment(), **import_path(), "LLAMA_BISECT_CACHE": str(host.cache.root)}
    command = [sys.executable, "-P", script, "request", "records"]
    (folder / "request").write_bytes(request)
    done = host.runner.run(command, cwd=folder, env=env, patience=patience)
    blame_signal("a probe", done.status)
    if done.status == OUR_FAULT or not (folder / "records").exists():
        raise HostError(f"the probe itself failed: {first_error(done.log)}")
    return list(read_records(folder / "records")), done
