import os
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from llama_build import Cache, HostError
from support.command import cli
from support.standins import FAULT


def fill(cache, key):
    return cache.ensure("things", key, lambda folder: (folder / "data").write_bytes(b"x" * 1000))


def test_the_least_recently_used_goes_first_and_what_is_held_stays(tmp_path):
    with closing(Cache(tmp_path)) as cache:
        for age, key in enumerate(["used again", "held", "old", "new"]):
            os.utime(fill(cache, key.replace(" ", "-")).path, (age, age))
    with closing(Cache(tmp_path)) as cache:
        cache.get("things", "used-again")
    with closing(Cache(tmp_path)) as holder, closing(Cache(tmp_path)) as pruner:
        os.utime(holder.get("things", "held").path, (0, 0))
        pruner.prune(3500)
        assert sorted(pruner.keys("things")) == ["held", "new", "used-again"]
        pruner.prune(0)
        assert pruner.keys("things") == ["held"]


def test_the_limit_holds_although_few_runs_measure_the_cache(tmp_path, monkeypatch):
    prune, measured = Cache.prune, []
    monkeypatch.setattr(Cache, "prune", lambda *given: measured.append(prune(*given)))
    for key in range(12):
        with closing(Cache(tmp_path)) as cache:
            cache.limit = 10_000
            fill(cache, str(key))
        assert sum(path.stat().st_size for path in tmp_path.glob("entries/*/*/*")) <= 10_000
    assert len(measured) == 4  # the first run, and each that went over the limit


def test_an_unfinished_entry_does_not_count(tmp_path):
    def fail(folder):
        (folder / "half").touch()
        raise OSError

    with closing(Cache(tmp_path)) as cache:
        with pytest.raises(OSError):
            cache.ensure("things", "a", fail)
        assert cache.get("things", "a") is None
        assert fill(cache, "a").facts == 1000


def test_bytecode_that_python_writes_anew_is_no_damage(tmp_path):
    bytecode = f"__pycache__/package.{sys.implementation.cache_tag}.pyc"

    def install(folder):
        (folder / "package.py").write_text("answer = 42")
        (folder / bytecode).parent.mkdir()
        (folder / bytecode).write_bytes(b"stale")

    def is_kept():
        with closing(Cache(tmp_path)) as cache:
            return bool(cache.get("environments", "a"))

    with closing(Cache(tmp_path)) as cache:
        folder = cache.ensure("environments", "a", install).path
    subprocess.run([sys.executable, "-E", "-c", "import package"], cwd=folder, check=True)
    assert (folder / bytecode).read_bytes() != b"stale"
    assert is_kept()
    (folder / "package.py").write_text("answer = 41")
    assert not is_kept()


def test_the_command_shows_limits_and_clears_only_what_is_ours(tmp_path):
    mine = ["runs/mine/notes.txt", "entries/2026/may/diary.txt", "declarations/tax.txt", "lock"]
    for name in mine:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("keep")
    with closing(Cache(tmp_path)) as cache:
        fill(cache, "a")

    def command(*arguments):
        return cli("cache", *arguments, "--json", LLAMA_BISECT_CACHE=tmp_path)

    assert command().json["kinds"]["things"]["entries"] == 1
    assert command("limit", "1.5GB").json["limit"] == 1_500_000_000
    assert command("limit", "lots").status == 2
    assert command("clear").json["bytes"] == 0
    assert [(tmp_path / name).read_text() for name in mine] == ["keep"] * len(mine)

    (tmp_path / "limit").write_text("the speed limit")
    assert command("limit", "2GB").refused(2, "not ours")


def test_a_file_managers_droppings_do_no_harm(standin, empty_cache):
    standin.tokenize()
    cache = Path(os.environ["LLAMA_BISECT_CACHE"])
    for folder in (cache, *filter(Path.is_dir, cache.rglob("*"))):
        (folder / ".DS_Store").touch()
    fault = standin.commit("Fault", FAULT)
    done = standin.bisect()
    assert (done.status, done.named) == (0, [fault])
    assert cli("cache", "clear", "--json").json["bytes"] == 0
    assert [path.name for path in cache.glob("declarations/*")] == [".DS_Store"]


@pytest.mark.quick
def test_a_short_folder_is_made_in_the_first_place_that_can_hold_one(tmp_path):
    long, missing, short = places = [tmp_path / name for name in ("long", "no", "ok")]
    long.mkdir()
    short.mkdir()
    longest = len(str(short.resolve() / "llama-bisect-12345678"))
    with closing(Cache(tmp_path / "cache")) as cache:
        assert cache.short_scratch(1000, places).is_relative_to(cache.root)
        assert cache.short_scratch(longest, places).parent == short.resolve()
        with pytest.raises(HostError, match=f"at most {longest} characters.*set TEMP"):
            cache.short_scratch(longest, [long, missing])
    assert [*long.iterdir(), *short.iterdir(), *tmp_path.glob("cache/runs/*")] == []


@pytest.mark.quick
def test_a_sweep_removes_only_our_own_folders_outside_the_cache(tmp_path):
    ours, mine, run = (
        tmp_path / it for it in ("llama-bisect-a_345678", "mine", "runs/llama-bisect-x")
    )
    for folder in (ours, mine, run):
        folder.mkdir(parents=True)
    (run / "outside").write_bytes(os.fsencode(f"{ours}\n{mine}\n"))
    with closing(Cache(tmp_path)) as cache:
        cache.prune(0)
    assert [folder.exists() for folder in (ours, mine, run)] == [False, True, False]
