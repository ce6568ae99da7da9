"""Run one task on one build in a child process, and keep what it gives."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from llama_bisect.aspects import OWN_LOG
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

_FOLDER = Path(__file__).parent  # to import a child would load numpy
REPLAYING_CHILD = str(_FOLDER / "operations" / "saved.py")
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
    log: str = ""


@dataclass(frozen=True)
class Reply:
    """What a child has answered, or else how it has failed."""

    value: Any = None
    folder: Path | None = None
    """It holds the files that the child left, and its name is their digest."""
    failure: Observation | None = None
    is_recalled: bool = False
    log: str = ""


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
        timeout = None if task.noise else self.resources.settings.timeout  # noise is slow
        request = {"task": task, "timeout": timeout or _seconds_for(task, model)}
        request["is_timed"] = bool(metric)
        reply = self.ask(build, model, "child.py", request, "outputs", is_repeat)
        if reply.failure:
            return reply.failure
        answer = reply.value
        if metric:
            return probing.measured(metric, answer.seconds, answer.peak_bytes)
        assert reply.folder
        numbers = Numbers(reply.folder, answer.paths, are_logits=bool(task.to_generate))
        return Run(build, model, task, answer, numbers, reply.is_recalled, log=reply.log)

    def record(self, run: Run) -> Attachment | Observation:
        """Record a run's operations. An observation says why that cannot be done."""
        reply = self._on_operations(run, run, {"against": None}, "recordings")
        if reply.failure:
            return reply.failure
        assert reply.folder
        return Attachment(reply.folder.name, (reply.folder / INDEX, reply.folder / VALUES))

    def compare(
        self,
        old: Run,
        new: Run,
        is_repeat: bool = False,
        saves: bool = False,
        until: int | None = None,
    ) -> Operations | Observation:
        """Give each of the new run's operations the old run's inputs.

        With `until`, it stops after the block that holds this one of the old run's nodes.
        """
        if isinstance(recording := self.record(old), Observation):
            return recording
        has_a_gpu = {old.build.backend, new.build.backend} != {"cpu"}
        request = {"against": recording, "has_a_gpu": has_a_gpu, "saves": saves, "until": until}
        reply = self._on_operations(old, new, request, "operations", is_repeat)
        return reply.failure or replace(reply.value, saved=reply.folder and reply.folder / SAVED)

    def _on_operations(
        self, old: Run, new: Run, request: dict[str, Any], kind: str, is_repeat: bool = False
    ) -> Reply:
        task = replace(new.task, script=old.answer.script)
        request = request | {"task": task, "timeout": _PASSES * _seconds_for(task, new.model)}
        return self.ask(new.build, new.model, "operations/child.py", request, kind, is_repeat)

    def ask(
        self,
        build: Build,
        model: ModelFile | None,
        child: str,
        request: dict[str, Any],
        kind: str = "outputs",
        is_repeat: bool = False,
    ) -> Reply:
        """The files that the child leaves become an entry of this `kind` in the cache."""
        resources, host = self.resources, self.resources.host

        def make() -> list[probing.Record]:
            with host.cache.temporary() as scratch:
                outbox, patience = Outbox(scratch), resources.settings.timeout or 60
                work = partial(_run_here, host, build, model, child, request, outbox, patience)
                record = resources.provider.run_beside(build, work)
                if record[0] == "answer" and record[3]:  # most revisions give the same files
                    host.cache.put(kind, record[3], scratch / "numbers", None)
            return [record]

        key = model and model.key, child, request
        [record], is_recalled = probing.recall_or_run(resources, build, key, make, is_repeat)
        if record[0] == "wrong-input":
            raise WrongInput(record[2])
        if record[0] != "answer":
            return Reply(failure=probing.failure(record), is_recalled=is_recalled)
        _, _, value, digest, log = record
        entry = host.cache.get(kind, digest) if digest else None
        if digest and not entry:  # it was evicted
            return self.ask(build, model, child, request, kind, is_repeat=True)
        return Reply(value, entry.path if entry else None, is_recalled=is_recalled, log=log)


def _seconds_for(task: Task, model: ModelFile) -> float:
    ids = 2 * task.length or len(task.text) / _BYTES_PER_ID + 4 * task.to_generate
    return _SECONDS + _SECONDS_PER_GB_AND_ID * ids * model.size / 1e9


def threads_on(host: Host) -> int:
    return min(host.jobs, whole_cores())


def _run_here(
    host: Host,
    build: Build,
    model: ModelFile | None,
    child: str,
    request: dict[str, Any],
    outbox: Outbox,
    patience: float,
) -> probing.Record:
    if model:
        _require_memory(build, model)
        host.counts["probes"] += 1
    script, request = str(_FOLDER / child), request | {"files": model and model.files}
    [record], done = probing.run_child(host, build, model, script, request, outbox.path, patience)
    if task := request.get("task"):
        if task.lora:
            task.lora.require_unchanged()
        if record[0] == "answer":
            _require_device(build, task, done.log)
        elif trouble := OUT_OF_MEMORY.search(done.log[-4096:]):
            raise HostError(f"the model does not fit in this machine's memory ({trouble[0][:200]})")
    probing.blame_machine([record], (model.size if model else 0) + _WORKING_MEMORY)
    return (*record, probing.own_log(done.log)[OWN_LOG]) if record[0] == "answer" else record


def _require_memory(build: Build, model: ModelFile) -> None:
    """Weights that are mapped would load anyway, and then run so slowly as to pass for a hang."""
    size, available = model.size, available_memory()
    if build.backend == "cpu" and size > available:
        raise HostError(
            f"the model does not fit in this machine's memory: it takes {size / 1e9:.1f} GB,"
            f" and {available / 1e9:.1f} GB are available"
        )


def _require_device(build: Build, task: Task, log: str) -> None:
    is_asked_for = task.params["n_gpu_layers"] and task.params.get("devices") != "none"
    if build.backend != "cpu" and is_asked_for and used_a_device(log) is False:
        title = BACKENDS[build.backend].title
        raise HostError(f"the model ran on the CPU, not on {title}: check the driver")
