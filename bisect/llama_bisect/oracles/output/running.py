"""Run one task on one build in a child process, and keep what it gives."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

from llama_bisect.inputs.metric import Metric
from llama_bisect.inputs.model import ModelFile
from llama_bisect.observations import Observation
from llama_bisect.oracles import probing
from llama_bisect.oracles.output.logits import Numbers
from llama_bisect.oracles.output.tasks import Answer, Task
from llama_bisect.providers.base import Outbox
from llama_bisect.resources import Resources
from llama_build import Build, Host, HostError
from llama_build.backends import BACKENDS, used_a_device
from llama_build.errors import OUT_OF_MEMORY
from llama_build.system.limits import available_memory, whole_cores

_CHILD = str(Path(__file__).with_name("child.py"))  # to import it would load numpy
# A slow machine must not pass for a hang. Two cores take about 15 s for each gigabyte of weights
# and each hundred ids; a GPU that is emulated takes twenty times as long.
_SECONDS, _SECONDS_PER_GB_AND_ID = 600, 5
_BYTES_PER_ID = 3
_WORKING_MEMORY = 4 << 30  # besides the weights; under a lower `ulimit` no failure is believed


class WrongInput(Exception):
    """The prompt or a parameter does not suit this revision, and perhaps none."""


@dataclass(frozen=True)
class Run:
    build: Build
    model: ModelFile
    task: Task
    answer: Answer
    numbers: Numbers
    is_recalled: bool = False
    name: str = ""


@dataclass(frozen=True)
class Runs:
    resources: Resources

    def run(
        self,
        build: Build,
        model: ModelFile,
        task: Task,
        is_repeat: bool = False,
        metric: Metric | None = None,
    ) -> Run | Observation:
        """A failure or a measurement is an observation. Raises `LeftOut` and `WrongInput`."""
        resources, cache = self.resources, self.resources.host.cache
        request = model.key, task, resources.settings.timeout
        make = partial(self._make, build, model, task)
        [record], is_recalled = probing.recall_or_run(resources, build, request, make, is_repeat)
        kind, _, answer, *_ = record
        if kind == "wrong-input":
            raise WrongInput(answer)
        if kind != "answer":
            return probing.failure(record)
        if metric:
            return probing.measured(metric, answer.seconds, answer.peak_bytes)
        if not (entry := cache.get("outputs", answer.bits)):  # they were evicted
            return self.run(build, model, task, is_repeat=True)
        numbers = Numbers(entry.path, answer.paths, are_logits=bool(task.to_generate))
        return Run(build, model, task, answer, numbers, is_recalled)

    def _make(self, build: Build, model: ModelFile, task: Task) -> list[probing.Record]:
        host, timeout = self.resources.host, self.resources.settings.timeout
        ids = len(task.text) / _BYTES_PER_ID + 4 * task.to_generate
        seconds = _SECONDS + _SECONDS_PER_GB_AND_ID * ids * model.size / 1e9
        if timeout and not (task.noise or task.trace):  # those are our own, slower runs
            seconds = timeout
        with host.cache.temporary() as scratch:
            outbox, patience = Outbox(scratch), timeout or 60
            work = partial(_run_here, host, build, model, task, outbox, seconds, patience)
            record = self.resources.provider.run_beside(build, work)
            if record[0] == "answer":  # most revisions give the same numbers, which are kept once
                host.cache.put("outputs", record[2].bits, scratch / "numbers", None)
        return [record]


def threads_on(host: Host) -> int:
    return min(host.jobs, whole_cores())


def _run_here(
    host: Host,
    build: Build,
    model: ModelFile,
    task: Task,
    outbox: Outbox,
    seconds: float,
    patience: float,
) -> probing.Record:
    _require_memory(build, model)
    host.counts["probes"] += 1
    request = {"task": task, "timeout": seconds}
    [record], done = probing.run_child(host, build, model, _CHILD, request, outbox.path, patience)
    if record[0] == "answer":
        _require_device(build, task, done.log)
    elif trouble := OUT_OF_MEMORY.search(done.log[-4096:]):
        raise HostError(f"the model does not fit in this machine's memory ({trouble[0][:200]})")
    probing.blame_machine([record], model.size + _WORKING_MEMORY)
    return record


def _require_memory(build: Build, model: ModelFile) -> None:
    """Weights that are mapped would load anyway, and then run so slowly as to pass for a hang."""
    size, available = model.size, available_memory()
    if build.backend == "cpu" and size > available:
        raise HostError(
            f"the model does not fit in this machine's memory: it takes {size / 1e9:.1f} GB,"
            f" and {available / 1e9:.1f} GB are available"
        )


def _require_device(build: Build, task: Task, log: str) -> None:
    if build.backend != "cpu" and task.params["n_gpu_layers"] and used_a_device(log) is False:
        title = BACKENDS[build.backend].title
        raise HostError(f"the model ran on the CPU, not on {title}: check the driver")
