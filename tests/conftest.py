"""Tests share one cache, which starts empty unless LLAMA_BISECT_TEST_CACHE names one to keep."""

import os
import shutil
import sys
from pathlib import Path

import pytest
from hypothesis import settings

from llama_bisect import Lab
from llama_build import Host, Level
from llama_build.sources.releases import Releases
from support import models
from support.repos import BREAK, SPACE_FAULT, Repo, undo

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def cache(tmp_path_factory):
    kept = os.environ.get("LLAMA_BISECT_TEST_CACHE")
    folder = Path(kept or tmp_path_factory.mktemp("cache"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LLAMA_BISECT_CACHE", str(folder))
        patch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
        yield folder
    if not kept:
        shutil.rmtree(folder)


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
def library():
    def of(version, level=Level.LEAN):
        with Lab(repo="pypi") as lab:
            return lab.builder().build(lab.tree(version), level).library

    return of


@pytest.fixture
def repo(tmp_path):
    return Repo(tmp_path / "llama.cpp", "0.2.11")


@pytest.fixture(scope="session")
def history(tmp_path_factory):
    """The fault is on a merged branch; the main line does not build just before the merge."""
    repo = Repo(tmp_path_factory.mktemp("history") / "my clône", "0.2.11")
    repo.git("tag", "b100")
    repo.notes(3)
    repo.git("checkout", "-qb", "side")
    repo.notes(2)
    repo.fault = repo.commit("Tidy <script>alert(1)</script> | `spaces` (#77)", SPACE_FAULT)
    repo.notes(2)
    repo.git("checkout", "-q", "master")
    repo.notes(2)
    repo.commit("Break the build", BREAK)
    repo.notes(3)
    repo.git("merge", "-q", "--no-ff", "-m", "Merge side", "side")
    repo.commit("Mend the build", undo(BREAK))
    repo.notes(4)
    return repo


@pytest.fixture(scope="session")
def llama3(tmp_path_factory, vocabularies):
    folder = tmp_path_factory.mktemp("models") / "llama3"
    return models.llama3_folder(folder, vocabularies() / "ggml-vocab-llama-bpe.gguf")


@pytest.fixture(scope="session")
def plamo3(tmp_path_factory):
    return models.plamo3_folder(tmp_path_factory.mktemp("models") / "plamo3")


@pytest.fixture(scope="session")
def converter_history(tmp_path_factory):
    """Upstream's one-day converter fault, planted in 0.3.6 among nineteen harmless hunks."""
    repo = Repo(tmp_path_factory.mktemp("converter") / "llama.cpp", "0.3.6")
    repo.git("tag", "good")
    repo.notes(5)
    script = "convert_hf_to_gguf.py"
    classes = [
        line for line in (repo.path / script).read_text().splitlines() if line.startswith("class ")
    ]
    repo.fault = repo.commit(
        "Normalise added tokens",
        (script, "encode(token, add_special_tokens=False)", "encode(token)"),
        *((script, f"\n{line}\n", f"\n{line}\n    tidied = True\n") for line in classes[3:22]),
    )
    repo.notes(6)
    return repo
