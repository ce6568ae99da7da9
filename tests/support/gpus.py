"""This machine's GPU, and the inputs of `pytest -m gpu`.

`python -m support.gpus` fills the folder `INPUTS`, after which those tests need no network.
"""

import contextlib
import ctypes
import math
import multiprocessing
import os
import shutil
import sys
import tarfile
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
from filelock import FileLock

from llama_bindings.devices import free_memory
from llama_bindings.library import open_library
from llama_bindings.tensors import ggml_of
from llama_build import BuildOptions, Host, HostError
from llama_build.native import cuda
from support import faults, llamas
from support.repos import Repo, write_release

INPUTS = Path(__file__).parents[2] / ".gpu-inputs"
_NEVER_BUILT = ("docs", "media", "models")


def prepare():
    """Returns the archive of the one tree."""
    archive = INPUTS / f"llama.cpp-{faults.ON_A_DEVICE}.tar.gz"
    INPUTS.mkdir(exist_ok=True)
    with FileLock(INPUTS / "lock"):
        if not archive.exists():
            with tempfile.TemporaryDirectory() as folder:
                write_release(faults.ON_A_DEVICE, Path(folder))
                with tarfile.open(INPUTS / "unfinished", "w:gz") as file:
                    for path in sorted(Path(folder).iterdir()):
                        if path.name not in _NEVER_BUILT:
                            file.add(path, path.name)
            (INPUTS / "unfinished").replace(archive)
    return archive


def tree(path):
    """A repository with the prepared tree, tagged `good`."""
    repo = Repo(path)
    with tarfile.open(prepare()) as file:
        file.extractall(path, filter="data")
    repo.commit(f"Take the tree of {faults.ON_A_DEVICE}")
    repo.git("tag", "good")
    return repo


@dataclass(frozen=True)
class Gpu:
    backend: str
    shown: dict
    """Variables under which the backend has just one device."""
    hidden: dict | None
    """Variables under which it has none."""
    is_emulated: bool = False


def _only_the_first(backend, variable):
    first = os.environ.get(variable, "0").split(",")[0]
    return Gpu(backend, {variable: first}, {variable: "-1"})


def _cuda():
    cuda.require_driver()
    with Host() as host:
        cuda.Toolkit(host, BuildOptions("cuda")).check()
    return _only_the_first("cuda", "CUDA_VISIBLE_DEVICES")


def _metal():
    if sys.platform != "darwin" or os.uname().machine != "arm64":
        raise HostError("this is no Mac with Apple's silicon")
    return Gpu("metal", {}, None)


def _hip():
    if not Path("/dev/kfd").exists() or not (shutil.which("hipcc") or Path("/opt/rocm").exists()):
        raise HostError("it needs an AMD GPU and ROCm")
    return _only_the_first("hip", "HIP_VISIBLE_DEVICES")


def _vulkan_device_types():
    """The `VkPhysicalDeviceType` of each device, in the order in which ggml numbers them."""
    try:
        loader = ctypes.CDLL("vulkan-1" if os.name == "nt" else "libvulkan.so.1")
    except OSError:
        return []
    request, instance = (ctypes.c_uint32 * 16)(1), ctypes.c_void_p()  # only `sType` is not zero
    if loader.vkCreateInstance(request, None, ctypes.byref(instance)):
        return []
    count, devices, types = ctypes.c_uint32(64), (ctypes.c_void_p * 64)(), []
    if not loader.vkEnumeratePhysicalDevices(instance, ctypes.byref(count), devices):
        for device in devices[: count.value]:
            properties = (ctypes.c_uint32 * 1024)()
            loader.vkGetPhysicalDeviceProperties(ctypes.c_void_p(device), properties)
            types.append(properties[4])
    loader.vkDestroyInstance(instance, None)
    return types


def _vulkan():
    discrete, integrated, virtual, emulated = 2, 1, 3, 4
    types = _vulkan_device_types()
    best = next((it for it in (discrete, integrated, virtual, emulated) if it in types), None)
    if not best:
        raise HostError("it needs a driver, such as llvmpipe from Debian's mesa-vulkan-drivers")
    if not shutil.which("glslc"):
        raise HostError("it needs glslc and Vulkan's headers")
    variable = "GGML_VK_VISIBLE_DEVICES"
    return Gpu("vulkan", {variable: str(types.index(best))}, {variable: " "}, best == emulated)


FINDERS = {"cuda": _cuda, "metal": _metal, "hip": _hip, "vulkan": _vulkan}


