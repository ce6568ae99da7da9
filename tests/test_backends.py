"""Backends: their switches, their devices, and that the CPU never stands in for one."""

import os
import shlex
import shutil

import pytest

from llama_bisect import Command, HostError, Lab
from llama_bisect.aspects import OUTPUT
from llama_bisect.oracles.command import devices
from llama_bisect.settings import Settings
from llama_build import Untestable, backends
from llama_build.native import options
from llama_build.system import files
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
        ("load_tensors: Vulkan0 model buffer size =     0.00 MiB", None),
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


def test_vulkan_headers_that_are_too_old_are_this_machines_failure(standin):
    uses = "vulkan.cpp", None, "namespace vk {}\nvoid set() { vk::LayerSettingEXT setting; }\n"
    standin.commit("Add", *add_vulkan(), uses)
    assert standin.tokenize("--backend", "vulkan").refused(3, "install a recent Vulkan SDK")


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


@pytest.mark.quick
@pytest.mark.parametrize(
    ("system", "processor", "backend"),
    [("macos", "arm64", "metal"), ("macos", "x64", "cpu"), ("linux", "arm64", "cpu")],
)
def test_the_default_is_what_people_run(monkeypatch, system, processor, backend):
    monkeypatch.setattr(files, "SYSTEM", system)
    monkeypatch.setattr(files, "processor", lambda: processor)
    assert Settings().snapshot().backend == backend
    assert Settings(backend="cpu").snapshot().backend == "cpu"


@pytest.mark.quick
@pytest.mark.parametrize(
    ("line", "verbose"),
    [
        ("A=1 llama-bench -m a -p 8 2>/dev/null | grep t", "A=1 llama-bench -m a -p 8 --verbose"),
        ("llama-cli --log-disable -lv 0 -m a; rm b", "llama-cli -m a --verbose"),
        (
            "llama-quantize a b Q4_0 && llama-cli -m b",
            "llama-quantize a b Q4_0 && llama-cli -m b --verbose",
        ),
        ("llama-cli --version", ""),
    ],
)
def test_the_line_that_finds_out_the_device(line, verbose):
    assert devices.made_to_log(line, lambda call: {"--verbose": ""}) == verbose


def seen_on_b9222(line, backend, serve=None):
    with Lab(repo="conda-forge", command=Command(line, serve=serve), backend=backend) as lab:
        return labs.probe(lab, "b9222").results[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "serve"),
    [
        ("llama-bench -m {} -p 8 -n 0 -r 1 {}", None),
        ("llama-completion -m {} -p a -n 2 {} 2>/dev/null", None),
        ("llama-cli -m {} -p a -n 2 {}", None),
        ("curl localhost:8080/health", "llama-server -m {} {}"),
    ],
)
def test_a_silent_program_is_known_to_have_run_on_the_cpu(llvmpipe, tiny_llama, line, serve):
    def seen(flags):
        given = shlex.quote(str(tiny_llama)), flags
        return seen_on_b9222(line.format(*given), "vulkan", serve and serve.format(*given))

    assert not seen("-ngl 99").failure
    with pytest.raises(HostError, match="ran on the CPU, not on Vulkan"):
        seen("-dev none")


@pytest.mark.slow
def test_a_gpu_that_no_variable_hides_is_kept_out_by_flags(llvmpipe, tiny_llama, monkeypatch):
    """Vulkan takes the part of Metal before 2026, and llama-bench would use either."""
    monkeypatch.setattr(options, "CPU_ONLY", {"LLAMA_ARG_DEVICE": "none"})
    line = f"llama-bench -m {shlex.quote(str(tiny_llama))} -p 8 -n 0 -r 1 -v -ngl 99"
    with pytest.raises(HostError, match="used a GPU"):
        seen_on_b9222(line, "cpu")
    monkeypatch.setattr(options, "default_backend", lambda: "metal")
    assert not seen_on_b9222(line, "cpu").failure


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
