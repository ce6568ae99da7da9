"""Clones of every shape, URLs and releases. Nothing here is built."""

import base64
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from llama_build import Host, HostError, InputError, Untestable, open_source
from llama_build.cache import digest
from support.command import SIGKILL, cli
from support.contributor import GitTrace, add_remote
from support.mirrors import files_that_hold
from support.repos import Repo, fingerprint
from support.servers import Index, git_host, serve

pytestmark = [pytest.mark.quick, pytest.mark.git]


@pytest.fixture(autouse=True)
def local_remotes_only(monkeypatch):
    monkeypatch.setenv("GIT_ALLOW_PROTOCOL", "file:http")


@pytest.fixture
def user_settings(tmp_path, monkeypatch):
    """Sets git's global settings."""
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "gitconfig"))

    def add(*settings):
        for setting in settings:
            command = ["git", "config", "--file", tmp_path / "gitconfig", *setting.split("=", 1)]
            subprocess.run(command, check=True)

    return add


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


def partial_clone(repo, folder, leave_out="blob:none", url=None):
    repo.git("clone", "-q", f"--filter={leave_out}", url or repo.path.as_uri(), folder)
    return lambda *arguments: repo.git("-C", folder, *arguments)


@pytest.mark.parametrize("leave_out", ["blob:none", "tree:0"])
def test_nothing_writes_to_a_partial_clone_whatever_its_settings(
    host, small, tmp_path, monkeypatch, leave_out
):
    git = partial_clone(small, tmp_path / "partial", leave_out)
    git("update-index", "--split-index")
    git("tag", "mine")
    for setting in (
        "gc.autoPackLimit=1",
        "gc.autoDetach=false",
        "fetch.prune=true",
        "fetch.pruneTags=true",
        "fetch.writeCommitGraph=true",
    ):
        git("config", *setting.split("="))
    unfetched = small.commit("Later", ("later.c", None, "// later\n"))
    small.git("tag", "b4350")
    before = fingerprint(tmp_path / "partial")
    trace = GitTrace(tmp_path, monkeypatch)

    source = open_source(host, tmp_path / "partial")
    assert source.resolve(unfetched) == unfetched
    with pytest.raises(InputError, match="unknown revision"):
        source.resolve("1" * 40)
    assert source.history(small.ids[0], unfetched).touched[unfetched] == ["later.c"]
    assert contents(source.tree(small.ids[0]))["file é 1.c"] == b"// 1 1\n"
    assert len(contents(source.work_tree())) == 50
    assert fingerprint(tmp_path / "partial") == before
    assert trace.count("maintenance") == trace.count("gc") == 0


def test_a_partial_clone_is_completed_with_its_own_login(tmp_path, small):
    with git_host(small.path.parent, token="sesame") as server, Host(tmp_path / 'a:"b') as host:
        login = "http.extraHeader=Authorization: Bearer sesame"
        url = f"{server.url}/project"
        small.git("clone", "-q", "--filter=blob:none", "-c", login, url, tmp_path / "partial")
        tree = open_source(host, tmp_path / "partial").tree(small.ids[0])
        assert contents(tree)["file é 1.c"] == b"// 1 1\n"


def test_each_object_comes_from_a_remote_that_has_it(host, small, tmp_path):
    fork = tmp_path / "fork"
    small.git("clone", "-q", "-c", "uploadpack.allowFilter=true", small.path, fork)
    git = partial_clone(small, tmp_path / "partial", url=fork.as_uri())
    (fork / "fork.c").write_text("fork")
    small.git("-C", fork, "add", ".")
    small.git("-C", fork, "commit", "-m", "In the fork")
    small.commit("Upstream", ("upstream.c", None, "upstream"))
    add_remote(tmp_path / "partial", "upstream", "ggml-org/llama.cpp", small.path)
    git("fetch", "--filter=blob:none", "upstream")
    git("remote", "set-url", "origin", "../fork")
    git("fetch", "origin")
    source = open_source(host, tmp_path / "partial")
    assert contents(source.tree(source.resolve("upstream/master")))["upstream.c"] == b"upstream"
    assert contents(source.tree(source.resolve("origin/master")))["fork.c"] == b"fork"


def test_a_treeless_clone_has_a_history_without_its_remote(host, small, tmp_path):
    partial_clone(small, tmp_path / "partial", "tree:0")
    small.path.rename(tmp_path / "gone")
    history = open_source(host, tmp_path / "partial").history(*small.ids[::2])
    assert (list(history.parents), history.touched) == (small.ids[1:], {})


@pytest.mark.parametrize(
    "setting", ["safe.bareRepository=explicit", "clone.defaultRemoteName=theirs"]
)
def test_a_tree_of_a_url_takes_one_fetch_whatever_the_settings(
    host, small, tmp_path, monkeypatch, user_settings, setting
):
    user_settings(setting)
    source = open_source(host, small.path.as_uri())
    trace = GitTrace(tmp_path, monkeypatch)
    assert len(contents(source.tree(small.ids[0]))) == 50
    assert trace.count("upload-pack") == 1
    new = small.commit("Later")
    assert open_source(host, small.path.as_uri()).resolve("master") == new


