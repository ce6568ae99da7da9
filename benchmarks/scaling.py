"""Time and memory as the input grows tenfold, through the whole command."""

import json
import os
import subprocess
import time
from pathlib import Path

from bindings_speed import markdown
from bisect_speed import vocabulary
from llama_bisect import Lab
from llama_bisect.inputs.gguf_metadata import read_metadata
from support.command import COMMAND

# Two releases that split the same text differently all the way through.
COMPARE = ("compare", "0.2.11", "0.2.12", "--repo", "pypi", "--model", "vocab:llama-spm", "--quiet")


def run(*arguments: object) -> tuple[float, float]:
    """Seconds, and the peak MB of the largest process."""
    start = time.perf_counter()
    process = subprocess.Popen(
        [*COMMAND, *COMPARE, *map(str, arguments)], stdout=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return time.perf_counter() - start, usage.ru_maxrss / 1000


def measure(work: Path) -> dict[str, float]:
    with Lab(repo="pypi") as lab:
        text = markdown(lab, 10_000_000).replace(b". ", b".</s>")
    lines = [line.decode() for line in text.splitlines() if line]
    stamp, runs = str(time.time()), {}  # so that no probe comes from the cache
    run("--text", "Build both first")
    for megabytes in (1, 10):
        (work / "text").write_bytes(stamp.encode() + text[: megabytes * 10**6])
        runs[f"{megabytes} MB"] = run("--file", work / "text")
    for count in (10_000, 100_000):
        (work / "cases").write_text(
            "".join(json.dumps({"text": line}) + "\n" for line in [stamp, *lines[: count - 1]])
        )
        runs[f"{count} cases"] = run("--cases", work / "cases")
    model = vocabulary("llama-bpe")
    start = time.perf_counter()
    read_metadata(model)
    figures = {"reading a 128,256-token vocabulary, seconds": time.perf_counter() - start}
    for name, (seconds, megabytes) in runs.items():
        figures |= {f"{name}: seconds": seconds, f"{name}: peak MB": megabytes}
    return figures
