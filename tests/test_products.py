"""Versions of the products that hold a llama.cpp, and upstream's names under `--repo pypi`."""

import re
import shutil
from pathlib import Path

import pytest

from llama_build import Host, InputError, naming, open_source
from llama_build.products import release_named
from support.command import FOX, cli
from support.mirrors import mirrored
from support.servers import serve

STOP_TOKEN = ("--repo", "conda-forge", "--model", "vocab:qwen2", "--json", "--text")
# Each pin stands in its file as the product's does. The first three are also in Ollama's binaries.
ON_GITHUB = {
    "ollama@0.6.2": (
        "Makefile.sync",
        "WORKDIR=a\nFETCH_HEAD={}\n\t$(FETCH_HEAD)",
        "d7cfe1ffe0f435d0048a6058d529daf76e072d9c",
    ),
    "ollama@0.12.3": (
        "Makefile.sync",
        "FETCH_HEAD={}\r\n",
        "e54d41befcc1575f4c898c5ff4ef43970cead75f",
    ),
    "ollama@0.17.7": ("Makefile.sync", "FETCH_HEAD={}", "ec98e2002"),
    "ollama@0.34.2": ("LLAMA_CPP_VERSION", "{}\n", "b10969"),
    "ollama@0.5.7": (
        "llama/vendoring",
        "LLAMACPP_BASE_COMMIT={}\n",
        "46e3556e01b824e52395fb050b29804b6cff2a7c",
    ),
    "localai@2.29.0": (
        "Makefile",
        "GOLLAMA_VERSION?=1234567\nCPPLLAMA_VERSION?={}\n",
        "9a390c4829cd3058d26a2e2c09d16e3fd12bf1b1",
    ),
    "localai@3.8.0": (
        "backend/cpp/llama-cpp/Makefile",
        "\nLLAMA_VERSION?={}\n",
        "583cb83416467e8abf9b37349dcf1f6a0083745a",
    ),
    "localai@4.8.2": (
        "backend/cpp/llama-cpp/Makefile",
        "\nLLAMA_VERSION?={}\n",
        "221f0f6356efe2260023208365705ec5d5a7c8f5",
    ),
}
needs_npm = pytest.mark.skipif(not shutil.which("npm"), reason="npm is not installed")


def put(mirror, name, path, text):
    release = release_named(name)
    mirror.files[f"/{release.product.project}/raw/v{release.version}/{path}"] = text.encode()


@pytest.mark.quick
@pytest.mark.parametrize("name", ON_GITHUB)
def test_a_pin_is_read_from_the_file_of_its_era_and_is_kept(host, mirror, name):
    path, text, pin = ON_GITHUB[name]
    put(mirror, name, path, text.format(pin))
    assert release_named(name).pin(host) == pin
    mirror.files.clear()
    assert release_named(name.replace("@", "==v").title().replace("=V", "=v")).pin(host) == pin
    with pytest.raises(InputError, match="has no version"):
        release_named(f"{name}1").pin(host)


@pytest.mark.github
@pytest.mark.parametrize("name", ON_GITHUB)
def test_the_pins_on_github_itself(host, name):
    assert release_named(name).pin(host) == ON_GITHUB[name][2]


@pytest.mark.quick
@pytest.mark.parametrize(
    "name", ["ollama@../x", "ollama@1/..", "node-llama-cpp@file:x", "other@1.0"]
)
def test_only_a_known_product_and_a_plain_version_are_taken(name):
    assert release_named(name) is None


@pytest.mark.quick
@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ("ollama version is 0.13.3", "Ollama 0.13.3"),
        ("Ollama v0.12.3-rc1", "Ollama 0.12.3-rc1"),
        ("ollama/ollama:0.12.3-rocm", "Ollama 0.12.3"),
        ("localai/localai:v3.9.0-aio-gpu-nvidia-cuda-13", "LocalAI 3.9.0"),
        ("Node: 22.1.0\nnode-llama-cpp: 3.17.1\nPrebuilt binaries: b8179", "node-llama-cpp 3.17.1"),
        ("llama_cpp_python    0.3.6", "llama-cpp-python 0.3.6"),
    ],
)
def test_a_products_version_as_its_users_write_it(text, meant):
    assert str(release_named(text)) == meant


@pytest.mark.quick
@pytest.mark.git
def test_a_log_of_llama_cpp_that_mentions_a_product_means_its_own_build(host, standin):
    commit = standin.notes(1)
    standin.git("tag", "b9000", commit)
    log = f"build: 9000 ({commit[:8]}) with cc\nmain: loading 'from ollama 0.12.3/model.gguf'\n"
    assert naming.resolve(host, open_source(host, standin.path), log) == commit


