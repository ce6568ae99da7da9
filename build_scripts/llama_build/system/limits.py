"""The limits on memory and time that a process has, hands down, or sets itself."""

import contextlib
import os
import re
import sys
from pathlib import Path

CAN_FORK = sys.platform == "linux"
"""macOS's frameworks, such as Metal, do not survive a fork."""
_USUAL_STACK = 8_000_000  # a little under the 8 MiB of Linux and macOS

if sys.platform == "win32":
    import threading
    import time

    from llama_build.system.signals import TIMED_OUT

    _deadline = float("inf")

    def memory_limits() -> dict[str, int]:
        return {}

    def confine(memory: int) -> None:
        def watch() -> None:
            while time.monotonic() < _deadline:
                time.sleep(0.02)
            os._exit(TIMED_OUT)

        threading.Thread(target=watch, daemon=True).start()

    def end_after(seconds: float) -> None:
        global _deadline
        _deadline = time.monotonic() + (seconds or float("inf"))

else:
    import resource
    import signal

    _KINDS = {"-v": resource.RLIMIT_AS, "-d": resource.RLIMIT_DATA, "-s": resource.RLIMIT_STACK}

    def memory_limits() -> dict[str, int]:
        """The limits that are set, in bytes, by their option of `ulimit`."""
        soft = {option: resource.getrlimit(kind)[0] for option, kind in _KINDS.items()}
        return {option: size for option, size in soft.items() if size != resource.RLIM_INFINITY}

    def confine(memory: int) -> None:
        """Ready this process to crash or hang. Only Linux holds it to `memory` bytes."""
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        os.environ["PATH"] = "/nonexistent"  # or a failed assertion would start a debugger
        allowed, most = resource.getrlimit(resource.RLIMIT_DATA)
        is_tighter = allowed == resource.RLIM_INFINITY or memory < allowed
        if is_tighter and sys.platform == "linux":
            resource.setrlimit(resource.RLIMIT_DATA, (memory, most))

    def end_after(seconds: float) -> None:
        """End this process with `TIMED_OUT`, unless this is called again. 0 means never."""
        signal.setitimer(signal.ITIMER_REAL, seconds)


def available_memory() -> int:
    """The bytes that a new process could keep in memory, within a container's limit too."""
    import psutil

    available = int(psutil.virtual_memory().available)
    with contextlib.suppress(OSError, ValueError):  # there is none, or it reads "max"
        return min(available, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return available


def peak_bytes(pid: int) -> int:
    """The most memory that a running process has held. macOS tells only what it holds now."""
    if sys.platform == "linux":
        peak = re.search(rb"^VmHWM:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_bytes(), re.M)
        return int(peak[1]) * 1024 if peak else 0
    import psutil

    memory = psutil.Process(pid).memory_info()
    return int(getattr(memory, "peak_wset", memory.rss))


def whole_cores() -> int:
    """How many threads can compute at once. ggml's spin while they wait, so more are far slower."""
    import psutil

    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if sys.platform == "linux":
        limits.append(len(os.sched_getaffinity(0)))
    with contextlib.suppress(OSError, ValueError):  # there is none, or it reads "max"
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        limits.append(max(1, quota // period))
    return min(limits)


def tight_limit(wanted: float) -> str | None:
    """The `ulimit` command that denies a child `wanted` bytes, or a stack of the usual size."""
    for option, size in memory_limits().items():
        if size < (_USUAL_STACK if option == "-s" else wanted):
            return f"ulimit {option} {size // 1024}"
    return None
