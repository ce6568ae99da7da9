"""The child that records a baseline's operations, or compares a revision's with a recording."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

from llama_bindings import Tensor, UnsupportedError
from llama_bindings.operation import Operation
from llama_bisect.inputs.gguf_metadata import Weight, read_weights
from llama_bisect.oracles.output.divergence import Numbers
from llama_bisect.oracles.output.opening import (
    NUMBERS,
    answer_and_end,
    open_model,
    outputs_of,
    serve_a_model,
)
from llama_bisect.oracles.output.operations.bounds import Bounds
from llama_bisect.oracles.output.operations.findings import SAVED, Finding, Operations
from llama_bisect.oracles.output.operations.forcing import Forcing, Kernel
from llama_bisect.oracles.output.operations.fusion import Fusing
from llama_bisect.oracles.output.operations.graph import does_work
from llama_bisect.oracles.output.operations.recording import (
    Feed,
    Recorder,
    Recording,
)
from llama_bisect.oracles.output.operations.saved import Saved, operation_of
from llama_bisect.oracles.output.operations.textbook import Textbook
from llama_bisect.oracles.output.steps import Batch, Edit, Step
from llama_bisect.oracles.output.tasks import VALUES, Task
from llama_bisect.oracles.output.workloads import LONG, SHORT

_MOST_IDS = 4096
_MOST_BYTES, _MOST_BYTES_OF_ANOTHER = 700 << 20, 128 << 20  # for `short`, and any other workload
_MOST_KEPT = {SHORT: 128, LONG: 16}  # tokens of a batch; the other workloads keep all
_STEPS = 2
_MOST_PASSES = 4
_ROOM = 0.8  # of a recording's bytes; the rest is for tensors that grow faster than the tokens


class _Pass(Protocol):
    def start(self, feed: Feed) -> None: ...
    def wants(self, tensor: Tensor) -> bool: ...
    def see(self, tensor: Tensor) -> None: ...
    def finish(self, output: Numbers | None) -> None: ...


class _Weighing:
    """Adds up the bytes of the tensors, and computes them undisturbed."""

    size = 0

    def start(self, feed: Feed) -> None:
        pass

    def wants(self, tensor: Tensor) -> bool:
        if does_work(tensor) and tensor.base is tensor:
            self.size += 4 * math.prod(tensor.shape)
        return False

    def see(self, tensor: Tensor) -> None:
        pass

    def finish(self, output: Numbers | None) -> None:
        self.size += 0 if output is None else output.nbytes


class _Saving(Forcing):
    def __init__(
        self, recording: Recording, bounds: Bounds, wanted: Finding, weights: dict[str, Weight]
    ) -> None:
        super().__init__(recording, bounds)
        self._wanted, self._weights = wanted, weights
        self._operation: Operation | None = None

    def wants(self, tensor: Tensor) -> bool:
        is_wanted = super().wants(tensor)
        if self.node and self.node.index == self._wanted.index:
            self._operation = operation_of(tensor, self._weights)
        return is_wanted

    def see(self, tensor: Tensor) -> None:
        if self._operation and (after := self._feed.read(tensor)) is not None:
            assert self._wanted.twin is not None
            before, rows = self._recording.values(self._wanted.twin), self._feed.rows(after.shape)
            outputs = before.reshape(rows, -1), after.reshape(rows, -1)
            Saved(self._operation, *outputs, self._wanted.statement()).write(NUMBERS / SAVED)
            self._operation = None
        super().see(tensor)


class _Stopping(Forcing):
    """It ends the child, since no hook keeps llama.cpp from computing a graph's other splits."""

    def __init__(self, recording: Recording, bounds: Bounds, until: int) -> None:
        super().__init__(recording, bounds)
        self._until = until

    def see(self, tensor: Tensor) -> None:
        super().see(tensor)
        if (end := self.ends.get(self._asked)) and end.twin.index >= self._until:
            answer_and_end(self.so_far())

    def so_far(self) -> Operations:
        findings = _grouped(list(self.findings.values()))
        return Operations(tuple(findings), self.compared, self.largest)


