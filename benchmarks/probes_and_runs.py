"""What a short probe costs beside a whole one, and how many runs a quiet number takes."""

import os
import random
import shutil
import statistics
import time
from dataclasses import replace
from pathlib import Path

from bisect_speed import SEEDS, TEXT, Figures, median
from llama_bisect import Lab
from llama_bisect.commands.subjects import Subject
from llama_bisect.commands.work import Work
from llama_bisect.oracles.output.operations.findings import OPERATIONS
from recordings import MODELS, write_model
from support.standins import StandIn, tokenizing

_BUILDS = 14


def _observed(model: Path, baseline=None, until=None):
    """The observation, its seconds and its oracle. As in a search, it is not the first probe."""
    with Lab(repo="conda-forge", watch="output", workloads="short", model=model) as lab:
        work = Work(lab.resources)
        job = Subject.parse(lab, "b9222").job(work.cases(TEXT))
        baselines = {job.cases[0]: baseline} if baseline else {}
        job = replace(job, baselines=baselines, until=until)
        observer, runs = work.without_search([job]), []
        observer.observe(replace(job, is_repeat=True))  # it leaves the recording in the cache
        cache = lab.resources.host.cache
        known = set(cache.keys("probes", ""))
        for _ in range(1 + len(SEEDS)):
            for key in set(cache.keys("probes", "")) - known:
                cache.discard(cache.get("probes", key))
            start = time.perf_counter()
            [seen] = observer.observe(job).results
            runs.append(time.perf_counter() - start)
        return seen, statistics.median(runs[1:]), observer.oracle_of(job.cases[0])


def probe(work: Path) -> Figures:
    """A wrong matrix in the last layer of the first quarter of 30, with the workload `short`."""
    os.environ["A_NEW_VARIABLE"] = str(time.time_ns())  # it keeps older probes out
    shape = MODELS["0.1B"][:3]
    baseline, _, _ = _observed(write_model(work / "random.gguf", *shape))
    faulty = write_model(work / "faulty.gguf", *shape, wrong="blk.6.ffn_gate")
    whole, seconds, oracle = _observed(faulty, baseline)
    clue = oracle.clue(OPERATIONS, baseline, whole)
    short, short_seconds, _ = _observed(faulty, baseline, clue.until)
    assert short.get(OPERATIONS).findings
    return {"a whole probe, seconds": seconds, "a short one, seconds": short_seconds}


def _memory(folder: Path, seed: int) -> tuple[StandIn, str]:
    """Real processes, whose memory grows by half at one of 14 revisions."""
    shutil.rmtree(folder, ignore_errors=True)
    standin, place = StandIn(folder), random.Random(seed).randrange(1, _BUILDS)
    holding = "static char * volatile it; int n = 100 << 20; memset(it = new char[n], 1, n);"
    standin.base = standin.commit("Hold", tokenizing(holding))
    for number in range(1, _BUILDS):
        if number == place:
            fault = standin.commit("Grow", ("src/llama-vocab.cpp", "100 << 20", "150 << 20"))
        else:
            standin.notes(1)
    return standin, fault


def runs(work: Path) -> Figures:
    """With --repeat, no number is taken for quiet, so each step is judged on pairs of runs."""
    counts, log = [], work / "runs"
    for seed in SEEDS:
        standin, fault = _memory(work / "standin", seed)
        counts.append({})
        for name, options in {"runs": (), "runs in pairs": ("--repeat", 1)}.items():
            log.write_text("")
            line = f"echo >> $(echo {log}); llama-tokenize a"
            assert standin.bisect_command(line, "--metric", "memory", *options).named == [fault]
            counts[-1][name] = len(log.read_text())
    return median(counts) | {"the most runs": max(count["runs"] for count in counts)}
