"""Make sure that a build finds a device for its backend. Without one, llama.cpp uses the CPU.

This file is also a program, which prints their number and names: python devices.py LIBRARY BACKEND
"""

import ctypes
import re
import sys
from pathlib import Path

from llama_bindings import linking
from llama_build.backends import BACKENDS
from llama_build.errors import HostError, blame_signal, first_error
from llama_build.host import Host
from llama_build.native.lean.link import require_nothing_left_out
from llama_build.native.options import Build, Level
from llama_build.process import import_path

_TIMEOUT = 300  # Metal and SYCL compile their kernels first


class Devices:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._passed: set[tuple[str, str]] = set()
        self.names: list[str] = []
        """The models of the devices that were last found."""

    def require(self, build: Build) -> None:
        """Raise `HostError` unless the build has a device, or has no way of saying."""
        if build.backend == "cpu" or (build.backend, build.key) in self._passed:
            return
        if not build.library.exists():  # its programs are static
            return
        command = [sys.executable, "-P", __file__, str(build.library), build.backend]
        env = {**build.environment(), **import_path()}
        done = self._host.runner.run(command, env=env, timeout=_TIMEOUT)
        blame_signal("the search for a device", done.status)
        require_nothing_left_out(done.log)
        answer = re.search(rb"^devices: (\w+)", done.output, re.MULTILINE)
        # A crash is the revision's only once this machine has shown that it has a device.
        has_worked = any(backend == build.backend for backend, _ in self._passed)
        lacks_one = answer[1] == b"0" if answer else not has_worked
        if lacks_one:
            backend = BACKENDS[build.backend]
            cause = f" ({first_error(done.errors.decode(errors='replace'))})" if done.errors else ""
            way_out = ". FOLDER@cpu keeps it on the CPU" if build.level == Level.OWN else ""
            raise HostError(
                f"the build finds no {backend.title} device{cause}: it needs {backend.to_run}"
                + way_out
            )
        self._passed.add((build.backend, build.key))
        names = re.findall(r"(?m)^device: (.*?)\r?$", done.output.decode(errors="replace"))
        self.names = names or self.names


def _registered(library: Path) -> dict[str, list[str]]:
    """The devices of each backend in ggml's registry, if it has one, by their descriptions."""
    count, get, name, devices, device = (
        linking.ggml_function(library, f"ggml_backend_reg_{job}")
        for job in ("count", "get", "name", "dev_count", "dev_get")
    )
    if not (count and get and name and devices):
        return {}
    describe = linking.ggml_function(library, "ggml_backend_dev_description")

    def description(entry: ctypes.c_void_p, index: int) -> str:
        if not (device and describe):
            return ""
        device.restype, describe.restype = ctypes.c_void_p, ctypes.c_char_p
        return str(describe(ctypes.c_void_p(device(entry, ctypes.c_size_t(index)))).decode())

    get.restype, name.restype = ctypes.c_void_p, ctypes.c_char_p
    entries = [ctypes.c_void_p(get(ctypes.c_size_t(index))) for index in range(count())]
    return {
        name(entry).decode(): [description(entry, index) for index in range(devices(entry))]
        for entry in entries
    }


def _count(library: Path, backend_name: str) -> int | None:
    backend = BACKENDS[backend_name]
    linking.load_plug_ins(library)
    registered = _registered(library)
    for name in registered.keys() & set(backend.registered_as):
        for description in filter(None, registered[name]):
            print("\ndevice:", description)
        return len(registered[name])
    for name in backend.counters:
        if counter := linking.ggml_function(library, name):
            return int(counter())
    for plug_in in library.parent.glob(f"*ggml-{backend_name}.*"):
        linking.load(plug_in)  # ggml does not say why one failed to load
    return 0 if registered else None


if __name__ == "__main__":
    try:
        print("\ndevices:", _count(Path(sys.argv[1]), sys.argv[2]), flush=True)
    except OSError as error:
        print(f"error: {error}", file=sys.stderr)
        print("\ndevices: 0")
