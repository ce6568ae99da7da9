"""Bisecting published builds: conda-forge's own, and real builds on a mirror of upstream's."""

import subprocess
import sys
from pathlib import Path

import pytest

from llama_bisect import Lab, build
from llama_build import Build, Level
from support.command import FOX, FOX_IDS, FOX_WRONG_IDS, cli, shared
from support.mirrors import LAYOUTS, contents
from support.standins import FAULT, IDS, cmake, tokenizing

NO_TOOLS = {"PATH": str(Path(sys.executable).parent)}
STOP_TOKEN = ("--model", "vocab:qwen2", "--text", "a</s>", "--json")
LINUX = {era: layouts[0] for era, layouts in LAYOUTS.items()}


def built(repo, revision="master", programs=("llama-tokenize",), **settings):
    with Lab(repo=repo.path, **settings) as lab:
        return contents(build(lab, revision, targets=programs).prefix)


def on_releases(good, bad, *more, **env):
    return cli("run", "--repo", "releases", "--good", good, "--bad", bad, *more, "--json", **env)


def test_conda_forges_builds_need_neither_git_nor_a_compiler():
    ends = ("run", "--repo", "conda-forge", "--good", "b7880", "--bad", "8224")
    [change] = cli(*ends, *STOP_TOKEN, **NO_TOOLS).json["changes"]
    assert (change["revision"], change["previous"], change["build"]) == (
        "b8224",
        "b7880",
        "downloaded",
    )
    assert (change["before"]["ids"], change["after"]["ids"]) == ([64, 522, 82, 29], [64, 128247])
    assert change["commits_between"].endswith("/compare/b7880...b8224")
    offline = {"HTTPS_PROXY": "http://127.0.0.1:9"}
    assert cli("tokenize", "b8224", "--repo", "conda-forge", *STOP_TOKEN, **offline).ids[1:] == [
        128247
    ]


def test_conda_forges_programs_run_here_and_where_they_are_installed(spm, tmp_path):
    line = f"llama-tokenize -m {spm} -p '{FOX[-1]}' --ids --log-disable"
    ends = ("--repo", "conda-forge", "--good", "b7880", "--bad", "b8224", "--repeat", 2)
    result = cli("run", *ends, "--exec", line, "--json", **NO_TOOLS).json
    printed = result["endpoints"][1]["results"][0]["output"]
    assert (result["status"], printed) == ("no-change", f"{FOX_IDS}\n")
    cli("build", "b8224", "--repo", "conda-forge", "--prefix", tmp_path)
    env = {"PATH": str(tmp_path / "bin")}
    assert subprocess.check_output(line, shell=True, env=env, text=True) == printed


def test_another_packages_program_in_a_conda_build_is_no_use_of_the_build():
    """Such as `clear` and `tput`, in a script that goes on to run some other llama.cpp."""
    ends = ("--repo", "conda-forge", "--good", "b7880", "--bad", "b8224", "--repeat", 2)
    result = cli("run", *ends, "--exec", "tput -V > /dev/null && echo 5", "--json", **NO_TOOLS).json
    assert result["status"] == "untestable" and "uses nothing of the build" in result["message"]


def test_a_downloads_programs_are_llama_cpps_own_under_any_eras_names(tmp_path):
    own = ["llama", "llama-server", "main", "server", "test-rope", "convert_hf_to_gguf.py"]
    own += ["rpc-server", "benchmark"]
    (tmp_path / "bin").mkdir()
    for name in (*own, "tput", "zstd", "libllama.so"):
        (tmp_path / "bin" / name).touch()
    assert {path.name for path in Build(tmp_path, Level.DOWNLOADED).programs} == set(own)


@pytest.mark.github
def test_upstreams_own_binaries():
    [change] = on_releases("b7880", "b8224", *STOP_TOKEN[:-1]).json["changes"]
    assert change["build"] == "downloaded"
    assert (change["before"]["ids"], change["after"]["ids"]) == ([64, 522, 82, 29], [64, 128247])


def test_a_failing_channel_is_this_machines_failure(mirror, tmp_path):
    done = cli("tokenize", "b1", "--repo", "conda-forge", *FOX, CONDA_CHANNEL_ALIAS=mirror.url)
    assert done.refused(3, "cannot read the channel")
    assert mirror.asked_for("/conda-forge/")


