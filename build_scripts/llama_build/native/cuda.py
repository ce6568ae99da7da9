"""Find the CUDA toolkit and the driver."""

import ctypes
import logging
import os
import re
import shutil
from pathlib import Path

from llama_build.cache import digest
from llama_build.errors import HostError, first_error
from llama_build.host import Host
from llama_build.native import system_headers
from llama_build.native.options import BuildOptions
from llama_build.system.compiling import CMAKE_FINDS_COMPILERS
from llama_build.system.files import CUDA_DRIVER

logger = logging.getLogger(__name__)

_NO_GPU_ARCH = "75"  # every toolkit from 10 to 13 knows it, and newer GPUs run its PTX
_HOW = (
    "install NVIDIA's CUDA toolkit, or conda-forge's cuda-nvcc, cuda-cudart-dev, cuda-driver-dev,"
    " libcublas-dev and cuda-cccl, and put its nvcc on PATH or in CUDACXX"
)


def require_driver() -> None:
    """Without a driver a CUDA build fails to load in ways that look like the commit's fault."""
    try:
        status = ctypes.CDLL(CUDA_DRIVER).cuInit(0)
    except OSError:
        status = f"{CUDA_DRIVER} is missing"
    if status:
        raise HostError(
            f"running a CUDA build needs an NVIDIA driver and a GPU ({status}): install the driver,"
            " or use --backend cpu. Compiling needs neither"
        )


class Toolkit:
    def __init__(self, host: Host, options: BuildOptions) -> None:
        self._host = host
        roots = (os.environ.get(name) for name in ("CUDAToolkit_ROOT", "CUDA_HOME", "CUDA_PATH"))
        named = options.defines.get("CMAKE_CUDA_COMPILER") or os.environ.get("CUDACXX")
        places = [
            *(f"{root}/bin/nvcc" for root in roots if root),
            "nvcc",
            "/usr/local/cuda/bin/nvcc",
        ]
        nvcc = next(filter(None, map(shutil.which, [named] if named else places)), None)
        if not nvcc:
            raise HostError(f"a CUDA build needs nvcc: {_HOW}")
        self._nvcc = Path(nvcc).absolute()
        self._arch = (
            options.cuda_arch
            or options.defines.get("CMAKE_CUDA_ARCHITECTURES")
            or self._local_arch()
        )
        root = self._nvcc.resolve().parent.parent
        folders = map(str, [root / "include", *root.glob("targets/*/include")])
        headers = system_headers.fingerprint(folders, host.cache.root)
        version = host.runner.run([nvcc, "--version"]).log
        self.key = digest(str(self._nvcc), version, self._arch, headers)

    def _local_arch(self) -> str:
        if shutil.which("nvidia-smi"):
            query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
            if found := re.findall(
                r"^(\d+)\.(\d)$", self._host.runner.run(query).log, re.MULTILINE
            ):
                return ";".join(sorted(set(map("".join, found))))
        logger.warning("No GPU found: building for architecture %s (see --cuda-arch)", _NO_GPU_ARCH)
        return _NO_GPU_ARCH

    def check(self) -> None:
        """Raise `HostError` unless a program that calls cuBLAS builds."""
        if CMAKE_FINDS_COMPILERS:  # nvcc would not find its host compiler without it
            return
        with self._host.cache.temporary() as folder:
            source = "#include <cublas_v2.h>\nint main() { cublasHandle_t h; cublasCreate(&h); }\n"
            (folder / "check.cu").write_text(source)
            command: list[str | Path] = [self._nvcc, "check.cu", "-lcublas"]
            if arch := re.match(r"\d+[af]?", self._arch):
                command.append(f"-arch=sm_{arch[0]}")
            if compiler := os.environ.get("CUDAHOSTCXX"):
                command += ["-ccbin", compiler]
            done = self._host.runner.run(command, cwd=folder)
        if done.status:
            cause = first_error(done.log)
            raise HostError(
                f"{self._nvcc} cannot build a program that uses cuBLAS ({cause}): {_HOW}"
            )

    @property
    def defines(self) -> dict[str, str]:
        return {"CMAKE_CUDA_COMPILER": str(self._nvcc), "CMAKE_CUDA_ARCHITECTURES": self._arch}
