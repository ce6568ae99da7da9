"""The first CUDA build of the newest tree, for one model and an H100. It needs CUDACXX.

No GPU is needed: the model runs on a stand-in for CUDA's runtime, whose kernels do nothing.
"""

import os
import time
from pathlib import Path

import baselines
from bisect_speed import Figures, cli, empty_cache
from recordings import MODELS, write_model
from support import cuda_runtime
from support.repos import Repo

NEWEST, ARCHITECTURE = "0.3.38", "90"


def _repository(work: Path) -> Path:
    return work / "newest" if (work / "newest").exists() else Repo(work / "newest", NEWEST).path


def by_hand(work: Path) -> Figures:
    """Upstream's default build, which has every program, and for that card alone."""
    os.environ.update(cuda_runtime.write(os.environ["CUDACXX"], work / "runtime"))
    settings = "-DGGML_CUDA=ON", f"-DCMAKE_CUDA_ARCHITECTURES={ARCHITECTURE}"
    return baselines.fresh_build(_repository(work), "all", *settings)


def lean(work: Path) -> Figures:
    """It includes the runs that find out which kernels the default workloads reach."""
    variables = cuda_runtime.write(os.environ["CUDACXX"], work / "runtime")
    model = write_model(work / "random.gguf", *MODELS["0.1B"][:3])
    options = "--backend", "cuda", "--cuda-arch", ARCHITECTURE, "--watch", "output", "--lean"
    words = "compare", "master", "--repo", _repository(work), "--model", model, *options, "--json"
    start = time.perf_counter()
    done = cli(*words, LLAMA_BISECT_CACHE=empty_cache(work), **variables)
    seconds = time.perf_counter() - start
    [column] = done.json["columns"]
    assert (column["build"], {seen["outcome"] for seen in column["results"]}) == ("lean", {"ok"})
    return {
        "seconds to likely": seconds,
        "units compiled": done.json["stats"]["objects"],
        "additions": done.err.count("to the lean build"),
    }
