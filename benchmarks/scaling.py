"""Time and memory as the input grows tenfold, through the whole command."""

import json
import subprocess
import sys
import time
from pathlib import Path

from bindings_speed import markdown
from bisect_speed import vocabulary
from llama_bisect import Lab
from llama_bisect.inputs.gguf_metadata import read_metadata
from support.command import COMMAND

# Doubles every space, so that the two columns differ all the way through.
PATCH = """--- a/llama.cpp
+++ b/llama.cpp
@@ -4618 +4618 @@
-                raw_text = " " + raw_text;
+                replace_all(raw_text, " ", "  ");
"""
# A process inherits its parent's peak, so a small one in between does the measuring.
PEAK = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def compare(work: Path, *inputs: object) -> tuple[float, float]:
    """Seconds, and the peak MB of the largest process."""
    (work / "spaces.diff").write_text(PATCH)
    columns = ("0.2.11", f"0.2.11+{work / 'spaces.diff'}")
    arguments = ("compare", *columns, "--repo", "pypi", "--model", "vocab:llama-spm", *inputs)
    arguments += ("--lean",)
    start = time.perf_counter()
    peak = subprocess.check_output([sys.executable, "-c", PEAK, *COMMAND, *map(str, arguments)])
    return time.perf_counter() - start, int(peak) / 1000


def measure(work: Path) -> dict[str, float]:
    with Lab(repo="pypi") as lab:
        text = markdown(lab, 10_000_000)
    lines = [line.decode() for line in text.splitlines() if line]
    stamp, runs = str(time.time()), {}  # so that no probe comes from the cache
    compare(work, "--text", "Build both first")
    for megabytes in (1, 10):
        (work / "text").write_bytes(stamp.encode() + text[: megabytes * 10**6])
        runs[f"{megabytes} MB"] = compare(work, "--file", work / "text")
    for count in (10_000, 100_000):
        (work / "cases").write_text(
            "".join(json.dumps({"text": line}) + "\n" for line in [stamp, *lines[: count - 1]])
        )
        runs[f"{count} cases"] = compare(work, "--cases", work / "cases")
    model = vocabulary("llama-bpe")
    start = time.perf_counter()
    read_metadata(model)
    figures = {"reading a 128,256-token vocabulary, seconds": time.perf_counter() - start}
    for name, (seconds, megabytes) in runs.items():
        figures |= {f"{name}: seconds": seconds, f"{name}: peak MB": megabytes}
    return figures
