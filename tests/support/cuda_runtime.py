"""A stand-in for CUDA's driver and runtime, with one H100 whose kernels do nothing.

llama.cpp's own host code runs on it, so it shows which kernels a model calls, but no number.
"""

import os
import re
import subprocess
from pathlib import Path

_RUNTIME = r"""
#include <cuda_runtime_api.h>
#include <stdlib.h>
#include <string.h>
#define DONE return cudaSuccess
typedef cudaError_t Status;
Status cudaGetDeviceCount(int *count) { *count = 1; DONE; }
Status cudaGetDevice(int *device) { *device = 0; DONE; }
Status cudaGetDeviceProperties(struct cudaDeviceProp *it, int device) {
    *it = (struct cudaDeviceProp) {
        .name = "A stand-in", .major = 9, .warpSize = 32, .multiProcessorCount = 132,
        .totalGlobalMem = 80ul << 30, .sharedMemPerBlock = 48 << 10,
        .sharedMemPerBlockOptin = 227 << 10, .sharedMemPerMultiprocessor = 228 << 10,
    };
    DONE;
}
Status cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr name, int device) {
    *value = 0;
    DONE;
}
Status cudaMemGetInfo(size_t *free, size_t *all) { *free = *all = 80ul << 30; DONE; }
Status cudaMalloc(void **at, size_t size) {
    size = size / 256 * 256 + 256;
    memset(*at = aligned_alloc(256, size), 0, size);
    DONE;
}
Status cudaMallocHost(void **at, size_t size) { return cudaMalloc(at, size); }
Status cudaFree(void *at) { free(at); DONE; }
Status cudaFreeHost(void *at) { return cudaFree(at); }
Status cudaMemcpyAsync(void *to, const void *from, size_t size, enum cudaMemcpyKind kind,
                       cudaStream_t stream) {
    memmove(to, from, size);
    DONE;
}
Status cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
    *status = cudaStreamCaptureStatusNone;
    DONE;
}
Status cudaFuncGetAttributes(struct cudaFuncAttributes *it, const void *kernel) {
    *it = (struct cudaFuncAttributes) {.ptxVersion = 90, .binaryVersion = 90};
    DONE;
}
Status cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(
    int *blocks, const void *kernel, int size, size_t memory, unsigned flags) {
    *blocks = 1;
    DONE;
}
"""
_DRIVER = "int cuDeviceGetAttribute(int *value) { return *value = 0; }"


def write(nvcc, folder):
    """Returns the variables under which a build takes it for the real thing."""
    root = Path(nvcc).resolve().parent.parent
    [header, *_] = root.glob("**/include/cuda_runtime_api.h")
    folder.mkdir(parents=True, exist_ok=True)
    for name, source in {"cudart": _RUNTIME, "cublas": "", "cublasLt": "", "cuda": _DRIVER}.items():
        [real, *_] = header.parent.parent.glob(f"lib*/**/lib{name}.so")
        listing = subprocess.check_output(["objdump", "-pT", real], text=True)
        soname = re.search(r"SONAME\s+(\S+)", listing)[1]
        functions = set(re.findall(r"(?m)DF \.text.* (\w+)$", listing))
        idle = "".join(f"__attribute__((weak)) int {it}() {{ return 0; }}\n" for it in functions)
        (folder / "idle.c").write_text(idle)
        (folder / "own.c").write_text(source)
        linking = f"-Wl,-soname,{soname}" + ",--default-symver" * (name != "cuda")
        command = ["cc", "-shared", "-fPIC", f"-I{header.parent}", linking, "own.c", "idle.c"]
        subprocess.run([*command, "-o", soname], cwd=folder, check=True)
    folders = filter(None, [str(folder), os.environ.get("LD_LIBRARY_PATH")])
    return {"CUDACXX": str(nvcc), "LD_LIBRARY_PATH": os.pathsep.join(folders)}
