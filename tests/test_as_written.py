"""Versions, prompts and ranges as a bug report has them."""

import pytest

from llama_bisect import Case, InputError, Lab, process_escapes
from llama_bisect.engine.stepping_back import step_back
from llama_build.sources.spellings import Stated, stated_version
from support.command import FOX, FOX_IDS, cli
from support.standins import FAULT, IDS
from support.worlds import CASE, Tokens, ids_of, line

SPELLINGS = {
    "version: 4349 (081b29bd)": ("b4349", "081b29bd"),
    "version: 4349 (081b29bd)\r\nbuilt with cc 12.2 for x86_64\r\n": ("b4349", "081b29bd"),
    "`4349 (081b29bd)`": ("b4349", "081b29bd"),
    "version: 0.1.2-dev (build 10507, commit 95c409c13)": ("b10507", "95c409c13"),
    "build: 4df6e859e (7349)": ("b7349", "4df6e859e"),
    "build: 1234567 (7349)": ("b7349", "1234567"),
    "build: 7349 (4df6e859e) with cc for x86_64": ("b7349", "4df6e859e"),
    "main: build = 1573 (9e359a4f)": ("b1573", "9e359a4f"),
    "b8935-f454bd7eb": ("b8935", "f454bd7eb"),
    "server-vulkan-b9438": ("b9438", "", "vulkan"),
    "ghcr.io/ggml-org/llama.cpp:server-b9438": ("b9438", ""),
    "llama-b9438-bin-win-cuda-12.4-x64.zip": ("b9438", "", "cuda", 12),
    "llama-b4349-bin-win-cublas-cu12.2.0-x64": ("b4349", "", "cuda", 12),
    "C:\\dl\\llama-b9438-bin-win-hip-radeon-x64.zip": ("b9438", "", "hip"),
    "ghcr.io/ggml-org/llama.cpp:server-cuda13-v0.9.0": ("v0.9.0", "", "cuda", 13),
    "light-intel-v1.0.0": ("v1.0.0", "", "sycl"),
    "llama.cpp-0.9.0.tar.gz": ("v0.9.0", ""),
    "llama.cpp-b9438.zip": ("b9438", ""),
    "llama.cpp@0.9.0": ("v0.9.0", ""),
    "b8224 Windows Vulkan": ("b8224", "", "vulkan"),
    "b8224(Working)": ("b8224", ""),
    "llama.cpp-cuda (b8224)": ("b8224", "", "cuda"),
    "v.0.4.1 (b10978) on an Intel CPU": ("b10978", ""),
    "llama.cpp=8224": ("b8224", ""),
    "llama.cpp   8224   cpu_mkl_h0393721_0   conda-forge": ("b8224", ""),
    "llama.cpp-0.0.8224-cuda122_311h534df46_0.conda": ("b8224", "", "cuda", 12),
    "https://github.com/ggml-org/llama.cpp/releases/tag/b8224": ("b8224", ""),
    "1!0.9.0": ("v0.9.0", ""),
    "llama.cpp   1!0.9.0   cpu_mkl_h0393721_0   conda-forge": ("v0.9.0", ""),
    "version: 0.9.0 (build 0, commit unknown)": ("v0.9.0", ""),
    "version: 0.9.0-dev (build 1, commit 4dee52f)": ("", "4dee52f"),
    "0.00.012 I common_params_print_info: build 9284 (afcda09d1) with GNU 14 for Linux": (
        "b9284",
        "afcda09d1",
    ),
    "ggml_cuda_init: found 1 CUDA devices:\r\n  Device 0: RTX 4090, compute capability 8.9\r\n"
    "version: 4349 (081b29bd)\r\nbuilt with MSVC": ("b4349", "081b29bd"),
    "version: 1 (4dee52f)": ("", "4dee52f"),
    "version: 0 (unknown)": ("", ""),
}


@pytest.mark.quick
@pytest.mark.parametrize(("text", "meant"), SPELLINGS.items())
def test_a_stated_version(text, meant):
    assert stated_version(text) == Stated(*meant)


