"""Find the CUDA toolkit and the driver."""

import ctypes
import logging
import os
import re
import shutil
from pathlib import Path

from llama_build.backends import find_switch
from llama_build.cache import digest
from llama_build.errors import HostError, first_error
from llama_build.host import Host
from llama_build.native import system_headers
from llama_build.native.options import BuildOptions
from llama_build.system.compiling import CMAKE_FINDS_COMPILERS
from llama_build.system.files import CUDA_DRIVER, processor
from llama_build.tree import Tree

logger = logging.getLogger(__name__)

_NO_GPU_ARCH = "75"  # every toolkit from 10 to 13 knows it, and newer GPUs run its PTX
_BLACKWELL = 100
_HOW = (
    "install NVIDIA's CUDA toolkit, or conda-forge's cuda-nvcc, cuda-cudart-dev, cuda-driver-dev,"
    " libcublas-dev, cuda-nvml-dev and cuda-cccl, and put its nvcc on PATH or in CUDACXX"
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


def _local_architectures(host: Host) -> list[str]:
    if not shutil.which("nvidia-smi"):
        return []
    log = host.runner.run(["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]).log
    return sorted(set(map("".join, re.findall(r"^(\d+)\.(\d)\r?$", log, re.MULTILINE))))


def version_for_this_gpu(host: Host) -> int:
    """The major version of CUDA whose published builds suit this machine.

    More drivers and old cards run 12. But upstream's builds with 12.4 have no code for Blackwell
    and later (`ggml/src/ggml-cuda/CMakeLists.txt`), and for Arm it publishes only 13.
    """
    is_new = any(int(number) >= _BLACKWELL for number in _local_architectures(host))
    return 13 if is_new or processor() == "arm64" else 12


class Toolkit:
    def __init__(self, host: Host, options: BuildOptions) -> None:
        self._host = host
        self._defines = options.defines
        named = options.defines.get("CMAKE_CUDA_COMPILER") or os.environ.get("CUDACXX")
        # The order is that of CMake's FindCUDAToolkit, and then comes what other tools read.
        chosen = (it.get("CUDAToolkit_ROOT") for it in (options.defines, os.environ))
        usual = os.environ.get("CUDA_PATH"), os.environ.get("CUDA_HOME"), "/usr/local/cuda"
        places = [
            *(f"{root}/bin/nvcc" for root in chosen if root),
            "nvcc",
            *(f"{root}/bin/nvcc" for root in usual if root),
        ]
        nvcc = next(filter(None, map(shutil.which, [named] if named else places)), None)
        if not nvcc:
            raise HostError(f"a CUDA build needs nvcc: {_HOW}")
        self.nvcc = Path(nvcc).absolute()
        self._arch = (
            options.cuda_arch
            or options.defines.get("CMAKE_CUDA_ARCHITECTURES")
            or self._local_arch()
        )
        root = self.nvcc.resolve().parent.parent
        folders = map(str, [root / "include", *root.glob("targets/*/include")])
        headers = system_headers.fingerprint(folders, host.cache.root)
        version = host.runner.run([nvcc, "--version"]).log
        self.key = digest(str(self.nvcc), version, self._arch, headers)

    def _local_arch(self) -> str:
        if found := _local_architectures(self._host):
            return ";".join(found)
        logger.warning("No GPU found: building for architecture %s (see --cuda-arch)", _NO_GPU_ARCH)
        return _NO_GPU_ARCH

    def _check(self) -> None:
        """Raise `HostError` unless a program that calls cuBLAS builds."""
        if CMAKE_FINDS_COMPILERS:  # nvcc would not find its host compiler without it
            return
        with self._host.cache.temporary() as folder:
            source = "#include <cublas_v2.h>\nint main() { cublasHandle_t h; cublasCreate(&h); }\n"
            (folder / "check.cu").write_text(source)
            command: list[str | Path] = [self.nvcc, "check.cu", "-lcublas"]
            if arch := re.match(r"\d+[af]?", self._arch):
                command.append(f"-arch=sm_{arch[0]}")
            defined = self._defines.get("CMAKE_CUDA_HOST_COMPILER")
            if compiler := os.environ.get("CUDAHOSTCXX") or defined:
                command += ["-ccbin", compiler]
            flags = self._defines.get("CMAKE_CUDA_FLAGS") or os.environ.get("CUDAFLAGS", "")
            command += flags.split()
            done = self._host.runner.run(command, cwd=folder)
        if done.status:
            cause = first_error(done.log)
            raise HostError(
                f"{self.nvcc} cannot build a program that uses cuBLAS ({cause}): {_HOW}"
            )

    def settings_for(self, tree: Tree) -> dict[str, str]:
        """CMake's settings for a build with this toolkit, which is first shown to work."""
        self._check()
        return {
            find_switch(tree, "cuda"): "ON",
            "CMAKE_CUDA_COMPILER": str(self.nvcc),
            "CMAKE_CUDA_ARCHITECTURES": self._arch,
        }
