"""Full builds and programs of real trees, for the CPU and CUDA."""

import ctypes.util
import os
import re
import shutil
import subprocess
import sys

import gguf
import pytest

from llama_bindings import Tokenizer
from llama_bisect import Lab, build
from llama_build.backends import find_switch
from support import cuda_runtime, labs, llamas
from support.command import FOX, FOX_IDS, FOX_WRONG_IDS, cli
from support.repos import write_llama_cpp_python
from support.standins import cmake

slow = pytest.mark.slow
needs_cuda = pytest.mark.skipif(
    not os.environ.get("CUDACXX"), reason="CUDACXX names no nvcc with cuBLAS"
)
HAS_DRIVER = bool(ctypes.util.find_library("cuda"))


@pytest.mark.usefixtures("release_builds")
def test_an_install_works_from_anywhere_under_todays_names(tmp_path, spm):
    what = ("0.2.12", "--repo", "pypi", "--target", "llama-quantize")
    done = cli("build", *what, "--prefix", tmp_path / "a", "--json")
    assert done.json["library"] == str(tmp_path / "a/lib/libllama.so")
    moved = (tmp_path / "a").rename(tmp_path / "b")
    program = moved / "bin/llama-quantize"
    assert "usage" in subprocess.run([program], capture_output=True, text=True).stdout
    assert str(moved) in subprocess.check_output(["ldd", program], text=True)
    with Tokenizer(spm, moved / "lib/libllama.so") as tokenizer:
        assert tokenizer.encode(FOX[-1]) == FOX_WRONG_IDS


def test_a_missing_toolkit_is_our_failure():
    assert cli(
        "build", "0.2.11", "--repo", "pypi", "--backend", "cuda", CUDACXX="/no/nvcc"
    ).refused(3, "needs nvcc")


@slow
@needs_cuda
@pytest.mark.parametrize(
    ("version", "switch"),
    [("0.2.11", "LLAMA_CUBLAS"), ("0.2.58", "LLAMA_CUDA"), ("0.2.80", "GGML_CUDA")],
)
def test_cuda_builds_hold_cuda_code(version, switch, library):
    with Lab(repo="pypi", backend="cuda", cuda_arch="52") as lab:
        assert find_switch(labs.tree_of(lab, version), "cuda") == switch
        built = build(lab, version)
    sections = subprocess.check_output(
        ["readelf", "-SW", *built.prefix.glob("lib/*.so")], text=True
    )
    assert ".nv_fatbin" in sections
    assert b".nv_fatb" not in library("0.2.11", "full").read_bytes()


@slow
@needs_cuda
def test_a_lean_cuda_build_grows_to_the_kernels_that_a_model_calls(tmp_path):
    """The instances that the newer tree asks for first have other parameters in the older."""
    variables = cuda_runtime.write(os.environ["CUDACXX"], tmp_path / "runtime")
    model = llamas.write_llama(tmp_path / "m.gguf", kind=gguf.GGMLQuantizationType.Q8_0, heads=1)
    options = "--backend", "cuda", "--cuda-arch", "90", "--watch", "output", "--workload", "short"
    words = "compare", "0.3.38", "0.3.16", "--repo", "pypi", "--model", model, *options
    done = cli(*words, "--lean", "--json", **variables)
    assert [column["build"] for column in done.json["columns"]] == ["lean", "lean"]
    assert {it["results"][0]["outcome"] for it in done.json["columns"]} == {"ok"}
    assert len(set(re.findall(r"Adding void (mul_mat_q_case<.*?>)", done.err))) == 2


@slow
@needs_cuda
@pytest.mark.parametrize("header", ["nvml.h", "cub/cub.cuh"])
@pytest.mark.parametrize("level", ["--lean", "--full"])
def test_a_part_of_the_toolkit_that_is_missing_is_our_failure(standin, tmp_path, header, level):
    lacks = f'#error "{header}: No such file or directory"\n'
    uses = "enable_language(CUDA)\ntarget_sources(llama PRIVATE ggml-cuda.cu)\n"
    option = cmake('option(GGML_CUDA "" OFF)')
    standin.commit("Add", ("ggml-cuda.cu", None, lacks), option, ("CMakeLists.txt", None, uses))
    variables = cuda_runtime.write(os.environ["CUDACXX"], tmp_path / "runtime")
    assert standin.tokenize("--backend", "cuda", level, **variables).refused(3, "with cuBLAS, CCCL")


@slow
@needs_cuda
def test_a_cpu_build_never_passes_for_cuda():
    done = cli("build", "0.2.11", "--repo", "pypi", "--backend", "cuda", "-D", "LLAMA_CUBLAS=OFF")
    assert done.refused(1, "holds no CUDA code")


@slow
@needs_cuda
def test_cuda_gives_the_cpus_ids_or_says_that_there_is_no_driver():
    done = cli("compare", "0.2.11", "0.2.11@cuda", "--repo", "pypi", *FOX, "--json")
    if HAS_DRIVER:
        assert [column["results"][0]["ids"] for column in done.json["columns"]] == [FOX_IDS] * 2
    else:
        assert done.refused(3, "NVIDIA driver")


@slow
@pytest.mark.skipif(not shutil.which("clang++"), reason="clang is not installed")
@pytest.mark.parametrize(
    ("version", "level"), [("0.2.11", "lean"), ("0.2.11", "full"), ("0.3.6", "lean")]
)
def test_clang(version, level):
    result = cli(
        "tokenize",
        version,
        "--repo",
        "pypi",
        *FOX,
        f"--{level}",
        "--json",
        CC="clang",
        CXX="clang++",
    ).json
    assert (result["build"], result["results"][0]["ids"]) == (level, FOX_IDS)
    assert "clang" in result["versions"]["compiler"]


def test_a_build_serves_llama_cpp_python(tmp_path, spm):
    """Its Python half is taken from the release, and is given our library."""
    with Lab(repo="pypi") as lab:
        built = build(lab, "0.2.11", prefix=tmp_path / "prefix")
    write_llama_cpp_python("0.2.11", tmp_path / "more")
    (tmp_path / "more/diskcache.py").touch()
    model = f"llama_cpp.Llama({str(spm)!r}, vocab_only=True)"
    code = f"import llama_cpp; print({model}.tokenize({FOX[-1].encode()}))"
    env = {"LLAMA_CPP_LIB": str(built.library), "PYTHONPATH": str(tmp_path / "more")}
    output = subprocess.check_output([sys.executable, "-c", code], env=env, text=True)
    assert output.strip() == str(FOX_IDS)
