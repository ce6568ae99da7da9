"""Run cases on one built library in a child process, and keep the observations."""

import os
import pickle
import re
import signal
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from llama_bisect.inputs.cases import Case, cases_key
from llama_bisect.inputs.model import ModelFile
from llama_bisect.inputs.settings import Value
from llama_bisect.observations import Observation, Outcome, Probe, ending
from llama_bisect.oracles.tokens import child
from llama_build import Build, Host, HostError, LeftOut, Level
from llama_build.cache import digest
from llama_build.errors import first_error
from llama_build.native.link import LEFT_OUT_MARK

# Unoptimised code takes about 5 s a megabyte, and a slow machine must not pass for a hang.
_SECONDS, _SECONDS_PER_MB = 60, 120
# Regular expressions take a few hundred bytes for each byte of text. A revision that wants
# more than this gets `bad_alloc`, which is its own crash, before the kernel kills at random.
_MEMORY, _MEMORY_PER_BYTE = 4 << 30, 500

Records = list[tuple[Any, ...]]


def _read_records(path: Path) -> Iterator[tuple[Any, ...]]:
    with path.open("rb") as file:
        while file.peek(1):
            yield pickle.load(file)


def _death(status: int, output: str) -> Observation:
    if LEFT_OUT_MARK in output:
        raise LeftOut(f"it reaches {output.rpartition(LEFT_OUT_MARK)[2].strip()}")
    if status == -signal.SIGKILL:
        raise HostError("a probe was killed, probably for lack of memory")
    if status == -signal.SIGALRM:
        return Observation(Outcome.TIMEOUT)
    lines = [line.strip() for line in output.splitlines() if line.strip()]
    telling = [line for line in lines if "what():" in line or "ASSERT" in line or "fatal" in line]
    return Observation(
        Outcome.CRASH, signal=ending(status), detail="".join((telling or lines)[-1:])[:300]
    )


def _interpret(records: Records, count: int, build: Build, model: ModelFile) -> Probe:
    results: dict[int | None, Observation] = {}
    parses = renders = True
    lean = build.level == Level.LEAN
    for kind, index, *values in records:
        if kind == "unusable":
            raise LeftOut(values[0])
        if kind == "load-error" and lean and re.search("backend|device", values[0], re.IGNORECASE):
            raise LeftOut("it wants a backend, and a lean build has none")
        if kind == "loaded":
            parses, renders = values
        elif kind == "ids":
            results[index] = Observation(Outcome.OK, tuple(values[0]))
        elif kind == "text":
            results[index] = Observation(
                Outcome.OK, results[index].ids, tuple(values[0]), values[1]
            )
        else:
            failure = (
                _death(*values) if kind == "died" else Observation(Outcome(kind), detail=values[0])
            )
            if index in results:
                how = failure.signal or failure.outcome
                failure = Observation(
                    Outcome.OK, results[index].ids, detail=failure.detail, decode_failure=how
                )
            results[index] = failure
    notes = () if parses else ("before November 2023, llama.cpp read special tokens as plain text",)
    return Probe(
        tuple(results.get(None) or results[i] for i in range(count)),
        build.level,
        notes,
        model,
        renders,
    )


@dataclass
class LibraryProber:
    host: Host
    overrides: dict[str, Value]
    timeout: float | None
    _timed_out: dict[str, Probe] = field(default_factory=dict)
    """Time-outs depend on the machine's load, so they last for this run only."""

    def probe(self, build: Build, model: ModelFile, cases: Sequence[Case], attempt: int) -> Probe:
        """Raise `LeftOut` if the build lacks something. Each `attempt` is a sample of its own."""
        cache = self.host.cache
        key = digest(
            build.key, model.key, sorted(self.overrides.items()), cases_key(cases), attempt
        )
        with cache.making("probes", key):
            if key in self._timed_out:
                return self._timed_out[key]
            if entry := cache.get("probes", key):
                return _interpret(
                    list(_read_records(entry.path / "records")), len(cases), build, model
                )
            with cache.temporary() as folder:
                records = self._run(build, model, cases, folder)
                statuses = {record[2] for record in records if record[0] == "died"}
                unusable = any(record[0] == "unusable" for record in records)
                if not unusable and not statuses & {-signal.SIGALRM, -signal.SIGKILL}:
                    cache.put("probes", key, folder, None)
            probe = _interpret(records, len(cases), build, model)
            if -signal.SIGALRM in statuses:
                self._timed_out[key] = probe
            return probe

    def _run(self, build: Build, model: ModelFile, cases: Sequence[Case], folder: Path) -> Records:
        def seconds(case: Case) -> float:
            return self.timeout or _SECONDS + _SECONDS_PER_MB * len(case.text) / 1e6

        request = {
            "library": str(build.library),
            "model": str(model.path),
            "overrides": self.overrides,
            "cases": [(c.text, c.add_special, c.parse_special, seconds(c)) for c in cases],
            "load_timeout": max(self.timeout or 0, _SECONDS),
            "memory": _MEMORY + _MEMORY_PER_BYTE * max(len(case.text) for case in cases),
        }
        env = {
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, filter(None, sys.path))),
            "LLAMA_BISECT_CACHE": str(self.host.cache.root),
            "GGML_NO_BACKTRACE": "1",
            # The build's own libggml must win over any that the user's settings would load.
            "LD_LIBRARY_PATH": os.pathsep.join(
                filter(None, [str(build.library.parent), os.getenv("LD_LIBRARY_PATH")])
            ),
        }
        path = folder / "records"
        with self.host.cache.temporary() as scratch:
            (scratch / "request").write_bytes(pickle.dumps(request))
            command: list[str | Path] = [
                sys.executable,
                "-P",
                child.__file__,
                "request",
                path,
            ]
            done = self.host.runner.run(command, cwd=scratch, env=env)
        self.host.counts["probes"] += 1
        if done.status == child.OUR_FAULT or not path.exists():
            raise HostError(f"the probe itself failed: {first_error(done.log)}")
        records = list(_read_records(path))
        if not records:
            records = [("died", None, done.status, done.log[-4096:])]
        elif done.status:
            raise HostError(f"the probe itself ended with {ending(done.status)}")
        elif (
            records[0][0] == "load-error" and str(model.path) in records[0][2] and done.log.strip()
        ):
            records = [("load-error", None, first_error(done.log))]  # eras without a log callback
        else:
            return records
        path.write_bytes(pickle.dumps(records[0]))
        return records
