"""What this machine or someone else does to a run is no verdict, and the next run is right."""

import os
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from llama_build import Cache
from support.command import cli, wrapper
from support.standins import FAULT, IDS, TEXT, cmake, loading, tokenizing, write_model

pytestmark = pytest.mark.usefixtures("empty_cache")


@pytest.fixture
def fault(standin):
    standin.notes(1)
    return standin.commit("Fault", FAULT)


def test_a_failing_compiler_is_never_a_skip(standin, fault, tmp_path):
    trouble = tmp_path / "trouble"
    env = wrapper(tmp_path, "c++", f'case "$*" in *llama-vocab.cpp*) . "{trouble}";; esac')
    for script, cause in (
        ("kill -KILL $$", "lack of memory"),
        ("kill -TERM $$", "SIGTERM from outside"),
        ("echo 'c++: fatal error: Hangup signal terminated program cc1plus'; exit 1", "Hangup"),
        ("echo 'a.s: error: No space left on device'; exit 1", "No space left"),
    ):
        trouble.write_text(script)
        assert standin.bisect(**env).refused(3, cause)
    trouble.write_text("kill -TERM $$")
    assert standin.bisect("--full", **env).refused(3, "SIGTERM from outside")
    assert standin.bisect(CXX="no-such-compiler").refused(3, "no compiler")
    assert standin.bisect(CXX="false").refused(3, "does not work")
    trouble.write_text("")
    assert standin.bisect("--lean", **env).named == [fault]


def test_a_limit_on_memory_is_not_the_fault_of_a_commit_that_needs_more(standin):
    standin.commit("Allocate", tokenizing("char * volatile more = new char[1200 << 20];"))
    assert standin.bisect(shell='ulimit -v 1000000; "$@"').refused(3, "under `ulimit -v 1000000`")
    assert standin.bisect("--lean").json["status"] == "no-change"


@pytest.mark.parametrize(("name", "place"), [("SIGTERM", tokenizing), ("SIGHUP", loading)])
def test_a_signal_from_outside_is_no_crash(standin, name, place):
    """The probe sends it to itself, which looks the same and needs no timing."""
    standin.edit("src/llama.cpp", "#include", "#include <signal.h>\n#include")
    standin.commit("Prepare", place(f'if (getenv("SIGNAL")) raise({name});'))
    check = ("check", "--full", *standin.input, "--expect", IDS, "--repo", standin)
    assert cli(*check, SIGNAL=1).refused(128, f"{name} from outside")
    assert cli(*check).status == 0


def test_a_stopped_probe_times_out_and_is_no_hang(standin):
    standin.commit("Prepare", tokenizing('if (getenv("STOP")) raise(SIGSTOP);'))
    done = standin.tokenize("--timeout", 1, shell='timeout -s KILL 60 "$@"', STOP=1)
    assert done.refused(3, "stopped from outside")
    assert standin.tokenize("--timeout", 1).ids == IDS


@pytest.mark.parametrize("meddling", ["cp other.gguf model.gguf", "mv model.gguf away.gguf"])
def test_a_model_that_changes_during_a_run_leaves_nothing_wrong_behind(standin, tmp_path, meddling):
    write_model(tmp_path / "other.gguf", base=500)
    (tmp_path / "script").write_text(f"cd '{tmp_path}' && {meddling}")
    env = wrapper(
        tmp_path, "c++", f'case "$*" in *llama-vocab.cpp*) (. "{tmp_path}/script");; esac'
    )
    during = standin.tokenize(**env)
    write_model(standin.model)
    (tmp_path / "script").write_text("")
    assert standin.tokenize(**env).ids == IDS
    assert during.refused(3, "was changed or moved during the run")


def test_a_split_model_needs_its_shards_only_for_weights(standin, tmp_path):
    def shard(number):
        path = tmp_path / f"split-{number:05}-of-00002.gguf"
        return write_model(path, numbers={"split.no": number - 1, "split.count": 2})

    ask = ("tokenize", "master", "--repo", standin, "--model", shard(1), "--text", TEXT, "--json")
    assert cli(*ask).ids == IDS
    refused = cli("compare", *ask[1:], "--watch", "output")
    assert refused.refused(2, "00002-of-00002.gguf is missing")
    assert "Compiling" not in refused.err
    shard(2)
    assert cli(*ask).ids == IDS


@pytest.fixture
def disk(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=50m", "none", disk]).returncode:
        pytest.skip("mounting a small disk needs root")
    yield disk
    subprocess.run(["umount", disk], check=True)


def test_a_really_full_disk(standin, fault, disk):
    for size in ("16k", "100k", "250k"):
        subprocess.run(["mount", "-o", f"remount,size={size}", disk], check=True)
        assert standin.bisect(LLAMA_BISECT_CACHE=disk).refused(3, "No space left")
    subprocess.run(["mount", "-o", "remount,size=300m", disk], check=True)
    assert standin.bisect("--lean", LLAMA_BISECT_CACHE=disk).named == [fault]


@pytest.mark.parametrize("spare", [0, 56 * 1024])
def test_a_disk_that_fills_as_cmake_writes_its_files(standin, disk, tmp_path, spare):
    """With 56 KiB to spare, CMake succeeds and leaves its list of commands empty."""
    script, filler = tmp_path / "script", disk / "filler"
    script.write_text(f"cat /dev/zero >'{filler}' 2>/dev/null; truncate -s -{spare} '{filler}'")
    standin.commit("Run a script", cmake(f'execute_process(COMMAND sh "{script}")'))
    assert standin.tokenize(LLAMA_BISECT_CACHE=disk).refused(3, "No space left")
    script.write_text("")
    filler.unlink()
    assert standin.tokenize(LLAMA_BISECT_CACHE=disk).ids == IDS


def test_runs_share_a_cache_that_is_cleared_meanwhile_and_then_damaged(standin, fault):
    with ThreadPoolExecutor() as pool:
        runs = [pool.submit(standin.bisect, kind) for kind in ("--lean", "--full")]
        while not all(run.done() for run in runs):
            with closing(Cache()) as cache:
                cache.prune(0)
            time.sleep(0.1)
    assert [run.result().named for run in runs] == [[fault]] * 2

    standin.bisect("--lean")
    entries = Path(os.environ["LLAMA_BISECT_CACHE"], "entries")
    for path in (*entries.glob("builds/*/lib/libllama.so"), *entries.glob("plans/*/.entry.json")):
        path.write_bytes(path.read_bytes()[:-100])
    for path in (*entries.glob("probes/*/records"), *entries.parent.glob("declarations/*")):
        path.write_bytes(path.read_bytes()[::-1])
    done = standin.bisect("--lean")
    assert (done.named, done.json["stats"]["objects"]) == ([fault], 0)
