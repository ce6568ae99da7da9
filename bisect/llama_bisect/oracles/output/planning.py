"""Work out the task for a case on a build, and what the tasks will cost."""

import logging
import threading
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial

from llama_bisect.inputs.cases import Case
from llama_bisect.inputs.flags import ALL_LAYERS, PLACES
from llama_bisect.inputs.gguf_metadata import read_weights
from llama_bisect.inputs.model import ModelFile
from llama_bisect.inputs.settings import Value
from llama_bisect.observations import Job
from llama_bisect.oracles.output import models
from llama_bisect.oracles.output.placement import fit
from llama_bisect.oracles.output.running import Run, Runs, threads_on
from llama_bisect.oracles.output.tasks import Task
from llama_bisect.oracles.output.workloads import LONG, LONG_IDS, SHORT
from llama_bisect.quoting import counted
from llama_bisect.resources import Resources
from llama_build import Build

logger = logging.getLogger(__name__)

_PLACING = {"n_gpu_layers", "tensor_split", "split_mode", "devices", PLACES}
_IDS_OF_A_WORKLOAD = 60  # but for `long`, and with a single one counted as ten
_PASSES = 4  # the run, and those that measure its rounding and compare its operations
_WORTH_TELLING = 60  # seconds


class Planner:
    def __init__(self, resources: Resources) -> None:
        self._resources = resources
        self.open_lora = cache(partial(models.open_lora, resources.host))
        self._free: dict[str, list[int]] = {}
        self._asking = threading.Lock()

    def task(self, build: Build, model: ModelFile, case: Case, job: Job) -> Task:
        resources = self._resources
        settings = replace(resources.settings, params={**resources.settings.params, **job.params})
        cores = 1
        if not case.model:  # random models run side by side
            cores = resources.provider.run_beside(build, partial(threads_on, resources.host))
        defaults: dict[str, Value] = {"n_threads": cores, "n_threads_batch": cores}
        if build.backend == "cpu":
            defaults["n_gpu_layers"] = 0
        elif settings.params.keys() & _PLACING:
            defaults["n_gpu_layers"] = ALL_LAYERS
        else:
            weights = (each for file in model.files for each in read_weights(file).items())
            defaults |= fit({name: it.size for name, it in weights}, self._free_memory(build))
        task = models.task_for(case, model, settings, defaults)
        lora = settings.params.get("lora")
        return replace(task, lora=self.open_lora(str(lora))) if lora else task

    def _free_memory(self, build: Build) -> list[int]:
        """The devices are asked only once, so that every revision gets the same placement."""
        with self._asking:
            if build.backend not in self._free:
                runs, request = Runs(self._resources), {"timeout": 600}
                reply = runs.ask(build, None, "memory_child.py", request, is_repeat=True)
                self._free[build.backend] = list((reply.value or {}).values())
        return self._free[build.backend]


def tell_the_cost(first: Run, rest: Sequence[Case]) -> None:
    names = [case.workload for case in rest if case.workload != SHORT]
    ids = sum(LONG_IDS if name == LONG else _IDS_OF_A_WORKLOAD for name in names)
    if (seconds := _PASSES * ids * first.answer.seconds_for_an_id) > _WORTH_TELLING:
        logger.warning(
            "The workloads %s will take about %s for each endpoint; --workload narrows them",
            ", ".join(names),
            counted(round(seconds / 60), "minute"),
        )