@pytest.mark.quick
@pytest.mark.git
def test_a_product_is_a_revision_of_a_clone(host, mirror, standin, caplog):
    old, new = standin.notes(1), standin.notes(1)
    standin.git("tag", "b9000", new)
    put(mirror, "ollama@0.9.0", "Makefile.sync", f"FETCH_HEAD={old[:9]}")
    for version in ("0.30.0", "0.30.1"):
        put(mirror, f"ollama@{version}", "LLAMA_CPP_VERSION", "b9000")
    source = open_source(host, standin.path)
    ends = naming.resolve_ends(host, source, "ollama@0.30.0", "ollama@0.9.0")
    assert ends.revisions == (new, old)
    assert ends.own_change.endswith(
        "own: https://github.com/ollama/ollama/compare/v0.9.0...v0.30.0"
    )
    assert "Ollama 0.30.0 holds llama.cpp b9000" in caplog.text
    same = "--repo", standin, "--good", "ollama@0.30.0", "--bad", "ollama@0.30.1", "--json"
    for command in (("run", *standin.input), ("diagnose", "llama-server -m a.gguf")):
        done = cli(*command, *same, "--report", "bug.md", "--report", "bug.html")
        assert (done.status, done.json["status"], done.json["stats"]["builds"]) == (
            1,
            "no-change",
            0,
        )
        assert done.json["stats"]["seconds_to_likely"] >= 0
        assert re.search(
            r"same llama.cpp, so .* Ollama's own: .*v0.30.1", Path("bug.md").read_text()
        )


@needs_npm
def test_a_real_regression_from_two_versions_of_node_llama_cpp():
    ends = ("run", "--good", "node-llama-cpp@3.16.2", "--bad", "node-llama-cpp@3.17.1")
    done = cli(*ends, *STOP_TOKEN, "a</s>")
    assert (done.json["changes"][0]["previous"], done.named) == ("b7880", ["b8224"])
    assert "node-llama-cpp 3.17.1 holds llama.cpp b8179" in done.json["notes"]
    assert "lacks b8179, so the nearest after it stands in: b8224" in done.err
    assert done.json["changes"][0]["in_the_range"].endswith("/compare/b8121...b8179")
    assert "outside the range that you named" in done.json["message"]
    alike = cli(*ends, *STOP_TOKEN, "a").json
    assert (alike["status"], "b8224 for b8179" in alike["message"]) == ("untestable", True)
    assert alike["message"].endswith("/withcatai/node-llama-cpp/compare/v3.16.2...v3.17.1")


@needs_npm
@pytest.mark.parametrize(("version", "pin"), [("3.1.1", "b3889"), ("3.22.3", "v0.9.0")])
def test_real_versions_of_node_llama_cpp(version, pin):
    with Host() as host:
        assert release_named(f"node-llama-cpp@{version}").pin(host) == pin


@needs_npm
def test_npm_is_asked_with_the_users_registry(host, monkeypatch):
    with serve(lambda request: request.send_error(404)) as registry:
        monkeypatch.setenv("npm_config_registry", registry.url)
        with pytest.raises(InputError, match=r"has no version 9\.9\.9"):
            release_named("node-llama-cpp@9.9.9").pin(host)
    assert "/node-llama-cpp" in registry.requests


@pytest.mark.parametrize(
    ("version", "pin"), [("0.3.35", "4df29be4f"), ("0.3.36", "0c1e57098"), ("0.3.38", "f5e6915c2")]
)
def test_real_versions_of_llama_cpp_python_hold_what_its_changelog_says(version, pin):
    with Host() as host:
        assert release_named(f"llama-cpp-python=={version}").pin(host).startswith(pin)


def test_a_real_regression_from_two_versions_of_llama_cpp_python():
    ends = ("--good", "llama-cpp-python==0.2.11", "--bad", "llama_cpp_python==0.2.12")
    assert cli("run", "--repo", "pypi", *ends, *FOX, "--lean", "--json").named == ["0.2.12"]
    ends = ("--good", "llama-cpp-python==0.2.0", "--bad", "llama-cpp-python==0.2.11")
    alike = cli("run", "--repo", "pypi", *ends, *FOX, "--lean", "--json").json
    assert alike["status"] == "no-change"
    assert alike["message"].endswith(
        "own: https://github.com/abetlen/llama-cpp-python/compare/v0.2.0...v0.2.11"
    )


def test_pypi_takes_upstreams_builds_commits_and_releases(monkeypatch):
    """The commits are the releases' own. Their numbers are made up, since only GitHub has those."""
    with Host() as host, mirrored(monkeypatch) as mirror:
        source = open_source(host, "pypi")
        versions = ["0.2.11", "0.2.12", "0.2.18", "0.3.36", "0.3.38"]
        source.resolve("0.3.38")
        source._listing = {it: source._listing[it] for it in ("0.2.0", *versions)}
        source._fresh = True
        for number, version in enumerate(versions, 1):
            mirror.tag(1000 * number, source.commit_in(version))
        mirror.release("v1.0.0", 4000)
        for name in ("b4000", "4000", "v1.0.0", "version: 4000 (1234abcd)", "0c1e57098"):
            assert source.resolve(name) == "0.3.36"
        assert source.resolve("v0.2.12") == "0.2.12"
        assert naming.resolve_ends(host, source, "b1500", "b2500").revisions == ("0.2.11", "0.2.18")
        with pytest.raises(InputError, match=r"holds b1500: try 0\.2\.11 or 0\.2\.12"):
            source.resolve("b1500")
        with pytest.raises(InputError, match="nothing near before it"):
            naming.resolve_ends(host, source, "b900", "b2000")
