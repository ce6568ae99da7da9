"""Made-up logits behind the real output oracle and the real engine.

What a revision does is a word of parts joined by `+`. `r7` rounds in the seventh way. `a*5` adds
fault `a` at five times the rounding, and `kv*5` does so only token by token. `tok` tokenizes
otherwise, `nan` gives NaN, and the failures of `worlds` are as there. `ROPE:3` is an error of 0.003
in that operation, which the logits do not show; under 0.002 it is within the operation's bound.
"""

import zlib
from types import SimpleNamespace

import numpy as np

from llama_bisect.engine.timeline import Timeline
from llama_bisect.inputs.model import ModelFile
from llama_bisect.observations import TensorError
from llama_bisect.oracles.output.logits import Numbers
from llama_bisect.oracles.output.operations.findings import Finding, Operations
from llama_bisect.oracles.output.oracle import OutputOracle
from llama_bisect.oracles.output.running import Run
from llama_bisect.oracles.output.tasks import BATCH, STEPS, Answer, Script
from llama_bisect.settings import Settings
from support.worlds import FAILURES

ROUNDING, SHAPE, BOUND = 0.01, (2, 2000), 0.002


def _pattern(name):
    return np.random.default_rng(zlib.crc32(name.encode())).normal(size=SHAPE)


def logits_of(parts, path):
    way = "+".join(part for part in parts if part.startswith("r") or ":" in part)
    logits = _pattern("the model") + _pattern(way) * ROUNDING / 2**0.5
    for name, _, size in (part.partition("*") for part in parts):
        if size and (name != "kv" or path == STEPS):
            logits += _pattern(name) * ROUNDING * float(size)
    return logits.astype(np.float32)


class _Runs:
    def __init__(self, folder):
        self._folder = folder

    def run(self, build, model, task, is_repeat=False, metric=None):
        word = build.key
        if word in FAILURES:
            return FAILURES[word]
        parts = word.split("+") + (["r-noise"] if task.noise else [])
        numbers = {path: logits_of(parts, path) for path in (BATCH, STEPS)}
        bits = str(zlib.crc32(b"".join(rows.tobytes() for rows in numbers.values())))
        (self._folder / bits).mkdir(exist_ok=True)
        for path, rows in numbers.items():
            np.save(self._folder / bits / path, rows)
        ids = (1, 3) if "tok" in parts else (1, 2)
        steps = tuple(((int(row.argmax()), b"<b>", 0.5),) for row in numbers[STEPS])
        nan = (BATCH,) if "nan" in parts else ()
        said = Answer(
            Script((1, 2), (5, 6)), (BATCH, STEPS), nan, 0, 0, 0, ids, (b"te", b"xt"), steps
        )
        return Run(build, model, task, said, Numbers(self._folder / bits, said.paths, True))

    def compare(self, old, new, is_repeat=False):
        parts = (part.partition(":") for part in new.build.key.split("+"))
        errors = {name: float(size) / 1000 for name, _, size in parts if size}
        findings = []
        for name, error in sorted(errors.items(), key=lambda item: -item[1]):
            tensor = TensorError("<b>", 0, name, "f32", ("f32",), error, BOUND)
            if error > BOUND:
                findings.append(Finding(tensor, BATCH, frozenset([name]), largest=error))
        return Operations(tuple(findings), 100, errors)


class Outputs(OutputOracle):
    def __init__(self, folder, tolerance=None):
        model = ModelFile(folder, "model", "llama", is_gguf=False)
        settings = Settings(watch="output", tolerance=tolerance, params={"n_predict": 2})
        host = SimpleNamespace(jobs=1)
        super().__init__(
            SimpleNamespace(
                settings=settings,
                host=host,
                provider=SimpleNamespace(run_beside=lambda build, work: work()),
                model=model,
                model_for=lambda job: (model, []),
            )
        )
        self.runs = _Runs(folder)


def run(world, folder, good, bad, tolerance=None):
    return world.ask(Outputs(folder, tolerance), (good, bad))


def timeline(world, folder, old, new):
    return world.ask(Outputs(folder), (old, new), kind=Timeline, exhaustive=True)