@pytest.fixture(scope="module")
def real_builds():
    with Lab(repo="pypi") as lab:
        return [contents(build(lab, version).prefix) for version in ("0.2.11", "0.2.12")]


def test_real_builds_in_each_layout_with_gaps_and_a_broken_archive(real_builds, mirror):
    right, wrong = real_builds
    for number in (1, 5, 9, 13, 17, 21, 26, 29, 33, 36, 40):
        layout = LINUX["2024" if number < 20 else "2025" if number < 30 else "2026"]
        path = mirror.publish(number, right if number < 24 else wrong, layout)
        if number == 17:
            mirror.files[path] = mirror.files[path][:5000]
    mirror.tag(11)  # its upload failed

    done = on_releases("b1", "b40", *FOX, **NO_TOOLS)
    [change] = done.json["changes"]
    assert (change["previous"], change["revision"]) == ("b21", "b26")
    assert (change["before"]["ids"], change["after"]["ids"]) == (FOX_IDS, FOX_WRONG_IDS)
    assert "is damaged" in done.err


def test_a_bisect_of_13_builds_stays_within_half_of_githubs_limit(standin, mirror):
    right = built(standin)
    standin.commit("Fault", FAULT)
    wrong = built(standin)
    uploads = [mirror.publish(number, build) for number, build in ((1, right), (2, wrong))]
    for number in range(3, 2052):  # all share the two archives, which take time to make
        tag, model = mirror.tag(number), "b1" if number < 1234 else "b2"
        data = mirror.files[uploads[model == "b2"]]
        mirror.upload(number, f"llama-{tag}-bin-ubuntu-x64.tar.gz", data)
        mirror.files[f"/raw/{tag}/include/llama.h"] = mirror.files["/raw/b1/include/llama.h"]

    done = on_releases(3, 2051, "--exec", "llama-tokenize ab")
    assert (done.named, len(done.json["path"])) == (["b1234"], 13)
    assert (len(mirror.counted), mirror.asked_for(("/raw/", "/archive/"))) == (14, [])
    assert on_releases(3, 2051, *standin.input).named == ["b1234"]
    assert len(mirror.counted) == 27
    assert on_releases(3, 2051, *standin.input).named == ["b1234"]
    assert len(mirror.counted) == 27


@pytest.mark.slow
@pytest.mark.parametrize("version", ["0.3.9", "0.3.16"])
def test_each_era_of_real_plug_ins(version, mirror):
    defines = {"GGML_BACKEND_DL": "ON", "GGML_NATIVE": "OFF", "CMAKE_CXX_FLAGS_RELEASE": "-O0"}
    with Lab(repo="pypi", defines=defines) as lab:
        mirror.publish(1, contents(build(lab, version).prefix))
    assert cli("tokenize", 1, "--repo", "releases", *FOX, "--json").ids == FOX_IDS


@pytest.fixture
def releases(standin, mirror):
    """Twelve commits, of which the sixth is wrong. Every third is published."""
    commits = {
        n: standin.commit("Fault", FAULT) if n == 6 else standin.notes(1) for n in range(1, 13)
    }
    right, wrong = built(standin, commits[5]), built(standin, commits[6])
    for number, layout in zip((1, 4, 7, 10), [*LINUX.values(), LINUX["2026"]], strict=True):
        mirror.publish(number, right if number < 6 else wrong, layout, commits[number])
    return commits


def test_every_command_takes_published_builds(standin, releases, mirror):
    given = ("--repo", "releases", *standin.input, "--json")
    done = on_releases(1, 10, *standin.input, "--explain")
    assert (done.named, done.json["changes"][0]["explanation"]["text"] in "ab") == (["b7"], True)
    assert "among the 3 commits after b4" in done.json["message"]
    assert on_releases(1, 10, "--exec", "llama-tokenize ab").named == ["b7"]
    assert cli("timeline", 1, 10, *given).named == ["b7"]
    assert cli("tokenize", "b4@cpu", *given).ids == IDS
    assert cli("audit", "b7", "--against", "b4", *given).json["findings"]
    assert sum(path in mirror.files for path in mirror.asked_for("/releases/download")) == 4
    cli("build", "b4", "--repo", "releases", "--prefix", standin.path / "prefix")
    assert (standin.path / "prefix/lib/libllama.so").is_file()
    for option in (("-D", "A=B"), ("--patch", standin.model)):
        assert cli("tokenize", "b4", *given, *option).refused(2, "needs sources")


