"""What we believe of upstream, held against its newest tree's own files."""

import re

import pytest
import yaml

from llama_bisect import Lab
from llama_bisect.aspects import OWN_LOG
from llama_bisect.inputs.flags import FLAGS
from llama_bisect.inputs.model_names import choose_file
from llama_build import backends, open_source
from llama_build.sources.spellings import Stated, stated_version
from llama_build.system import files
from support import labs
from support.mirrors import archive
from support.standins import FAULT


@pytest.fixture(scope="module")
def read():
    with Lab(repo="pypi") as lab:
        tree = labs.tree_of(lab, "0.3.38")
        yield lambda path: dict(tree.read([path]))[path].decode()


@pytest.mark.parametrize(
    ("system", "processor", "backend", "cuda", "variant"),
    [
        ("linux", "x64", "cpu", None, "ubuntu-x64"),
        ("linux", "arm64", "vulkan", None, "ubuntu-vulkan-arm64"),
        ("linux", "x64", "cuda", 12, "ubuntu-cuda-12.8-x64"),
        ("linux", "arm64", "cuda", 13, "ubuntu-cuda-13.5-arm64"),
        ("linux", "x64", "hip", None, "ubuntu-rocm-10.0-x64"),
        ("linux", "x64", "sycl", None, "ubuntu-sycl-fp32-x64"),
        ("macos", "arm64", "metal", None, "macos-arm64"),
        ("macos", "x64", "cpu", None, "macos-x64"),
        ("windows", "arm64", "cpu", None, "win-cpu-arm64"),
        ("windows", "x64", "cuda", 12, "win-cuda-12.4-x64"),
        ("windows", "x64", "cuda", 13, "win-cuda-13.5-x64"),
        ("windows", "x64", "vulkan", None, "win-vulkan-x64"),
        ("windows", "x64", "hip", None, "win-rocm-10.0-x64"),
        ("windows", "x64", "sycl", None, "win-sycl-x64"),
    ],
)
def test_the_archive_among_all_that_its_workflow_publishes(
    read, host, mirror, monkeypatch, system, processor, backend, cuda, variant
):
    workflow = read(".github/workflows/release-publish.yml")
    links = re.findall(r"releases/download/\S+/([^)]+)\)", re.sub(r"\${{.*?}}", "b900", workflow))
    for name in links:
        mirror.upload(
            900, name, archive(".zip" if name.endswith(".zip") else ".tar.gz", {name: b""})
        )
    monkeypatch.setattr(files, "SYSTEM", system)
    monkeypatch.setattr(files, "processor", lambda: processor)
    build = open_source(host, "releases", backend, cuda).fetch("b900", backend)
    names = [path.name for folder in build.library_folders for path in folder.iterdir()]
    assert [f"-bin-{variant}." in name for name in names] == [True] * (1 + (backend == "cuda"))
    assert stated_version(names[0]) == Stated(
        "b900", "", backend * (backend not in ("cpu", "metal")), cuda
    )


def test_the_images_of_a_release(read):
    workflow = read(".github/workflows/make-release.yml")
    assert 'dst="${IMAGE_REPO}:${type}${variant}-${VERSION}"' in workflow
    variants = re.findall(r'"(.*?)"', re.search(r"VARIANTS=\((.*)\)", workflow)[1])
    stated = {
        it: stated_version(f"ghcr.io/ggml-org/llama.cpp:server{it}-v0.9.0") for it in variants
    }
    assert {it.tag for it in stated.values()} == {"v0.9.0"}
    assert [stated[it].backend for it in ("", "-cuda13", "-rocm", "-intel")] == [
        "",
        "cuda",
        "hip",
        "sycl",
    ]


@pytest.mark.parametrize(
    ("path", "start", "values"),
    [
        (
            "common/common.cpp",
            "%s: build ",
            ("common_params_print_info", 9284, "afcda09d1", "GNU", "Linux", ""),
        ),
        ("common/build-info.cpp.in", "version: ", ("0.9.0-dev", 9284, "afcda09d1")),
        ("tools/llama-bench/llama-bench.cpp", r"\\nbuild: ", ("afcda09d1", 9284)),
    ],
)
def test_each_way_in_which_its_programs_print_their_version(read, path, start, values):
    line = re.search(f'"({start}.*?)"', read(path))[1].replace("\\n", "\n") % values
    log = f"ggml_vulkan: Found 1 Vulkan devices:\n0.00.012.345 I {line}and more\n"
    assert stated_version(log) == Stated("b9284", "afcda09d1")


def test_no_companion_that_it_knows_is_taken_for_the_model(read):
    table = re.search(r"(?s)sidecars = {(.*?)};", read("common/download.cpp"))[1]
    keywords = re.findall(r'{ "\w+", +"([\w-]+)"', table)
    assert len(keywords) > 4
    names = [*(f"{keyword}a-Q8_0.gguf" for keyword in keywords), "z-Q8_0.gguf"]
    assert choose_file("a/b", names, "Q8_0") == "z-Q8_0.gguf"


def test_its_programs_have_the_flags_that_place_and_load_a_model(read):
    flags = set(re.findall(r'"(--?[a-z][\w-]*)"', read("common/arg.cpp")))
    assert {"--n-cpu-moe", "-ot", "-ts", "-sm", "-dev", "--load-mode"} <= flags & set(FLAGS)


def test_the_report_has_the_fields_and_the_words_of_its_bug_form(read, standin, tmp_path):
    form = yaml.safe_load(read(".github/ISSUE_TEMPLATE/011-bug-results.yml"))
    fields = {it["attributes"]["label"]: it["attributes"] for it in form["body"] if "id" in it}
    standin.commit("Fault", FAULT)
    standin.bisect("--lean", "--report", tmp_path / "bug.md")
    ours = dict(re.findall(r"(?m)^### (.*)\n\n(.*)", (tmp_path / "bug.md").read_text()))
    assert list(ours) == list(fields)
    for label in ("Operating systems", "GGML backends"):
        assert ours[label] in fields[label]["options"]
    assert {it.title for it in backends.BACKENDS.values()} <= set(
        fields["GGML backends"]["options"]
    )


def test_the_report_of_a_wrong_output_has_the_librarys_own_log(tiny_llama):
    with Lab(repo="conda-forge", model=tiny_llama, watch="output", workloads="short") as lab:
        log = labs.probe(lab, "b9222", "a").results[0].get(OWN_LOG)
    assert "llama_model_loader: loaded meta data" in log
    assert len(log) < 6100