def test_a_url_gives_a_commit_that_is_on_no_branch(host, small):
    proposed = small.commit("Proposed", ("new.c", None, "new"))
    small.git("update-ref", "refs/pull/7/head", proposed)
    small.git("reset", "-q", "--hard", "HEAD~")
    source = open_source(host, small.path.as_uri())
    assert contents(source.tree(source.resolve(proposed)))["new.c"] == b"new"


def test_a_url_follows_branches_and_tags_that_are_replaced(host, small):
    small.git("branch", "a/b", small.ids[0])
    small.git("tag", "t")
    open_source(host, small.path.as_uri())
    small.git("branch", "-m", "a/b", "a/b/c")
    small.git("tag", "-d", "t")
    small.git("tag", "t/u")
    small.git("branch", "-m", "master", "trunk")
    new = small.commit("Later")
    source = open_source(host, small.path.as_uri())
    assert [source.resolve(name) for name in ("a/b/c", "t/u", "HEAD")] == [*small.ids[::2], new]
    with pytest.raises(InputError, match="unknown revision"):
        source.resolve("a/b")


def ask_for_a_password(request):
    request.send_response(401)
    request.send_header("WWW-Authenticate", "Basic")
    request.end_headers()


@pytest.mark.parametrize("login", ["s3cret", "s3cret:", "me:s3cret", "s3cret:x-oauth-basic"])
def test_a_login_is_in_no_name_log_or_error(host, small, caplog, login):
    caplog.set_level("DEBUG")

    with git_host(small.path.parent) as server:
        source = open_source(host, server.url.replace("//", f"//{login}@") + "/project")
    assert source.name == f"{server.url}/project"
    with pytest.raises(HostError) as offline:
        contents(source.tree(small.ids[0]))
    with serve(ask_for_a_password) as server, pytest.raises(HostError) as refused:
        open_source(host, server.url.replace("//", f"//{login}@") + "/project")
    assert "s3cret" not in f"{offline.value} {refused.value} {caplog.text}"


def test_a_login_is_used_for_each_fetch_and_is_never_in_the_cache(host, small):
    logins, stored = ["me:s3cret"], []

    def guard(request):
        stored.extend(files_that_hold("s3cret", host.cache.root))  # as a killed run would leave it
        expected = f"Basic {base64.b64encode(logins[-1].encode()).decode()}"
        if request.headers.get("Authorization") == expected:
            answer(request)
        else:
            ask_for_a_password(request)

    with git_host(small.path.parent) as server:
        handler = server.RequestHandlerClass
        answer, handler.do_GET, handler.do_POST = handler.do_GET, guard, guard
        for login in ("me:s3cret", "me:renewed=s3cret"):
            logins.append(login)
            new = small.commit("Later", ("later.c", None, login[:4]))
            source = open_source(host, server.url.replace("//", f"//{login}@") + "/project")
            assert source.resolve("master") == new
            assert contents(source.tree(new))["later.c"].endswith(login[:4].encode())
    assert stored + files_that_hold("s3cret", host.cache.root) == []
    assert len(host.cache.keys("clones")) == 1


def test_a_cached_clone_that_holds_a_login_is_removed(host, small):
    url = "https://me:s3cret@host.invalid/project"

    def clone_with_the_login(folder):
        small.git("clone", "-q", "--bare", small.path, folder / "git")
        small.git("-C", folder / "git", "remote", "set-url", "origin", url)

    host.cache.ensure("clones", digest(url), clone_with_the_login, growing=True)
    open_source(host, small.path.as_uri())
    assert files_that_hold("s3cret", host.cache.root) == []


def test_an_indexs_login_is_used_for_downloads_and_is_never_in_the_cache(host, monkeypatch):
    index = Index({"0.9": {"a.c": b"fine"}})

    def guard(request):
        if request.headers.get("Authorization") == "Basic bWU6czNjcmV0":
            index(request)
        else:
            request.send_error(403)

    with serve(guard) as server:
        monkeypatch.setenv("PIP_INDEX_URL", server.url.replace("//", "//me:s3cret@"))
        assert contents(open_source(host, "pypi").tree("0.9")) == {"a.c": b"fine"}
    assert files_that_hold("s3cret", host.cache.root) == []


def test_a_mistyped_url_is_refused_without_its_token():
    done = cli("build", "b1", "--repo", " http://s3cret@127.0.0.1/project")
    assert done.refused(2, "http://127.0.0.1/project is not a folder")