class _Runner:
    def __init__(self, task: Task, model: str, library: str) -> None:
        assert task.script
        self._task, self._script = task, task.script
        self._pass: _Pass = _Weighing()
        self._model = open_model(
            task,
            task.script.prompt,
            model,
            library,
            hook=lambda tensor: self._pass.see(tensor),
            hook_filter=lambda tensor: self._pass.wants(tensor),
        )

    def run(self, each: _Pass, feeds: Sequence[Feed]) -> None:
        self._pass, model = each, self._model
        model.reset()
        for feed in feeds:
            if feed.size > model.graph_size:
                raise UnsupportedError("it computes fewer ids at once than the baseline does")
            each.start(feed)
            for edit in feed.edits:
                edit.apply(model)
            output = None
            if feed.is_for_the_encoder:
                model.encode(feed.sequences[0])
            else:
                last = feed.outputs // len(feed.sequences)
                output = outputs_of(model, self._task, feed.sequences, last)
            each.finish(output)

    @property
    def most_bytes(self) -> int:
        return _MOST_BYTES if self._task.workload == SHORT else _MOST_BYTES_OF_ANOTHER

    def plan(self) -> list[Feed]:
        """One graph for each feed, with as many of its tokens kept as fit."""
        workload, feeds, edits = self._task.workload, [], list[Edit]()
        if self._model.is_encoder_decoder and self._task.to_generate:
            feeds.append(Feed({0: self._script.prompt}, 1, is_for_the_encoder=True))
        room = self._room(has_an_encoder=bool(feeds))
        for step in self._script.steps or self._steps_of_the_prompt(room):
            if not isinstance(step, Batch):
                edits.append(step)
                continue
            for sequences in step.in_graphs(self._model.graph_size):
                feeds.append(Feed(sequences, 1, tuple(edits)))
                edits = []
        if workload not in _MOST_KEPT:
            return [replace(feed, kept=feed.size) for feed in feeds]
        batches = max(1, sum(feed.size > 1 for feed in feeds))
        kept = max(1, min(_MOST_KEPT[workload], room // batches))
        return [replace(feed, kept=min(kept, feed.size)) for feed in feeds]

    def _room(self, has_an_encoder: bool) -> int:
        """How many tokens of batches can be kept, by the weight of one."""
        weighing, feed = _Weighing(), Feed({0: (0,)}, 1)
        self.run(weighing, [replace(feed, is_for_the_encoder=True)] * has_an_encoder + [feed])
        return max(1, int(_ROOM * self.most_bytes / max(1, weighing.size)) - _STEPS)

    def _steps_of_the_prompt(self, room: int) -> list[Step]:
        """The ids in a batch, and then a few one by one."""
        model, prompt = self._model, self._script.prompt
        if model.is_encoder_decoder and self._task.to_generate:
            prompt = (model.encode(prompt[:1]),)
        ids = prompt + self._script.generated[:-1]
        singles = min(_STEPS, len(ids) - 1) if self._task.to_generate else 0
        count = min(len(ids) - singles, _MOST_IDS, room * model.graph_size)
        parts = [ids[:count], *((token,) for token in ids[count : count + singles])]
        return [Batch({0: part}) for part in parts]


def _weights(files: list[Path]) -> dict[str, Weight]:
    return {name: weight for path in files for name, weight in read_weights(path).items()}


def _record(runner: _Runner, files: list[Path]) -> None:
    feeds = runner.plan()
    with (NUMBERS / VALUES).open("wb") as values:
        recorder = Recorder(values, Textbook(_weights(files)).result, feeds, runner.most_bytes)
        runner.run(recorder, feeds)
    recorder.save(NUMBERS)


def _compare(runner: _Runner, recording: Recording, bounds: Bounds) -> Operations:
    """A difference hides others up to the end of its block, so the next pass overwrites it."""
    feeds = recording.index.feeds
    first = latest = Forcing(recording, bounds)
    findings: list[Finding] = []
    faulty: set[Kernel] = set()
    for _ in range(_MOST_PASSES):
        runner.run(latest, feeds)
        findings += latest.findings.values()
        kernels = latest.residuals.items()
        more = {kernel for kernel, sums in kernels if sums.has_a_fault(bounds.in_half_precision)}
        if not latest.findings and not more:
            break
        faulty = faulty | more
        known = {place for finding in findings for place in finding.places}
        latest = Forcing(recording, bounds, known, faulty)
    runner.run(fusing := Fusing(recording, first.ends), feeds)
    grouped = sorted(_grouped(findings) + fusing.findings, key=lambda it: -it.effect)
    rounding = first.largest, first.first_to_differ, first.loosest
    return Operations(tuple(grouped), first.compared, *rounding, tuple(first.layers.values()))


def _compare_until(runner: _Runner, recording: Recording, bounds: Bounds, until: int) -> Operations:
    stopping = _Stopping(recording, bounds, until)
    runner.run(stopping, recording.feeds_up_to(until))
    return stopping.so_far()


def _grouped(findings: list[Finding]) -> list[Finding]:
    """One for each place and way of feeding: the first, with the layers of its kind."""
    groups: dict[object, list[Finding]] = {}
    layers: defaultdict[object, set[int]] = defaultdict(set)
    for finding in sorted(findings, key=lambda it: it.index):
        if finding.tensor.layer is not None:
            layers[finding.kind].add(finding.tensor.layer)
        groups.setdefault((finding.places, finding.path), []).append(finding)
    return [
        replace(
            group[0],
            layers=tuple(sorted(layers[group[0].kind])),
            effect=max(it.effect for it in group),
            largest=max(it.tensor.error for it in group),
        )
        for group in groups.values()
    ]


def _answer(request: dict[str, Any]) -> object:
    runner = _Runner(request["task"], request["model"], request["library"])
    if not (against := request["against"]):
        _record(runner, request["files"])
        return None
    index, values = against.files
    with values.open("rb") as file:
        recording, bounds = Recording(index, file), Bounds(request["has_a_gpu"])
        if request["until"] is not None:
            return _compare_until(runner, recording, bounds, request["until"])
        compared = _compare(runner, recording, bounds)
        if request["saves"] and (first := compared.first) and first.is_one_operation:
            saving = _Saving(recording, bounds, first, _weights(request["files"]))
            runner.run(saving, recording.feeds_up_to(first.twin or 0))
    return compared


if __name__ == "__main__":
    serve_a_model(_answer)
