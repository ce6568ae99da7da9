"""Keep this machine's own faults out of the builds of tests and benchmarks."""

import os
from pathlib import Path

_NO_AMX = "-mno-amx-int8"


def leave_out_amx():
    """With gcc 12, new trees crash in their AMX kernels, as docs/mismatches.md explains."""
    processor, flags = Path("/proc/cpuinfo"), os.environ.get("CXXFLAGS", "")
    if processor.exists() and "amx_int8" in processor.read_text() and _NO_AMX not in flags:
        os.environ["CXXFLAGS"] = f"{flags} {_NO_AMX}".strip()