@pytest.mark.parametrize(
    ("url", "name"),
    [
        ("ssh://git@host.invalid/p", "ssh://git@host.invalid/p"),
        ("git@host.invalid:p", "git@host.invalid:p"),
        ("ssh://git:s3cret@host.invalid/p", "ssh://git@host.invalid/p"),
        ("https://me:s3@cret@host.invalid/@team/p", "https://host.invalid/@team/p"),
    ],
)
def test_a_name_keeps_what_is_no_secret(host, small, user_settings, url, name):
    user_settings(f"url.{small.path.as_uri()}.insteadOf={url}")
    assert open_source(host, url).name == name


@pytest.mark.parametrize(
    "settings",
    [
        ["i18n.logOutputEncoding=UTF-16"],
        ["i18n.commitEncoding=ISO-8859-1"],
        ["core.quotePath=true", "color.ui=always", "core.abbrev=4", "grep.patternType=perl"],
        ["log.showRoot=false", "log.follow=true", "log.decorate=full", "log.abbrevCommit=true"],
        ["log.showSignature=true", "log.date=relative", "format.pretty=raw", "notes.displayRef=*"],
        ["diff.orderFile=missing", "diff.relative=true", "diff.renames=copies"],
    ],
    ids=lambda settings: settings[0],
)
def test_a_users_settings_change_no_answer(host, small, user_settings, settings):
    small.git("mv", "file é 1.c", 'new\n"é".c')
    last = small.commit("Déplacé (#103)")
    small.git("notes", "add", "-m", "A note (#10)")
    user_settings(*settings)
    source = open_source(host, small.path)
    assert [source.resolve(name) for name in ("pr/10", "pr/103")] == [small.ids[0], last]
    revision = source.describe(last)
    assert (revision.subject, revision.date) == ("Déplacé (#103)", "2030-01-03")
    history = source.history(small.ids[2], last)
    assert history.parents == {last: (small.ids[2],)}
    assert history.touched == {last: ["file é 1.c", 'new\n"é".c']}


def test_replaced_objects_and_grafts_do_not_rewrite_history(host, small):
    first, second, third = small.ids
    small.git("replace", "--graft", third, first)
    blobs = [small.git("rev-parse", f"{first}:file é {n}.c") for n in (1, 2)]
    small.git("replace", *blobs)
    (small.path / ".git/info").mkdir(exist_ok=True)
    (small.path / ".git/info/grafts").write_text(f"{second}\n")
    source = open_source(host, small.path)
    assert source.history(first, third).parents == {second: (first,), third: (second,)}
    assert contents(source.tree(first))["file é 1.c"] == b"// 1 1\n"


def test_a_merge_touches_what_it_brings_and_an_empty_commit_nothing(host, small):
    small.git("checkout", "-q", "-b", "side")
    side = small.commit("Side", ("side.c", None, "side"))
    small.git("checkout", "-q", "master")
    empty = small.commit("Empty")
    small.git("merge", "-q", "--no-ff", "-m", "Merge", "side")
    merge = small.git("rev-parse", "HEAD")
    history = open_source(host, small.path).history(small.ids[2], merge)
    assert history.touched == {side: ["side.c"], empty: [], merge: ["side.c"]}
    assert history.parents[merge] == (empty, side)


def wait_for(condition):
    for _ in range(1000):
        if answer := condition():
            return answer
        time.sleep(0.01)
    raise AssertionError("waited in vain")


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.fixture
def stuck_git(small, tmp_path):
    """Makes git wait for a named pipe in `small`. Gives a function that returns that git."""
    pipe, opened, writers = small.path / ".git/objects/info/alternates", threading.Event(), []
    os.mkfifo(pipe)

    def hold_open():
        writers.append(os.open(pipe, os.O_WRONLY))  # returns when git opens the other end
        opened.set()

    def find():
        assert opened.wait(30)
        children = psutil.Process().children(recursive=True)
        return next(child for child in children if str(small.path) in " ".join(child.cmdline()[:4]))

    threading.Thread(target=hold_open, daemon=True).start()
    yield find
    pipe.unlink()
    for writer in writers:
        os.close(writer)


@pytest.mark.parametrize("signal_number", [signal.SIGINT, SIGKILL])
def test_no_git_outlives_us(small, tmp_path, stuck_git, signal_number):
    program = (
        "import signal, sys, llama_build\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "with llama_build.Host() as host:\n"
        "    llama_build.open_source(host, sys.argv[2]).tree(sys.argv[1])"
    )
    with subprocess.Popen([sys.executable, "-c", program, small.ids[0], small.path]) as ours:
        git = stuck_git()
        ours.send_signal(signal_number)
    wait_for(lambda: has_ended(git))


def test_closing_the_host_ends_the_git_that_a_thread_waits_for(host, small, stuck_git):
    pool = ThreadPoolExecutor(1)
    reading = pool.submit(lambda: open_source(host, small.path).tree(small.ids[0]))
    pool.shutdown(wait=False)
    git = stuck_git()
    host.close()
    wait_for(lambda: has_ended(git))
    with pytest.raises(HostError, match="stopped"):
        reading.result()
