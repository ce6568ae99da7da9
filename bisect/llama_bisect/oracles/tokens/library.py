"""Run cases on one built library in a child process, and keep the observations."""

import pickle
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from llama_bisect.inputs.cases import Case, Kind, cases_key
from llama_bisect.inputs.metric import Metric
from llama_bisect.inputs.model import ModelFile
from llama_bisect.inputs.settings import Value
from llama_bisect.observations import Observation, Outcome, Probe
from llama_bisect.oracles.probing import (
    Record,
    blame_machine,
    death,
    lasts,
    read_records,
    require_library,
    run_child,
)
from llama_bisect.oracles.tokens import child
from llama_build import Build, Host, LeftOut, Level
from llama_build.cache import digest
from llama_build.errors import first_error
from llama_build.process import Finished
from llama_build.system.limits import CAN_FORK, memory_limits

# Unoptimised code takes about 5 s a megabyte, and a slow machine must not pass for a hang.
_SECONDS, _SECONDS_PER_MB = 60, 120
# Regular expressions take a few hundred bytes for each byte of text. A revision that wants
# more than this gets `bad_alloc`, which is its own crash, before the kernel kills at random.
_MEMORY, _MEMORY_PER_BYTE = 4 << 30, 500
_MAY_BE_SPECIAL = re.compile(rb"[<\[]")


def _memory_for(cases: Sequence[Case]) -> int:
    return _MEMORY + _MEMORY_PER_BYTE * max(len(case.text) for case in cases)


def _failure(kind: str, values: Sequence[Any], level: Level) -> Observation:
    if kind == "died":
        return death(*values)
    if kind == "unusable":
        raise LeftOut(values[0])
    wants_a_backend = kind == "load-error" and re.search("backend|device", values[0], re.I)
    if wants_a_backend and level == Level.LEAN:
        raise LeftOut("it wants a backend, and a lean build has none")
    return Observation(Outcome(kind), detail=values[0])


def _interpret(
    records: Sequence[Record],
    cases: Sequence[Case],
    level: Level,
    model: ModelFile,
    metric: Metric | None,
) -> Probe:
    results: dict[int | None, Observation] = {}
    parses = renders = True
    for kind, index, *values in records:
        if kind == "loaded":
            parses, renders = values
        elif kind == "ids":
            results[index] = Observation(Outcome.OK, tuple(values[0]))
        elif kind == "costs" and metric:
            results[index] = Observation(Outcome.OK, readings=metric.read(*values))
        elif kind == "facts":
            results[index] = Observation(Outcome.OK, facts=values[0])
        elif kind == "text":
            pieces, decoded = values
            results[index] = Observation(Outcome.OK, results[index].ids, tuple(pieces), decoded)
        elif index in results:  # the ids came back
            failure = _failure(kind, values, level)
            how = failure.signal or failure.outcome
            ids = results[index].ids
            results[index] = Observation(Outcome.OK, ids, detail=failure.detail, decode_failure=how)
        else:
            results[index] = _failure(kind, values, level)
    failure_to_load = results.get(None)
    observations = tuple(failure_to_load or results[index] for index in range(len(cases)))
    notes: tuple[str, ...] = ()
    if not parses and any(
        case.parse_special and _MAY_BE_SPECIAL.search(case.text) for case in cases
    ):
        notes = ("before November 2023, llama.cpp read special tokens as plain text",)
    return Probe(observations, level, notes, model, renders)


@dataclass(frozen=True)
class LibraryProber:
    host: Host
    overrides: dict[str, Value]
    timeout: float | None
    metric: Metric | None = None

    def probe(self, build: Build, model: ModelFile, cases: Sequence[Case], attempt: int) -> Probe:
        """Raise `LeftOut` if the build lacks something. Each `attempt` is a sample of its own."""
        require_library(build)
        cache = self.host.cache
        conditions = (build.backend, sorted(self.overrides.items()), self.timeout, memory_limits())
        key = digest(build.key, model.key, conditions, cases_key(cases), attempt)
        with cache.making("probes", key):
            if not self.metric and (entry := cache.get("probes", key)):
                records = list(read_records(entry.path / "records"))
            else:
                records = self._run(build, model, cases)
                model.require_unchanged()
                blame_machine(records, _memory_for(cases))
                if not self.metric and all(map(lasts, records)):
                    with cache.temporary() as folder:
                        (folder / "records").write_bytes(b"".join(map(pickle.dumps, records)))
                        cache.put("probes", key, folder, None)
        return _interpret(records, cases, build.level, model, self.metric)

    def _request(self, build: Build, model: ModelFile, cases: Sequence[Case], first: int) -> bytes:
        def seconds(case: Case) -> float:
            return self.timeout or _SECONDS + _SECONDS_PER_MB * len(case.text) / 1e6

        def text(case: Case) -> bytes | None:
            return None if case.kind == Kind.VOCABULARY else case.text

        request = {
            "library": str(build.library),
            "model": str(model.path),
            "overrides": self.overrides,
            "cases": [(text(c), c.add_special, c.parse_special, seconds(c)) for c in cases],
            "measure": bool(self.metric),
            "first": first,
            "fork": CAN_FORK,
            "load_timeout": max(self.timeout or 0, _SECONDS),
            "memory": _memory_for(cases),
        }
        return pickle.dumps(request)

    def _run_child(self, build: Build, request: bytes) -> tuple[list[Record], Finished]:
        with self.host.cache.temporary() as scratch:
            patience = self.timeout or _SECONDS
            return run_child(self.host, build, child.__file__, request, scratch, patience)

    def _run(self, build: Build, model: ModelFile, cases: Sequence[Case]) -> list[Record]:
        """Start a child, and another for the remaining cases whenever one dies."""
        self.host.counts["probes"] += 1
        records: list[Record] = []
        first = 0
        while first < len(cases):
            new, done = self._run_child(build, self._request(build, model, cases, first))
            last_words = done.log[-4096:]
            if not new:  # it died while loading
                return [("died", None, done.status, last_words)]
            kind, _, detail, *_ = new[0]
            if kind == "load-error" and str(model.path) in detail and done.log.strip():
                return [(kind, None, first_error(done.log))]  # eras without a log callback
            if kind != "loaded":
                return new
            records += new
            first += sum(kind not in ("loaded", "ids") for kind, *_ in new)
            if first < len(cases):
                records.append(("died", first, done.status, last_words))
                first += 1
        return records
