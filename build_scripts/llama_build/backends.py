"""What we know of each backend besides the CPU.

The sources are upstream's `docs/build.md`, and each backend's folder in `ggml/src/`.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from llama_build.errors import InputError, Untestable
from llama_build.system import files
from llama_build.tree import Tree


@dataclass(frozen=True)
class Backend:
    title: str
    switches: Sequence[str]
    """CMake's options for it, newest first, since old ones linger."""
    mark: bytes
    """Found in a library that holds its code."""
    registered_as: Sequence[str]
    counters: Sequence[str]
    """Functions that count its devices, from before ggml had a registry."""
    to_build: str
    to_run: str


BACKENDS = {
    "cuda": Backend(
        "CUDA",
        ("GGML_CUDA", "LLAMA_CUDA", "LLAMA_CUBLAS"),
        b".nv_fatb",
        ("CUDA",),
        ("ggml_backend_cuda_get_device_count", "ggml_cuda_get_device_count"),
        "NVIDIA's CUDA toolkit with cuBLAS, CCCL and NVML",
        "an NVIDIA GPU and its driver",
    ),
    "vulkan": Backend(
        "Vulkan",
        ("GGML_VULKAN", "LLAMA_VULKAN"),
        b"ggml_vulkan: ",
        ("Vulkan",),
        ("ggml_backend_vk_get_device_count",),
        "a recent Vulkan SDK (Debian and Ubuntu: libvulkan-dev, glslc and spirv-headers; where"
        " those are too old, conda-forge's libvulkan-headers on CMAKE_PREFIX_PATH)",
        "a Vulkan driver; one for the CPU, such as llvmpipe, also needs GGML_VK_VISIBLE_DEVICES=0",
    ),
    "metal": Backend(
        "Metal",
        ("GGML_METAL", "LLAMA_METAL"),
        b"ggml_metal_",
        ("Metal", "MTL"),
        (),
        "macOS with Xcode's tools",
        "a Mac with Metal",
    ),
    "hip": Backend(
        "HIP",
        ("GGML_HIP", "GGML_HIPBLAS", "LLAMA_HIPBLAS"),
        b".hip_fat",
        ("ROCm", "HIP"),
        ("ggml_backend_cuda_get_device_count", "ggml_cuda_get_device_count"),
        "ROCm with hipBLAS, and for trees before May 2024 its clang in CC and CXX",
        "an AMD GPU and ROCm",
    ),
    "sycl": Backend(
        "SYCL",
        ("GGML_SYCL", "LLAMA_SYCL"),
        b"ggml_sycl_",
        ("SYCL",),
        ("ggml_backend_sycl_get_device_count",),
        "Intel's oneAPI with oneDNN, and its setvars script run",
        "an Intel GPU and oneAPI's runtime",
    ),
}
NAMES = ("cpu", *BACKENDS)

NO_VULKAN = {"GGML_VK_VISIBLE_DEVICES": " "}  # Windows has no empty variables
CPU_ONLY = {
    **NO_VULKAN,
    "CUDA_VISIBLE_DEVICES": "-1",
    "HIP_VISIBLE_DEVICES": "-1",
    "GGML_METAL_DEVICES": "0",  # only since January 2026
    "LLAMA_ARG_DEVICE": "none",  # which llama-bench and the library ignore
}
"""Keeps a build off the backends that it has besides the CPU, but for SYCL and an older Metal."""

# To fit a model to the memory, a program first loads it with buffers of no size.
_WEIGHTS_IN = re.compile(r"load_tensors: +(.+?) (?:model )?buffer size(?! = +0\.00 )")
_MAIN_MEMORY = re.compile(r"CPU.*|AMX|BLAS|.*[ _]Host")
_GAVE_UP = re.compile(r"no usable GPU found|failed to initialize (CUDA|ROCm)|No devices found")


def default_backend() -> str:
    """On Apple silicon, every build that people run uses Metal."""
    return "metal" if (files.SYSTEM, files.processor()) == ("macos", "arm64") else "cpu"


def require_known(backend: str) -> None:
    if backend not in NAMES:
        raise InputError(f"unknown backend {backend!r}: use one of {', '.join(NAMES)}")


def find_switch(tree: Tree, backend: str) -> str:
    lists = [path for path in ("CMakeLists.txt", "ggml/CMakeLists.txt") if path in tree.files]
    text = b"\n".join(data for _, data in tree.read(lists))
    for switch in BACKENDS[backend].switches:
        if re.search(rb"^\s*option\s*\(\s*%s\s" % switch.encode(), text, re.MULTILINE):
            return switch
    raise Untestable(f"it has no {BACKENDS[backend].title} backend")


def has_placed_the_weights(log: str) -> bool:
    """Whether a log that is still growing has got past all that `used_a_device` reads."""
    first = _WEIGHTS_IN.search(log)
    return first is not None and "n_ctx" in log[first.end() :]


def used_a_device(log: str) -> bool | None:
    """Whether a program put weights on a device. None if its log does not say."""
    if places := _WEIGHTS_IN.findall(log):
        return not all(map(_MAIN_MEMORY.fullmatch, places))
    return False if _GAVE_UP.search(log) else None