def test_prebuilt_compiles_only_the_endpoints_and_between_two_builds(standin, releases):
    done = standin.bisect("--prebuilt", good=releases[1], bad=releases[10])
    assert done.named == [releases[6]]
    compiled = {step["revision"] for step in done.json["path"] if step["build"] == "lean"}
    assert compiled <= {releases[number] for number in (1, 4, 5, 6, 7, 10)}
    assert "--prebuilt" in done.json["command"]
    as_fix = standin.bisect("--prebuilt", "--full", good=releases[12], bad=releases[1])
    assert (as_fix.named, as_fix.json["is_fix"]) == ([releases[6]], True)


def test_prebuilt_gives_the_range_if_only_upstreams_builds_change(standin, mirror):
    theirs = {"defines": {"CMAKE_CXX_FLAGS": "-DUPSTREAM"}}
    mirror.publish(1, built(standin, **theirs), commit=standin.base)
    between = [standin.commit("Fault", tokenizing("\n#ifdef UPSTREAM\nshift++;\n#endif"))]
    between.append(standin.notes(1))
    mirror.publish(2, built(standin, **theirs), commit=between[-1])
    done = standin.bisect("--prebuilt", "--full")
    assert (done.status, done.json["status"], done.named) == (1, "range", [None])
    assert done.json["changes"][0]["candidates"] == between
    assert "our own builds do not show it" in done.json["message"]
    assert (
        standin.bisect("--prebuilt", "--full", "-DCMAKE_CXX_FLAGS=-DUPSTREAM").named == between[:1]
    )


def test_without_tools_the_error_names_the_way_that_needs_none(standin):
    standin.notes(1)
    assert standin.bisect(CXX="none").refused(3, "--repo releases")
    assert standin.bisect(**NO_TOOLS).refused(3, "--repo releases")


def test_a_build_that_lacks_its_own_library_is_a_skip_and_one_of_the_systems_is_not(
    standin, mirror, tmp_path
):
    binaries, headers = whole = built(standin)
    mirror.publish(1, whole)
    mirror.publish(2, ({"llama-tokenize": binaries["llama-tokenize"]}, headers))
    standin.commit("Fault", FAULT)
    mirror.publish(3, built(standin))
    for watched in (standin.input, ("--exec", "llama-tokenize ab")):
        assert on_releases(1, 3, *watched).json["changes"][0]["candidates"] == ["b2", "b3"]

    standin.commit(
        "Need more",
        cmake('add_library(system SHARED system.cpp)\nlink_libraries(system "-Wl,--no-as-needed")'),
        ("system.cpp", None, "int more;"),
        tokenizing("extern int more; shift += more;"),
    )
    binaries, headers = built(standin)
    del binaries["libsystem.so"]
    mirror.publish(4, (binaries, headers))
    for watched in (standin.input, ("--exec", "llama-tokenize ab")):
        assert on_releases(1, 4, *watched).refused(3, "libsystem.so")


def test_old_programs_run_under_todays_names(standin, mirror):
    for number in (1, 2):
        binaries, headers = built(standin)
        binaries["main" if number == 1 else "llama-cli"] = binaries.pop("llama-tokenize")
        mirror.publish(number, (binaries, headers))
    done = on_releases(1, 2, "--exec", "llama-cli ab")
    assert (done.json["status"], done.json["endpoints"][0]["results"][0]["output"]) == (
        "no-change",
        "97 98\n",
    )


def test_the_next_builds_are_downloaded_while_one_is_observed(standin, mirror, tmp_path):
    right = built(standin)
    standin.commit("Fault", FAULT)
    wrong = built(standin)
    for number in range(1, 10):
        mirror.publish(number, right if number < 9 else wrong)
    mirror.spoil = lambda request: "download/b7/" in request.path and (tmp_path / "asked").touch()
    # The fifth run is on b5. It lasts until b7, which will be next, has been asked for.
    runs, asked = shared(tmp_path / "runs"), tmp_path / "asked"
    wait = (
        f"echo >> {runs}; [ $(wc -l < {runs}) -lt 5 ] || until [ -e {asked} ]; do sleep 0.01; done"
    )
    done = on_releases(1, 9, "--exec", f"{wait}; llama-tokenize ab", "--timeout", 20, cwd=tmp_path)
    assert done.named == ["b9"]
    assert None not in [step["behaviour"] for step in done.json["path"]]