@pytest.mark.quick
@pytest.mark.parametrize("text", ["b8224~99999", "origin/b8224-fix", "b8224 or b8225", "b8224"])
def test_what_is_no_stated_version(text):
    assert stated_version(text) is None


@pytest.mark.quick
@pytest.mark.git
def test_git_takes_the_commit_and_shows_it(standin, caplog):
    first, second = standin.notes(1), standin.notes(1)
    standin.git("tag", "b4349", first)
    standin.git("tag", "v0.2.0", first)
    standin.git("branch", "server-b4349", second)
    with Lab(repo=standin.path) as lab:
        resolve = lab.resources.source.resolve
        assert resolve(f"version: 4349 ({second[:8]})") == second
        assert second[:12] in caplog.text
        assert resolve(f"version: 1 ({first[:7]})") == resolve("server-cuda-b4349") == first
        assert (resolve("v0.2.0"), resolve("server-b4349")) == (first, second)
        for text, advice in [
            ("b4349-0123456789", "write b4349"),
            ("version: 0 (unknown)", "try its date"),
            ("0.2.0", "own is v0.2.0"),
        ]:
            with pytest.raises(InputError, match=advice):
                resolve(text)


def test_conda_forge_takes_the_number():
    with Lab(repo="conda-forge") as lab:
        assert lab.resources.source.resolve("build: 4df6e859e (8224)") == "b8224"
        assert lab.resources.source.earlier("b6402") == ["b6191", "b5649"]
        with pytest.raises(InputError, match="git source"):
            lab.resources.source.resolve("master")


@pytest.mark.quick
@pytest.mark.parametrize(
    ("given", "meant"),
    [
        (rb"a\n\r\t\'\"b", b"a\n\r\t'\"b"),
        (rb"\\n", rb"\n"),
        (rb"\xe6\xAD\x00", b"\xe6\xad\0"),
        (b"\\q \\xg1 \\u0041 \\", None),
    ],
)
def test_escapes_are_read_as_llama_tokenize_reads_them(given, meant):
    assert process_escapes(Case(given)).text == (meant or given)


def test_a_prompt_from_standard_input_with_and_without_escapes(standin):
    def ids(*more):
        given = ("--repo", standin, "--model", standin.model, "--file", "-", "--json", *more)
        return cli("tokenize", "master", *given, shell=r'''printf '%s\r\n' '\t' | "$@"''').ids

    assert (ids(), ids("--escape")) == (list(b"\\t\r\n"), list(b"\t\r\n"))


WALKS = {
    "A*90 B*10": "83",
    "A B*99": "0",
    "A*50 -*40 B*10": "35",
    "refuse*60 A*3 B*37": "61",
    "refuse*60 B*40": "never-right",
    "B": "never-right",
    "B A": "no-change",
    "A -": "untestable",
    "refuse*5": "untestable",
}


@pytest.mark.quick
@pytest.mark.parametrize(("words", "answer"), WALKS.items())
def test_stepping_back_to_a_good_revision(words, answer):
    world = line(words)
    found = step_back(world.observer(Tokens()), list(world.graph)[-1], [CASE], [ids_of("A")], 1)
    assert getattr(found, "status", found) == answer
    assert len(world.jobs) <= 14


def test_a_range_needs_no_good_end_where_something_says_what_is_right(standin):
    fault = standin.commit("Fault", FAULT)
    standin.notes(2)
    bad = ("run", "--repo", standin, "--bad", "master", "--json")
    assert cli(*bad, *standin.input, "--expect", IDS).named == [fault]
    assert cli(*bad, "--exec", "llama-tokenize a | grep -q 97", "--exit-code").named == [fault]
    assert cli(*bad, *standin.input).refused(2, "give --good")


@pytest.mark.usefixtures("release_builds")
def test_the_readmes_regression_from_the_bad_end_alone():
    done = cli("run", "--repo", "pypi", "--bad", "0.2.12", *FOX, "--expect", FOX_IDS, "--json")
    assert done.named == ["0.2.12"]
