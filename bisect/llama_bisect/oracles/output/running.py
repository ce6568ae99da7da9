"""Run one task on one build in a child process, and keep what it gives."""

import pickle
import re
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from threading import Lock

from llama_bisect.inputs.metric import Metric
from llama_bisect.inputs.model import ModelFile
from llama_bisect.observations import Observation, Outcome
from llama_bisect.oracles import probing
from llama_bisect.oracles.output.tasks import Answer, Task
from llama_bisect.providers.base import Outbox, Provider
from llama_build import Build, Host, HostError, LeftOut
from llama_build.backends import BACKENDS, used_a_device
from llama_build.cache import digest
from llama_build.errors import first_error
from llama_build.system.limits import available_memory, memory_limits, whole_cores

_CHILD = str(Path(__file__).with_name("child.py"))  # to import it would load numpy
_RECIPE = 2  # part of the key: raise it when the child would answer a task otherwise
# A slow machine must not pass for a hang. Two cores take about 15 s for each gigabyte of weights
# and each hundred ids; a GPU that is emulated takes twenty times as long.
_SECONDS, _SECONDS_PER_GB_AND_ID = 600, 5
_BYTES_PER_ID = 3
_WORKING_MEMORY = 4 << 30  # besides the weights; under a lower `ulimit` no failure is believed
_OUT_OF_MEMORY = re.compile(
    r".*(bad_alloc|(cannot|failed to|unable to) allocate|out of memory|OutOf\w+Memory"
    r"|insufficient memory|mmap failed).*",
    re.IGNORECASE,
)


class WrongInput(Exception):
    """The prompt or a parameter does not suit this revision, and perhaps none."""


@dataclass(frozen=True)
class Setup:
    """All that a run depends on, besides its task."""

    build: Build
    model: ModelFile


@dataclass(frozen=True)
class Run:
    setup: Setup
    task: Task
    key: str
    answer: Answer
    numbers: Path


@dataclass
class Runs:
    host: Host
    provider: Provider
    timeout: float | None
    _one_model: Lock = field(default_factory=Lock)

    def run(self, setup: Setup, task: Task, attempt: int = 0) -> Run | Observation:
        """A failure is an observation. Raises `LeftOut`, `WrongInput` and `HostError`."""
        cache, build = self.host.cache, setup.build
        conditions = (_RECIPE, build.backend, self.timeout, memory_limits())
        key = digest(build.key, setup.model.key, conditions, task, attempt)
        with self._one_model:
            record = self._recall(key) or self._make(key, setup, task)
        if record[0] != "answer":
            return _failure(record)
        numbers = cache.get("outputs", record[2].bits)
        assert numbers
        return Run(setup, task, key, record[2], numbers.path)

    def measure(self, setup: Setup, task: Task, metric: Metric) -> Observation:
        """Like `run`, but nothing is recalled or kept."""
        with self._one_model, self.host.cache.temporary() as scratch:
            record = self._run_child(setup, task, scratch)
        if record[0] != "answer":
            return _failure(record)
        answer: Answer = record[2]
        return Observation(Outcome.OK, readings=metric.read(answer.seconds, answer.peak_bytes))

    def _recall(self, key: str) -> probing.Record | None:
        cache = self.host.cache
        if not (entry := cache.get("probes", key)):
            return None
        if entry.facts and not cache.get("outputs", entry.facts):  # its numbers were evicted
            cache.discard(entry)
            return None
        return next(probing.read_records(entry.path / "records"))

    def _make(self, key: str, setup: Setup, task: Task) -> probing.Record:
        cache = self.host.cache
        with cache.temporary() as scratch:
            record = self._run_child(setup, task, scratch)
            bits = record[2].bits if record[0] == "answer" else None
            if bits:  # most revisions give the same ones, which are kept once
                cache.put("outputs", bits, scratch / "numbers", None)
        if probing.lasts(record):
            with cache.temporary() as folder:
                (folder / "records").write_bytes(pickle.dumps(record))
                cache.put("probes", key, folder, bits)
        return record

    def _seconds(self, model: ModelFile, task: Task) -> float:
        if self.timeout and not (task.noise or task.trace):  # those are our own, slower runs
            return self.timeout
        ids = len(task.text) / _BYTES_PER_ID + 4 * task.to_generate
        return _SECONDS + _SECONDS_PER_GB_AND_ID * ids * model.size / 1e9

    def _run_child(self, setup: Setup, task: Task, scratch: Path) -> probing.Record:
        seconds, patience = self._seconds(setup.model, task), self.timeout or 60
        work = partial(_run_here, self.host, setup, task, Outbox(scratch), seconds, patience)
        return self.provider.run_beside(setup.build, work)


def threads_on(host: Host) -> int:
    return min(host.jobs, whole_cores())


def _run_here(
    host: Host, setup: Setup, task: Task, outbox: Outbox, seconds: float, patience: float
) -> probing.Record:
    build, model = setup.build, setup.model
    probing.require_library(build)
    _require_memory(setup)
    host.counts["probes"] += 1
    request = {
        "task": task,
        "library": str(build.library),
        "model": str(model.path),
        "timeout": seconds,
    }
    records, done = probing.run_child(
        host, build, _CHILD, pickle.dumps(request), outbox.path, patience
    )
    model.require_unchanged()
    record = records[0] if records else ("died", None, done.status, done.log[-4096:])
    if record[0] == "load-error" and str(model.path) in record[2] and done.log.strip():
        record = "load-error", None, first_error(done.log)  # where the log callback hears none
    if record[0] == "answer":
        _require_device(build, task, done.log)
    elif trouble := _OUT_OF_MEMORY.search(done.log[-4096:]):
        raise HostError(f"the model does not fit in this machine's memory ({trouble[0][:200]})")
    probing.blame_machine([record], model.size + _WORKING_MEMORY)
    return record


def _failure(record: probing.Record) -> Observation:
    kind, _, *values = record
    if kind == "died":
        return probing.death(*values)
    if kind == "unusable":
        raise LeftOut(values[0])
    if kind == "wrong-input":
        raise WrongInput(values[0])
    return Observation(Outcome(kind), detail=values[0])


def _require_memory(setup: Setup) -> None:
    """Weights that are mapped would load anyway, and then run so slowly as to pass for a hang."""
    size, available = setup.model.size, available_memory()
    if setup.build.backend == "cpu" and size > available:
        raise HostError(
            f"the model does not fit in this machine's memory: it takes {size / 1e9:.1f} GB,"
            f" and {available / 1e9:.1f} GB are available"
        )


def _require_device(build: Build, task: Task, log: str) -> None:
    if build.backend != "cpu" and task.params["n_gpu_layers"] and used_a_device(log) is False:
        title = BACKENDS[build.backend].title
        raise HostError(f"the model ran on the CPU, not on {title}: check the driver")
