"""A long history in a clone of a stale fork."""

import pytest

from llama_build import open_source
from support import standins
from support.command import cli
from support.contributor import COMMITS, FILTERS, GitTrace, make_project, moment, pull_request
from support.repos import fingerprint

pytestmark = pytest.mark.git

FILES = standins.files() | {f"src/unit-{n}.cpp": b"// %d\n" % n for n in range(200)}
FAULTY = FILES[standins.VOCAB].replace(*(text.encode() for text in standins.FAULT[1:]))
EDITS = {
    6_000: {"src/unit-6.cpp": b"// in the fork too\n"},
    9_931: {"src/unit-7.cpp": b"// planted\n", "src/unit-8.cpp": None},
    10_990: {standins.VOCAB: FAULTY},
}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return make_project(tmp_path_factory.mktemp("project"), FILES, EDITS)


@pytest.mark.parametrize("variant", FILTERS)
def test_a_contributors_clone_works_and_is_left_as_it_was(
    host, project, tmp_path, monkeypatch, variant
):
    monkeypatch.setenv("GIT_ALLOW_PROTOCOL", "file")
    clone, ids = project.clone(tmp_path / "llama.cpp", variant), project.ids
    before = fingerprint(clone)
    trace = GitTrace(tmp_path, monkeypatch)
    source = open_source(host, clone)

    numbers = {
        "b10000": 10_000,
        "b9930": 9_930,
        "b9930~2": 9_928,
        "10503": 10_503,
        "b1": 1,
        "master": 7_000,
        str(moment(10_000).date()): 10_007,
        f"pr/{pull_request(9_931)}": 9_931,
    }
    assert {name: source.resolve(name) for name in numbers} == {
        name: ids[number] for name, number in numbers.items()
    }
    culprit = source.describe(ids[9_931])
    assert culprit.link == f"https://github.com/ggml-org/llama.cpp/commit/{ids[9_931]}"
    assert source.merge_base(ids[100], ids[COMMITS]) == ids[100]
    assert trace.count("upload-pack") == 0

    history = source.history(ids[100], ids[COMMITS])
    assert list(history.parents.items()) == [
        (ids[n], (ids[n - 1],)) for n in range(101, COMMITS + 1)
    ]
    assert history.touched.keys() == history.parents.keys()
    assert history.touched[ids[9_931]] == ["src/unit-7.cpp", "src/unit-8.cpp"]
    for_history = trace.count("upload-pack")
    assert for_history == (1 if variant == "treeless" else 0)

    for number in (1, 9_930, 9_931, 1, 9_931):
        tree = source.tree(ids[number])
        files = dict(tree.read(tree.files))
        assert files["src/unit-7.cpp"] == (b"// planted\n" if number == 9_931 else b"// 7\n")
        assert ("src/unit-8.cpp" in files) == (number < 9_931)
    assert source.work_tree().key == source.tree(ids[7_000]).key
    # One for the files of each new tree, and one for the folders of the tree outside the range.
    for_trees = trace.count("upload-pack") - for_history
    assert for_trees == {"full": 0, "blobless": 3, "treeless": 4}[variant]
    assert fingerprint(clone) == before


def test_a_treeless_clone_is_bisected_and_left_as_it_was(project, standin, tmp_path):
    clone = project.clone(tmp_path / "clone", "treeless")
    before = fingerprint(clone)
    ends = ("--good", "b9930", "--bad", moment(COMMITS).date())
    given = (*standin.input, "--json", "--full")
    done = cli("run", *ends, *given, cwd=clone, GIT_ALLOW_PROTOCOL="file")
    assert done.named == [project.ids[10_990]]
    assert fingerprint(clone) == before
