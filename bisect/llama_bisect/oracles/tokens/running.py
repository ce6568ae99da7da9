"""Run cases on one built library in a child process, and make observations of its records."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from llama_bisect.aspects import DECODE_FAILURE, DECODED, FAILURE, IDS, PIECES, Key
from llama_bisect.inputs.cases import Case, Kind, cases_key
from llama_bisect.inputs.metric import Metric
from llama_bisect.inputs.model import ModelFile
from llama_bisect.inputs.settings import Value
from llama_bisect.observations import Observation, Outcome, Probe
from llama_bisect.oracles import probing
from llama_bisect.oracles.probing import Record
from llama_bisect.oracles.tokens import child
from llama_bisect.oracles.tokens.facts import as_aspects
from llama_bisect.quoting import counted
from llama_build import Build, Host, LeftOut, Level
from llama_build.system.limits import CAN_FORK

# Unoptimised code takes about 5 s a megabyte, and a slow machine must not pass for a hang.
_SECONDS, _SECONDS_PER_MB = 60, 120
# Regular expressions take a few hundred bytes for each byte of text. A revision that wants
# more than this gets `bad_alloc`, which is its own crash, before the kernel kills at random.
_MEMORY, _MEMORY_PER_BYTE = 4 << 30, 500
_MAY_BE_SPECIAL = re.compile(rb"[<\[]")


@dataclass(frozen=True)
class Request:
    model: ModelFile
    cases: Sequence[Case]
    overrides: dict[str, Value]
    timeout: float | None
    metric: Metric | None

    @property
    def key(self) -> object:
        return self.model.key, cases_key(self.cases), sorted(self.overrides.items()), self.timeout

    @property
    def memory(self) -> int:
        return _MEMORY + _MEMORY_PER_BYTE * max(len(case.text) for case in self.cases)

    def for_the_child(self, first: int) -> dict[str, Any]:
        def packed(case: Case) -> tuple[object, ...]:
            text = None if case.kind == Kind.VOCABULARY else case.text
            seconds = self.timeout or _SECONDS + _SECONDS_PER_MB * len(case.text) / 1e6
            return text, case.add_special, case.parse_special, seconds

        return {
            "overrides": self.overrides,
            "cases": list(map(packed, self.cases)),
            "measure": self.metric and self.metric.text,
            "first": first,
            "fork": CAN_FORK,
            "load_timeout": max(self.timeout or 0, _SECONDS),
            "memory": self.memory,
        }


def run(host: Host, build: Build, request: Request) -> list[Record]:
    """Start a child, and another for the remaining cases whenever one dies."""
    host.counts["probes"] += 1
    records: list[Record] = []
    first, patience = 0, request.timeout or _SECONDS
    while first < len(request.cases):
        with host.cache.temporary() as scratch:
            job = request.model, child.__file__, request.for_the_child(first)
            new, done = probing.run_child(host, build, *job, scratch, patience)
        records += new
        if new[0][0] != "loaded":
            break
        first += sum(kind not in ("loaded", "ids") for kind, *_ in new)
        if first < len(request.cases):
            records.append(probing.death(first, done))
            first += 1
    probing.blame_machine(records, request.memory)
    return records


def _failure(record: Record, level: Level) -> Observation:
    wants_a_backend = record[0] == "load-error" and re.search("backend|device", record[2], re.I)
    if wants_a_backend and level == Level.LEAN:
        raise LeftOut("it wants a backend, and a lean build has none")
    return probing.failure(record)


def _undecoded(ids: tuple[int, ...], failure: Observation) -> Observation:
    how = failure.signal or failure.outcome
    summary = f"{counted(len(ids), 'token')}, but decoding failed ({how})"
    values: dict[Key[Any], Any] = {FAILURE: f"decoding: {how}", IDS: ids, DECODE_FAILURE: how}
    return Observation(Outcome.OK, values, detail=failure.detail, summary=summary)


def interpret(
    records: Sequence[Record], cases: Sequence[Case], level: Level, metric: Metric | None
) -> Probe:
    results: dict[int | None, Observation] = {}
    ids: dict[int, tuple[int, ...]] = {}
    parses = renders = True
    for record in records:
        kind, index, *values = record
        if kind == "loaded":
            parses, renders = values
        elif kind == "ids":
            ids[index] = tuple(values[0])
        elif kind == "costs" and metric:
            results[index] = probing.measured(metric, *values)
        elif kind == "facts":
            summary = "the vocabulary was read"
            results[index] = Observation(Outcome.OK, as_aspects(values[0]), summary=summary)
        elif kind == "text":
            # Until April 2024 a control token's piece could not be asked for, and came out empty.
            pieces = tuple(piece if piece or renders else None for piece in values[0])
            seen: dict[Key[Any], Any] = {IDS: ids[index], PIECES: pieces}
            if values[1] is not None:
                seen[DECODED] = values[1]
            results[index] = Observation(Outcome.OK, seen)
        elif index in ids:
            results[index] = _undecoded(ids[index], _failure(record, level))
        else:
            results[index] = _failure(record, level)
    notes: tuple[str, ...] = ()
    if not parses and any(c.parse_special and _MAY_BE_SPECIAL.search(c.text) for c in cases):
        notes = ("before November 2023, llama.cpp read special tokens as plain text",)
    failure_to_load = results.get(None)
    return Probe(tuple(failure_to_load or results[at] for at in range(len(cases))), level, notes)
