"""After any fault on our side, the next run is right and redoes only what was unfinished."""

import contextlib
import os
import shutil
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from llama_bisect import Lab
from support.command import COMMAND, FOX, cli, wrapper
from support.repos import SPACE_FAULT, Repo
from support.servers import Index, serve

SIGNALS = pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL], ids=["Ctrl-C", "SIGKILL"])


@pytest.fixture(scope="module")
def short_history(tmp_path_factory):
    repo = Repo(tmp_path_factory.mktemp("faults"), "0.2.11")
    repo.fault = repo.commit("Fault", SPACE_FAULT)
    repo.notes(2)
    return repo


@pytest.fixture
def bisect(short_history, spm, tmp_path, monkeypatch):
    """The arguments of a bisect that starts from an empty cache."""
    monkeypatch.setenv("LLAMA_BISECT_CACHE", str(tmp_path / "the caché"))
    ends = ("--good", short_history.base, "--bad", "master")
    return "run", "--repo", short_history, *ends, *FOX, "--model", spm, "--json"


@pytest.fixture
def index(short_history, monkeypatch):
    names = short_history.git("ls-files").splitlines()
    bad = {n: (short_history.path / n).read_bytes() for n in names if not n.startswith("spm-")}
    good = {**bad, "llama.cpp": bad["llama.cpp"].replace(*map(str.encode, SPACE_FAULT[:0:-1]))}
    index = Index({"1.0": good, "1.1": bad})
    with serve(index) as server:
        monkeypatch.setenv("PIP_INDEX_URL", f"{server.url}/simple")
        index.server = server
        yield index


def interrupt(arguments, how, when, **env):
    """Signal the command's process group, as a terminal does, once `when` is true or running."""
    process = psutil.Popen(
        [*COMMAND, *map(str, arguments)],
        env={**os.environ, **env},
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        # A shell has its background jobs ignore Ctrl-C.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )

    def reached():
        if callable(when):
            return when()
        with contextlib.suppress(psutil.Error):
            return any(
                when in " ".join(child.cmdline()) for child in process.children(recursive=True)
            )

    while not reached():
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.005)
    children = process.children(recursive=True)
    os.killpg(process.pid, how)
    errors = process.communicate(timeout=120)[1]
    for child in psutil.wait_procs(children, timeout=5)[1]:
        assert child.status() == psutil.STATUS_ZOMBIE, child.cmdline()
    if how == signal.SIGINT:
        assert (process.returncode, "Traceback" in errors) == (130, False), errors
    return errors


@SIGNALS
def test_interrupted_during_checkout_compile_and_probe(bisect, short_history, tmp_path, how):
    slow_git = wrapper(tmp_path, "git", 'case "$*" in *cat-file*) sleep 600;; esac')
    interrupt(bisect, how, "sleep 600", **slow_git)
    interrupt(bisect, how, "-O0")
    errors = interrupt(bisect, how, "child.py")
    if how == signal.SIGINT:
        assert f"The range so far: {short_history.base[:10]}.." in errors
    done = cli(*bisect)
    assert done.named == [short_history.fault]
    assert done.json["stats"]["builds"] < 2
    assert not list((tmp_path / "the caché/runs").iterdir())


@SIGNALS
def test_interrupted_during_a_download(bisect, index, how):
    arguments = (*bisect, "--repo", "pypi", "--good", "1.0", "--bad", "1.1")
    index.trouble = "stall"
    interrupt(arguments, how, index.stalled.is_set)
    index.trouble = "drop"
    assert cli(*arguments).refused(3, "cannot download")
    index.trouble = None
    assert cli(*arguments).named == ["1.1"]
    index.server.requests.clear()
    assert cli(*arguments).named == ["1.1"]
    assert index.server.requests == []


@SIGNALS
def test_interrupted_during_a_conversion(llama3, tmp_path, how):
    folder = shutil.copytree(llama3, tmp_path / "model")
    (folder / "unique.txt").write_text(f"{tmp_path} {time.time()}")
    arguments = (
        "tokenize",
        "0.3.6",
        "--repo",
        "pypi",
        "--convert",
        folder,
        "--text",
        "Hi",
        "--json",
    )
    interrupt(arguments, how, "launcher.py")
    assert cli(*arguments).json["results"][0]["ids"] == [128000, 13347]


def test_a_failing_machine_is_never_a_verdict(bisect, short_history, tmp_path):
    trouble = tmp_path / "trouble"
    env = wrapper(tmp_path, "c++", f'case "$*" in *llama.cpp*) . "{trouble}";; esac')
    for script, cause in (
        ("kill -9 $$", "lack of memory"),
        ("echo 'c++: fatal error: Killed signal terminated program cc1plus'; exit 1", "Killed"),
        ("echo 'a.s: error: No space left on device'; exit 1", "No space left"),
    ):
        trouble.write_text(script)
        assert cli(*bisect, **env).refused(3, cause)
    assert cli(*bisect, CXX="no-such-compiler").refused(3, "no compiler")
    assert cli(*bisect, CXX="false").refused(3, "does not work")
    trouble.write_text("")
    assert cli(*bisect, **env).named == [short_history.fault]


def test_a_really_full_disk(bisect, short_history, tmp_path):
    disk = tmp_path / "the caché"
    disk.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "none", disk]).returncode:
        pytest.skip("mounting a small disk needs root")
    try:
        for size in ("1m", "6m", "11m"):
            subprocess.run(["mount", "-o", f"remount,size={size}", disk], check=True)
            assert cli(*bisect).refused(3, "No space left")
        subprocess.run(["mount", "-o", "remount,size=300m", disk], check=True)
        assert cli(*bisect).named == [short_history.fault]
    finally:
        subprocess.run(["umount", disk], check=True)


def test_runs_share_a_cache_that_is_cleared_meanwhile_and_then_damaged(
    bisect, short_history, tmp_path
):
    with ThreadPoolExecutor() as pool:
        runs = [pool.submit(cli, *bisect) for _ in range(2)]
        while not all(run.done() for run in runs):
            with Lab() as lab:
                lab.host.cache.prune(0)
            time.sleep(0.2)
    assert [run.result().named for run in runs] == [[short_history.fault]] * 2

    cli(*bisect)
    entries = tmp_path / "the caché/entries"
    for path in (*entries.glob("builds/*/lib/libllama.so"), *entries.glob("plans/*/.entry.json")):
        path.write_bytes(path.read_bytes()[:-100])
    for path in (*entries.glob("probes/*/records"), *entries.parent.glob("declarations/*")):
        path.write_bytes(path.read_bytes()[::-1])
    done = cli(*bisect)
    assert (done.named, done.json["stats"]["objects"]) == ([short_history.fault], 0)
