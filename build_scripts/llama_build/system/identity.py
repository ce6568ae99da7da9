"""What tells one kind of machine from another, as far as timings and rounding go."""

import contextlib
import platform
import re
import socket
import subprocess
import sys
from pathlib import Path

from llama_build.system.limits import whole_cores

_OF_THE_PROCESSOR = re.compile(r"^(?:model name|flags|CPU part|Features)\s*:.*", re.MULTILINE)


def _processor() -> list[str]:
    with contextlib.suppress(OSError):
        return sorted(set(_OF_THE_PROCESSOR.findall(Path("/proc/cpuinfo").read_text())))
    is_vague = platform.system() == "Darwin"  # it says only "arm"
    return [socket.gethostname() if is_vague else platform.processor()]


def processor_model() -> str:
    """The name under which it is sold, where the system tells that."""
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        if sys.platform == "win32":
            import winreg

            place = r"HARDWARE\DESCRIPTION\System\CentralProcessor\0"
            with winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, place) as key:
                return str(winreg.QueryValueEx(key, "ProcessorNameString")[0]).strip()
        elif sys.platform == "darwin":
            command = ["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"]
            return subprocess.check_output(command, text=True, timeout=30).strip()
        elif found := re.search(r"(?m)^model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            return found[1]
    return platform.machine()


def _devices(backend: str) -> str:
    """A machine whose devices cannot be asked for their names is a kind of its own."""
    if backend == "cpu":
        return ""
    if backend == "cuda":
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            command = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv"]
            return subprocess.check_output(command, text=True, timeout=30)
    return socket.gethostname()


def identity(backend: str) -> list[object]:
    return [platform.system(), platform.machine(), _processor(), whole_cores(), _devices(backend)]
