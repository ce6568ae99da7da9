"""Measure llama-bisect against its baselines: python benchmarks/run.py FOLDER [NAME...]

Each measurement is kept in FOLDER, so an interrupted run resumes. Naming measurements makes
only those, afresh. Needs ccache, curl and the `bench` extra, and an otherwise idle machine.
"""

import json
import statistics
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

sys.path.append(str(Path(__file__).parent.parent / "tests"))  # for the inputs that tests make

import bindings_speed
import bisect_speed
import cluster_speed
import cuda_speed
import mutations
import probes_and_runs
import recordings
import scaling
import sensitivity
import under_noise
import workloads
from bisect_speed import SEEDS, Figures
from support.machine import leave_out_amx


def seeded(**measures: Callable[[Path, int], Figures]) -> dict[str, Callable[[Path], Figures]]:
    """Contenders take turns, since a machine's speed drifts."""
    return {
        f"{name.replace('_', '-')}-{seed}": partial(measure, seed=seed)
        for seed in SEEDS
        for name, measure in measures.items()
    }


MEASUREMENTS = {
    **seeded(
        tokens=bisect_speed.tokens,
        fresh_tokenize=bisect_speed.fresh_tokenize,
        split_tokens=bisect_speed.split_tokens,
    ),
    "tokens-likely-floor": bisect_speed.tokens_likely_floor,
    "tokens-floor": bisect_speed.tokens_floor,
    "split-tokens-floor": bisect_speed.split_tokens_floor,
    "releases": bisect_speed.releases,
    "releases-floor": bisect_speed.releases_floor,
    "conda": bisect_speed.conda,
    "conda-floor": bisect_speed.conda_floor,
    **seeded(
        output=bisect_speed.output,
        fresh_results=bisect_speed.fresh_results,
        split_output=bisect_speed.split_output,
    ),
    "output-likely-floor": bisect_speed.output_likely_floor,
    "output-floor": bisect_speed.output_floor,
    "split-output-floor": bisect_speed.split_output_floor,
    **seeded(server=bisect_speed.server, server_by_hand=bisect_speed.server_by_hand),
    "server-floor": bisect_speed.server_floor,
    **seeded(vulkan=bisect_speed.vulkan, vulkan_by_hand=bisect_speed.vulkan_by_hand),
    "vulkan-floor": bisect_speed.vulkan_floor,
    "cuda": cuda_speed.lean,
    "cuda-by-hand": cuda_speed.by_hand,
    "probe": probes_and_runs.probe,
    "runs": probes_and_runs.runs,
    "command-floor": bisect_speed.command_floor,
    "cluster": cluster_speed.measure,
    **seeded(command=bisect_speed.command, command_by_hand=bisect_speed.command_by_hand),
    "warm": bisect_speed.cold_then_warm,
    "outside": bisect_speed.outside,
    "converter": bisect_speed.converter,
    "long": bisect_speed.long,
    "bindings": bindings_speed.measure,
    "scaling": scaling.measure,
    "sensitivity": sensitivity.measure,
    "mutations": mutations.measure,
    "recordings": recordings.measure,
    "workloads": workloads.smollm2,
    "architectures": workloads.architectures,
    "noise": under_noise.measure,
}
# These jobs are held against so many fresh builds as git takes steps. For the others, the whole
# job is done by hand.
ONE_STEP = {
    **dict.fromkeys(("tokens", "split-tokens", "releases", "conda"), "fresh-tokenize"),
    **dict.fromkeys(("output", "split-output"), "fresh-results"),
}
JOBS = (*ONE_STEP, "server", "vulkan", "cuda", "command")


def ratios(job: str, results: dict[str, Figures], until: str) -> list[float]:
    """The baseline's time over ours, for each run of a job that has been measured."""
    found = []
    for suffix in ("", *(f"-{seed}" for seed in SEEDS)):
        ours = results.get(job + suffix, {})
        baseline = f"{job}-by-hand{suffix}"
        if job in ONE_STEP:
            baseline = ONE_STEP[job] + (suffix or f"-{SEEDS[-1]}")  # the last to run before it
        theirs = results.get(baseline)
        if theirs and until in ours:
            steps = ours["git's steps"] if job in ONE_STEP else 1
            found.append(theirs["seconds"] * steps / ours[until])
    return found


def main(work: Path, chosen: list[str]) -> None:
    if unknown := set(chosen) - MEASUREMENTS.keys():
        sys.exit(f"There is no {min(unknown)}. Choose from: {' '.join(MEASUREMENTS)}")
    work.mkdir(parents=True, exist_ok=True)
    leave_out_amx()
    results = {}
    for name, measure in MEASUREMENTS.items():
        path = work / f"{name}.json"
        if name in chosen or not (chosen or path.exists()):
            print(f"Measuring {name}", file=sys.stderr)
            path.write_text(json.dumps(measure(work)))
        if path.exists():
            results[name] = json.loads(path.read_text())
            print(f"{name}:")
            for key, value in results[name].items():
                print(f"  {key:<58}{value:>10.3f}".rstrip("0").rstrip("."))
    for job in JOBS:
        for answer, until in (("likely", "seconds to likely"), ("proven", "seconds")):
            if each := ratios(job, results, until):
                listed, median = ", ".join(f"{it:.1f}" for it in each), statistics.median(each)
                print(f"{job}, {answer}: {median:.1f} times faster (the median of {listed})")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), sys.argv[2:]) if sys.argv[1:] else sys.exit(__doc__)
