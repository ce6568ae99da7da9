"""Clones of every shape, URLs and releases. Nothing here is built."""

import pytest

from llama_build import HostError, InputError, Untestable, open_source
from support.repos import Repo, fingerprint
from support.servers import Index, git_host, serve


@pytest.fixture
def small(tmp_path, monkeypatch):
    repo = Repo(tmp_path / "served" / "project")
    repo.git("config", "uploadpack.allowFilter", "true")
    repo.git("config", "uploadpack.allowAnySHA1InWant", "true")
    repo.ids = []
    for day, subject in enumerate(
        ["Add files (#10)", "Change (#101)", 'Revert "Change (#101)" (#102)'], 1
    ):
        monkeypatch.setenv("GIT_COMMITTER_DATE", f"2030-01-0{day}T12:00:00Z")
        repo.ids.append(
            repo.commit(subject, *((f"file é {n}.c", None, f"// {day} {n}\n") for n in range(50)))
        )
    repo.git("tag", "-a", "-m", "Tag", "b4349", repo.ids[0])
    return repo


def contents(tree):
    return dict(tree.read(tree.files))


def test_revisions_by_hash_tag_branch_date_and_pull_request(host, small):
    source, (first, second, third) = open_source(host, small.path), small.ids
    names = {
        first[:8]: first,
        "b4349": first,
        "master~1": second,
        "2030-01-02": second,
        "pr/10": first,
        "pr/101": second,
        "HEAD": third,
    }
    assert {name: source.resolve(name) for name in names} == names


@pytest.mark.parametrize(
    "name",
    [
        "nowhere",
        "pr/1",
        "1999-01-01",
        "2030-13-01",
        "",
        "--output=x",
        "-1",
        "^master",
        "HEAD..master",
    ],
)
def test_an_unknown_revision_is_an_error_and_never_an_option(host, small, name):
    with pytest.raises(InputError):
        open_source(host, small.path).resolve(name)
    assert small.git("status", "--porcelain") == ""


def test_a_url_is_cloned_without_blobs_and_fetched_once_a_tree(host, small):
    with git_host(small.path.parent) as server:
        source = open_source(host, f"{server.url}/project")
        tree = source.tree(source.resolve("b4349"))
        server.requests.clear()
        assert contents(tree)["file é 7.c"] == b"// 1 7\n"
        assert 1 <= len(server.requests) <= 3
        server.requests.clear()
        contents(tree)
        source.history(*small.ids[::2])
        assert server.requests == []

        new = small.commit("Later")
        assert open_source(host, f"{server.url}/project").resolve(new[:12]) == new
        newer = small.commit("Later still")
        assert open_source(host, f"{server.url}/project").resolve("master") == newer
    offline = open_source(host, f"{server.url}/project")
    assert offline.resolve("master") == newer
    with pytest.raises(HostError):
        contents(offline.tree(small.ids[1]))


def test_a_damaged_clone_is_cloned_again(host, small):
    open_source(host, small.path.as_uri())
    for pack in host.cache.root.glob("entries/clones/*/git/objects/pack/*.pack"):
        pack.unlink()
    assert open_source(host, small.path.as_uri()).resolve("master") == small.ids[-1]


def test_a_users_partial_clone_gains_no_blobs(host, small, tmp_path):
    small.git("clone", "-q", "--filter=blob:none", small.path.as_uri(), tmp_path / "partial")
    before = fingerprint(tmp_path / "partial")
    assert (
        contents(open_source(host, tmp_path / "partial").tree(small.ids[0]))["file é 1.c"]
        == b"// 1 1\n"
    )
    assert fingerprint(tmp_path / "partial") == before


def test_a_shallow_clone_says_how_to_deepen_it(host, small, tmp_path):
    small.git("clone", "-q", "--depth=2", small.path.as_uri(), tmp_path / "shallow")
    source = open_source(host, tmp_path / "shallow")
    assert list(source.history(*small.ids[1:]).parents) == small.ids[2:]
    with pytest.raises(InputError, match="--unshallow"):
        source.resolve(small.ids[0])


def test_a_dirty_linked_work_tree(host, small, tmp_path):
    linked = tmp_path / "linked"
    small.git("worktree", "add", "-q", "--detach", linked, "b4349")
    (linked / "file é 1.c").write_text("edited")
    (linked / "file é 2.c").unlink()
    (linked / "new.h").write_text("new")
    (linked / "huge.gguf").write_text("not a source")
    source = open_source(host, linked)
    committed, on_disk = source.tree(source.resolve("HEAD")), source.work_tree()
    assert committed.differences(on_disk) == ["file é 1.c", "file é 2.c", "new.h"]
    assert contents(on_disk)["file é 1.c"] == b"edited"


def test_unrelated_endpoints_and_a_folder_that_is_no_clone(host, small, tmp_path):
    small.git("checkout", "-q", "--orphan", "other")
    with pytest.raises(InputError, match="share no history"):
        open_source(host, small.path).merge_base(small.commit("Elsewhere"), small.ids[0])
    with pytest.raises(InputError, match="not a git repository"):
        open_source(host, tmp_path)


def test_a_fork_links_to_itself(host, small):
    small.git("remote", "add", "origin", "git@github.com:some-fork/llama.cpp.git")
    link = open_source(host, small.path).describe(small.ids[0]).link
    assert link == f"https://github.com/some-fork/llama.cpp/commit/{small.ids[0]}"


def test_releases_are_ordered_by_version_and_never_write_outside(host, tmp_path, monkeypatch):
    releases = {
        "0.9": {"a.c": b"fine"},
        "0.10": {"../../../../../escaped": b"x"},
        "0.11": {"link": str(tmp_path), "link/escaped": b"x"},
        "0.12": {f"{tmp_path}/escaped": b"x"},
    }
    with serve(Index(releases)) as server:
        monkeypatch.setenv("PIP_INDEX_URL", server.url)
        source = open_source(host, "pypi")
        assert list(source.history("0.9", "0.11").parents.items()) == [
            ("0.10", ("0.9",)),
            ("0.11", ("0.10",)),
        ]
        assert not any(path.endswith(".tar.gz") for path in server.requests)
        with pytest.raises(InputError, match="no release"):
            source.resolve("0.5")
        for version in list(releases)[1:]:
            with (
                pytest.raises(Untestable, match="outside"),
                host.checkout(source.tree(version), "test"),
            ):
                pass
    assert not list(tmp_path.rglob("escaped"))


def test_gits_variables_do_not_redirect_us(host, small, tmp_path, monkeypatch):
    other = Repo(tmp_path / "other")
    monkeypatch.setenv("GIT_DIR", str(other.path / ".git"))
    assert open_source(host, small.path).resolve("master") == small.ids[-1]


def test_a_clone_that_vanishes_is_not_replaced_by_the_current_one(
    host, small, tmp_path, monkeypatch
):
    source = open_source(host, small.path)
    monkeypatch.chdir(small.path.rename(tmp_path / "moved"))
    with pytest.raises(HostError):
        source.tree(small.ids[0])
