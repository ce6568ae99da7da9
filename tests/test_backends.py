"""Backends: their switches, their devices, and that the CPU never stands in for one."""

import os
import shutil

import pytest

from llama_bisect import Command, HostError, Lab
from llama_bisect.aspects import OUTPUT
from llama_build import Untestable, backends
from support import labs
from support.command import cli
from support.standins import FAULT, IDS, add_vulkan


@pytest.mark.quick
@pytest.mark.parametrize(
    ("log", "answer"),
    [
        ("load_tensors:      Vulkan0 model buffer size =   256.63 MiB", True),
        (
            "llm_load_tensors: CPU buffer size = 1\nllm_load_tensors: AMD Radeon buffer size = 9",
            True,
        ),
        ("load_tensors: offloaded 31/31 layers\nload_tensors: CPU_Mapped model buffer size", False),
        ("llm_load_tensors:  CUDA_Host buffer size =", False),
        ("warning: no usable GPU found, --gpu-layers option will be ignored", False),
        ("", None),
    ],
)
def test_a_log_tells_where_the_weights_went(log, answer):
    assert backends.used_a_device(log) is answer


@pytest.mark.parametrize(
    ("version", "switches"),
    [
        ("0.2.11", "LLAMA_CUBLAS - LLAMA_METAL LLAMA_HIPBLAS -"),
        ("0.3.38", "GGML_CUDA GGML_VULKAN GGML_METAL GGML_HIP GGML_SYCL"),
    ],
)
def test_the_switch_comes_from_the_tree(version, switches):
    def switch(tree, backend):
        try:
            return backends.find_switch(tree, backend)
        except Untestable:
            return "-"

    with Lab(repo="pypi") as lab:
        assert [
            switch(labs.tree_of(lab, version), name) for name in backends.BACKENDS
        ] == switches.split()


def test_a_backend_is_built_and_must_find_a_device(standin):
    good = standin.commit("Add Vulkan", *add_vulkan())
    fault = standin.commit("Fault", FAULT)
    ends = {"good": f"{good}@vulkan", "bad": "master@vulkan"}
    done = standin.bisect(**ends, DEVICES=1)
    assert (done.named, "--backend vulkan" in done.json["command"]) == ([fault], True)
    assert standin.bisect(**ends, DEVICES=0).refused(3, "no Vulkan device")
    assert standin.bisect(**ends).refused(3, "no Vulkan device")  # the search for one crashes
    assert standin.bisect(good=good, bad="master@vulkan").refused(2, "one backend")
    assert standin.tokenize(revision=f"{good}@vulkan", DEVICES=1).ids == IDS
    build = ("build", "master@vulkan", "--repo", standin)
    assert cli(*build, "-DGGML_VULKAN=OFF").refused(1, "holds no Vulkan code")
    assert cli("build", f"{good}@hip", "--repo", standin).refused(1, "has no HIP backend")

    on_cpu = "echo 'load_tensors: CPU model buffer size' >&2; llama-tokenize ab"
    assert standin.bisect_command(on_cpu, **ends, DEVICES=1).refused(3, "ran on the CPU")
    assert standin.bisect_command(f"{on_cpu} # -ngl 0", **ends, DEVICES=1).named == [fault]


@pytest.mark.parametrize(
    ("backend", "need"), [("metal", "macOS"), ("hip", "ROCm"), ("sycl", "oneAPI")]
)
def test_a_missing_toolkit_is_this_machines_failure(backend, need):
    if (backend == "sycl" and shutil.which("icpx")) or (backend == "hip" and shutil.which("hipcc")):
        pytest.skip("it is installed")
    assert cli("build", f"0.3.38@{backend}", "--repo", "pypi").refused(3, need)


@pytest.mark.slow
@pytest.mark.parametrize(("repo", "revision"), [("conda-forge", "b9222"), ("pypi", "0.3.7")])
def test_vulkan_runs_a_model_on_llvmpipe(repo, revision, weights, monkeypatch):
    """Needs Debian's mesa-vulkan-drivers, libvulkan-dev and glslc. Older trees give nonsense."""
    if not shutil.which("glslc"):
        pytest.skip("glslc is not installed")
    line = f"llama-simple -m {weights} -n 3 -ngl 99 'The capital of France is'"
    command = Command(f"{line} 2>&1 | cat")  # only in a pipe does the log stay in the output
    defines = {"CMAKE_CXX_FLAGS_RELEASE": "-O0"} if repo == "pypi" else {}

    def output(backend):
        with Lab(repo=repo, command=command, backend=backend, defines=defines) as lab:
            return labs.probe(lab, revision).results[0].get(OUTPUT).decode()

    monkeypatch.setenv("GGML_VK_VISIBLE_DEVICES", "0")
    on_vulkan = output("vulkan")
    assert ("Paris" in on_vulkan, backends.used_a_device(on_vulkan)) == (True, True)
    if repo == "conda-forge":  # the same package
        on_cpu = output("cpu")
        assert ("Paris" in on_cpu, backends.used_a_device(on_cpu)) == (True, False)
    monkeypatch.setenv("VK_ICD_FILENAMES", os.devnull)
    with pytest.raises(HostError, match="no Vulkan device"):
        output("vulkan")
