"""Run one task on one build in a child process, and keep what it gives."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from llama_bisect.inputs.metric import Metric
from llama_bisect.inputs.model import ModelFile
from llama_bisect.observations import Observation
from llama_bisect.oracles import probing
from llama_bisect.oracles.output.logits import Numbers
from llama_bisect.oracles.output.operations.findings import SAVED, Operations
from llama_bisect.oracles.output.tasks import INDEX, VALUES, Answer, Task
from llama_bisect.providers.base import Attachment, Outbox
from llama_bisect.resources import Resources
from llama_build import Build, Host, HostError
from llama_build.backends import BACKENDS, used_a_device
from llama_build.errors import OUT_OF_MEMORY
from llama_build.system.limits import available_memory, whole_cores

_CHILD = Path(__file__).with_name("child.py")  # to import it would load numpy
_COMPARING_CHILD = Path(__file__).parent / "operations" / "child.py"
REPLAYING_CHILD = str(_COMPARING_CHILD.with_name("saved.py"))
# A slow machine must not pass for a hang. Two cores take about 15 s for each gigabyte of weights
# and each hundred ids; a GPU that is emulated takes twenty times as long.
_SECONDS, _SECONDS_PER_GB_AND_ID = 600, 5
_PASSES = 5  # that a comparison of operations may make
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
        make = partial(self._make, build, model, _CHILD, {"task": task}, "outputs")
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

    def record(self, run: Run, is_repeat: bool = False) -> Attachment | Observation:
        """Record a run's operations. An observation says why that cannot be done."""
        cache, task = self.resources.host.cache, replace(run.task, script=run.answer.script)
        request = {"task": task, "against": None}
        make = partial(self._make, run.build, run.model, _COMPARING_CHILD, request, "recordings")
        key = run.model.key, request
        [record], _ = probing.recall_or_run(self.resources, run.build, key, make, is_repeat)
        if record[0] != "answer":
            return probing.failure(record)
        if not (entry := cache.get("recordings", record[2])):  # it was evicted
            return self.record(run, is_repeat=True)
        return Attachment(record[2], (entry.path / INDEX, entry.path / VALUES))

    def compare(
        self, old: Run, new: Run, is_repeat: bool = False, saves: bool = False
    ) -> Operations | Observation:
        """Give each of the new run's operations the old run's inputs."""
        if isinstance(recording := self.record(old), Observation):
            return recording
        has_a_gpu = {old.build.backend, new.build.backend} != {"cpu"}
        task = replace(new.task, script=old.answer.script)
        request = {"task": task, "against": recording, "has_a_gpu": has_a_gpu, "saves": saves}
        make = partial(self._make, new.build, new.model, _COMPARING_CHILD, request, "operations")
        key = new.model.key, task, recording.key, has_a_gpu
        [record], _ = probing.recall_or_run(
            self.resources, new.build, key, make, is_repeat or saves
        )
        return record[2] if record[0] == "answer" else probing.failure(record)

    def saved_operation(self, compared: Operations) -> Path | None:
        entry = compared.saved and self.resources.host.cache.get("operations", compared.saved)
        return entry.path / SAVED if entry else None

    def _make(
        self, build: Build, model: ModelFile, child: Path, request: dict[str, Any], kind: str
    ) -> list[probing.Record]:
        """The files that the child leaves become an entry of this `kind` in the cache."""
        host, timeout, task = self.resources.host, self.resources.settings.timeout, request["task"]
        ids = 2 * task.length or len(task.text) / _BYTES_PER_ID + 4 * task.to_generate
        seconds = _SECONDS + _SECONDS_PER_GB_AND_ID * ids * model.size / 1e9
        if child == _COMPARING_CHILD:
            seconds *= _PASSES
        elif timeout and not task.noise:  # the others are our own, slower runs
            seconds = timeout
        request = request | {"timeout": seconds}
        with host.cache.temporary() as scratch:
            outbox, patience = Outbox(scratch), timeout or 60
            script = child.relative_to(_CHILD.parent)  # a worker has it elsewhere
            work = partial(_run_here, host, build, model, script, request, outbox, patience)
            record = self.resources.provider.run_beside(build, work)
            # Most revisions give the same files, which are kept once.
            if record[0] == "answer" and (digest := _digest_in(record[2])):
                host.cache.put(kind, digest, scratch / "numbers", None)
        return [record]


def _digest_in(answer: Answer | Operations | str) -> str:
    if isinstance(answer, Operations):
        return answer.saved
    return answer if isinstance(answer, str) else answer.bits


def threads_on(host: Host) -> int:
    return min(host.jobs, whole_cores())


def _run_here(
    host: Host,
    build: Build,
    model: ModelFile,
    child: Path,
    request: dict[str, Any],
    outbox: Outbox,
    patience: float,
) -> probing.Record:
    _require_memory(build, model)
    host.counts["probes"] += 1
    script, request = str(_CHILD.parent / child), request | {"files": model.files}
    [record], done = probing.run_child(host, build, model, script, request, outbox.path, patience)
    if record[0] == "answer":
        _require_device(build, request["task"], done.log)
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