def find(backends=FINDERS):
    """The first of these that has a device and a toolkit, or else what each one lacks."""
    reasons = []
    for backend in backends:
        try:
            return FINDERS[backend]()
        except HostError as error:
            reasons.append(f"{backend}: {error}")
    return "; ".join(reasons)


_STEP = 256 << 20
_LEFT = 3 << 30  # half of it is then kept back, which is ample for cuBLAS and a small context


def _new_process():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def _free_here(library):
    return sum(free_memory(open_library(library, None)).values())


def free_bytes(library):
    """What the device tells a new process. It is 0 if weights stay in main memory."""
    with _new_process() as process:
        return process.submit(_free_here, library).result()


def _take(library, steps):
    function, pointer = ggml_of(open_library(library, None)).function, ctypes.c_void_p
    [name] = free_memory(open_library(library, None))
    device = function("ggml_backend_dev_by_name", pointer, ctypes.c_char_p)(name.encode())
    kind = function("ggml_backend_dev_buffer_type", pointer, pointer)(device)
    allocate = function("ggml_backend_buft_alloc_buffer", pointer, pointer, ctypes.c_size_t)
    for _ in range(steps):
        assert allocate(kind, _STEP), f"{name} has less memory than it says"


@contextlib.contextmanager
def memory_held(library):
    """Another process holds all but about 3 GiB of the device. Yields the bytes that are free.

    It takes only one step if the device's report does not show that, as in this tree's Vulkan.
    """
    before = free_bytes(library)
    with _new_process() as holder:
        holder.submit(_take, library, 1).result()
        if (free := free_bytes(library)) < before:
            holder.submit(_take, library, max(0, free - _LEFT) // _STEP).result()
            free = free_bytes(library)
        yield free


_LIVE_UNITS, _LIVE_EXPERTS = 512, 8


def _shapes_of_a_layer(width, hidden, experts):
    each, end = ((experts,), "_exps") if experts else ((), "")
    shapes = {f"attn_{name}": (width, width) for name in ("q", "k", "v", "output")}
    shapes |= {f"ffn_{name}{end}": (*each, hidden, width) for name in ("gate", "up")}
    shapes |= {f"ffn_down{end}": (*each, width, hidden)}
    shapes |= {"attn_norm": (width,), "ffn_norm": (width,)}
    return shapes | ({"ffn_gate_inp": (experts, width)} if experts else {})


def _fill(name, values, rng):
    if "norm" in name:
        values[:] = rng.uniform(0.5, 1.5, values.shape)
        return
    if "exps" in name or "gate_inp" in name:
        values = values[:_LIVE_EXPERTS]
    elif "ffn" in name:
        values = values[:, :_LIVE_UNITS] if "down" in name else values[:_LIVE_UNITS]
    values[:] = rng.normal(0, values.shape[-1] ** -0.5, values.shape)
    if "gate_inp" in name:  # half of the live experts then score above all the empty ones
        values[1::2] = -values[::2]


def write_larger_than(size, path, has_experts):
    """A Llama in a sparse file, whose FFN is zero but for a few experts or units in each layer.

    It grows by layers, since Vulkan may limit a tensor to 128 MiB.
    """
    width, hidden, experts = (256, _LIVE_UNITS, 128) if has_experts else (1024, 16384, 0)
    layer = _shapes_of_a_layer(width, hidden, experts)
    layers = size // (4 * sum(map(math.prod, layer.values()))) + 1
    shapes = dict.fromkeys(("token_embd", "output"), (len(llamas.TOKENS), width))
    shapes["output_norm"] = (width,)
    shapes |= {f"blk.{at}.{name}": shape for at in range(layers) for name, shape in layer.items()}
    with contextlib.closing(gguf.GGUFWriter(path, "llama")) as writer:
        llamas.describe(writer, width, layers, hidden, heads=width // 64)
        if experts:
            writer.add_expert_count(experts)
            writer.add_expert_used_count(llamas.EXPERTS_USED)
        for name, shape in shapes.items():
            writer.add_tensor_info(f"{name}.weight", shape, np.dtype("f4"), 4 * math.prod(shape))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    weights = 4 * sum(map(math.prod, shapes.values()))
    os.truncate(path, path.stat().st_size + gguf.GGUF_DEFAULT_ALIGNMENT + weights)
    rng = np.random.default_rng(1)
    for tensor in gguf.GGUFReader(path, "r+").tensors:
        _fill(tensor.name, tensor.data, rng)
    return path


if __name__ == "__main__":
    print(prepare())
