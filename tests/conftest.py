"""Tests share one cache, which starts empty unless LLAMA_BISECT_TEST_CACHE names one to keep."""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
from filelock import FileLock
from hypothesis import settings

from llama_bisect import Lab
from llama_bisect.engine import bisection
from llama_build import Host, Level
from llama_build.sources.pypi.versions import Releases
from support import examples, labs, llamas, machine, models
from support.mirrors import mirrored
from support.repos import Repo
from support.standins import StandIn, write_python

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    """This runs first in the main process, so that its workers inherit the variables."""
    machine.leave_out_amx()
    if not os.environ.get("LLAMA_BISECT_TEST_CACHE"):
        folder = os.environ["LLAMA_BISECT_TEST_CACHE"] = tempfile.mkdtemp(prefix="llama-bisect-")
        config.add_cleanup(lambda: shutil.rmtree(folder))


def pytest_xdist_auto_num_workers(config):
    """Tests also wait, for downloads and time-outs, and more workers than cores fill the gaps."""
    return os.cpu_count() + 2


def pytest_runtest_setup(item):
    if item.get_closest_marker("git") and os.name != "posix":
        pytest.skip("it needs git on POSIX")


@pytest.fixture(scope="session", autouse=True)
def cache():
    folder = Path(os.environ["LLAMA_BISECT_TEST_CACHE"])
    folder.mkdir(parents=True, exist_ok=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LLAMA_BISECT_CACHE", str(folder))
        patch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
        patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)  # or each command compiles anew
        yield folder


@pytest.fixture(autouse=True)
def fewer_repeats(request, monkeypatch):
    """Most of a small bisect's runs guard against luck, which few tests on builds are about."""
    if not any(map(request.node.get_closest_marker, ("quick", "slow", "luck"))):
        monkeypatch.setattr(bisection, "RUNS_AGAINST_LUCK", 2)


@pytest.fixture
def host(tmp_path):
    """A host with an empty cache."""
    with Host(tmp_path / "own cache") as host:
        yield host


@pytest.fixture(scope="session")
def vocabularies():
    def of(version="0.3.5"):
        with Host() as host:
            return Releases(host).vocabularies(version)

    return of


@pytest.fixture(scope="session")
def spm(vocabularies):
    return vocabularies() / "ggml-vocab-llama-spm.gguf"


@pytest.fixture(scope="session")
def library(cache):
    def of(version, level=Level.LEAN):
        with FileLock(cache / f"{version}.lock"), Lab(repo="pypi") as lab:  # workers take turns
            return labs.library_of(lab, version, level)

    return of


@pytest.fixture(scope="session")
def release_builds(library):
    """Tests that prove the README's regression wait for these, or each would compile its own."""
    for version in ("0.2.11", "0.2.12"):
        library(version, Level.FULL)


@pytest.fixture
def repo(tmp_path):
    return Repo(tmp_path / "llama.cpp", "0.2.11")


@pytest.fixture
def standin(tmp_path, monkeypatch):
    """Commands then run in an empty folder, of which a view costs nothing."""
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    return StandIn(tmp_path)


@pytest.fixture(scope="session")
def standin_python(tmp_path_factory):
    """It runs the converters that tests make up."""
    return write_python(tmp_path_factory.mktemp("python"))


@pytest.fixture
def empty_cache(tmp_path, cache, monkeypatch):
    """For a test that counts or spoils what is cached. It has only the parsed headers."""
    own = tmp_path / "the caché"
    copy_declarations(cache, own)
    monkeypatch.setenv("LLAMA_BISECT_CACHE", str(own))
    yield own
    copy_declarations(own, cache)


def copy_declarations(source, target):
    (target / "declarations").mkdir(parents=True, exist_ok=True)
    for path in source.glob("declarations/[0-9a-f]*"):
        if not (target / "declarations" / path.name).exists():
            shutil.copy(path, target / "declarations")


@pytest.fixture
def mirror(monkeypatch, empty_cache):
    with mirrored(monkeypatch) as mirror:
        yield mirror


@pytest.fixture(scope="session")
def history(tmp_path_factory):
    return examples.merged_fault(tmp_path_factory.mktemp("history") / "my clône")


@pytest.fixture(scope="session")
def llama3(tmp_path_factory, vocabularies):
    folder = tmp_path_factory.mktemp("models") / "llama3"
    return models.llama3_folder(folder, vocabularies() / "ggml-vocab-llama-bpe.gguf")


@pytest.fixture(scope="session")
def torch_python():
    if not (python := os.environ.get("LLAMA_TEST_TORCH_PYTHON")):
        pytest.skip("LLAMA_TEST_TORCH_PYTHON is not set")
    return python


@pytest.fixture(scope="session")
def converted(torch_python):
    return lambda name: models.converted(name, torch_python)


@pytest.fixture(scope="session")
def weights(converted):
    return converted(models.SMOLLM2)


@pytest.fixture(scope="session")
def smollm2(weights, cache):
    return lambda kind: models.quantised(weights, kind, cache)


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    return llamas.write_llama(tmp_path_factory.mktemp("models") / "tiny llamà.gguf")


@pytest.fixture(scope="session")
def plamo3(tmp_path_factory):
    return models.plamo3_folder(tmp_path_factory.mktemp("models") / "plamo3")


@pytest.fixture(scope="session")
def converter_history(tmp_path_factory):
    return examples.converter_fault(tmp_path_factory.mktemp("converter") / "llama.cpp")


@pytest.fixture
def llvmpipe(monkeypatch):
    if not list(Path("/usr/share/vulkan/icd.d").glob("lvp_icd*")):
        pytest.skip("it needs Debian's mesa-vulkan-drivers")
    monkeypatch.setenv("GGML_VK_VISIBLE_DEVICES", "0")
