"""What a user sees while waiting."""

import contextlib
import logging
import os
import re
import subprocess

import pytest

from llama_bisect import Lab, build
from llama_bisect.cli.progress import showing_progress
from llama_build import progress
from llama_build.convert.folders import fetch_from_the_hub
from llama_build.progress import Progress
from support.command import COMMAND
from support.standins import FAULT, cmake


@pytest.mark.quick
def test_a_line_says_what_is_done_spent_and_left(monkeypatch, caplog):
    now = [0]
    monkeypatch.setattr(progress.time, "monotonic", lambda: now[0])
    caplog.set_level(logging.INFO)
    with Progress("Compiling b1", 100) as units:
        for now[0] in range(6, 31, 6):
            units.advance()
    download = Progress("Downloading b2", 1_500_000_000, "bytes", done=400_000_000)
    for _ in range(2):
        now[0] += 200
        download.advance(50_000_000)
    assert caplog.messages == [
        "Compiling b1: 0 of 100 units",
        "Compiling b1: 2 of 100 units, 0:12 spent, about 9:48 left",
        "Compiling b1: 4 of 100 units, 0:24 spent, about 9:36 left",
        "Downloading b2: 450 of 1,500 MB, 3:20 spent",
        "Downloading b2: 500 of 1,500 MB, 6:40 spent, about 1:06:40 left",
    ]


@pytest.mark.quick
def test_a_terminal_draws_a_bar_for_each_job_and_keeps_the_lines_of_the_search(
    monkeypatch, capsys, caplog
):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("TTY_COMPATIBLE", raising=False)
    for name in ("llama_bisect", "llama_build"):
        caplog.set_level(logging.INFO, name)  # which puts the levels back afterwards
    with contextlib.ExitStack() as jobs, showing_progress(quiet=False):
        with Progress("Over"):
            logging.getLogger("llama_bisect.engine").info("b1 is good")
        jobs.enter_context(Progress("Compiling [b2]", 4)).advance()
        jobs.enter_context(Progress("Compiling b3", 8))
    shown = re.sub(r"\x1b\[[\d;?]*[A-Za-z]", "", capsys.readouterr().err)
    assert "b1 is good\n" in shown
    bars = re.findall(r"[━╸╺-]{4} +(Compiling .*? units|Over)", shown)
    assert bars[-2:] == ["Compiling [b2]: 1 of 4 units", "Compiling b3: 0 of 8 units"]


@pytest.mark.quick
def test_a_hub_download_with_two_counts_never_goes_back(host, monkeypatch, caplog):
    def download(repo, name, revision, tqdm_class):
        arrived, written = (tqdm_class(total=90_000_000, disable=True) for _ in range(2))
        for bar, megabytes in ((arrived, 30), (written, 10), (arrived, 58), (written, 80)):
            bar.update(megabytes * 1_000_000)
            arrived.total *= 2
        return name

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LINES", 0)
    caplog.set_level(logging.INFO)
    fetch_from_the_hub(host, "some/model", "model.gguf")
    assert re.findall(r"(\d+) of 90 MB", caplog.text) == ["30", "30", "88", "90"]


def test_a_full_build_counts_its_units(standin, empty_cache, monkeypatch, caplog):
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LINES", 0)
    monkeypatch.setenv("NINJA_STATUS", "%p ")
    caplog.set_level(logging.INFO)
    with Lab(repo=standin.path) as lab:
        build(lab, "master")
    assert f"Compiling {standin.base[:10]} (full cpu build): 2 of 3 units" in caplog.text


def test_steps_are_good_or_bad(standin):
    standin.notes(1)
    before = standin.git("rev-parse", "HEAD")
    fault = standin.commit("Fault", FAULT)
    standin.notes(1)
    labels = dict(re.findall(r"(?m)^(\w{10}): 2 tokens \((.*)\)$", standin.bisect().err))
    assert (labels[before[:10]], labels[fault[:10]]) == ("good", "bad")


def test_on_a_terminal_the_time_passes_while_a_unit_takes_long(standin, tmp_path):
    import pty

    release = tmp_path / "release"
    wait = f"while [ ! -e '{release}' ]; do sleep 0.1; done"
    standin.commit("Slow", cmake(f'execute_process(COMMAND sh -c "{wait}")'))
    ours, theirs = pty.openpty()
    command = [*COMMAND, "build", "master", "--repo", standin.path]
    env = {**os.environ, "TERM": "xterm"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=theirs, env=env) as process:
        os.close(theirs)
        shown = b""
        while not re.search(rb"Compiling \w{10} \(full cpu build\): \d+:\d\d spent", shown):
            shown += os.read(ours, 4096)
        release.touch()
        with pytest.raises(OSError):  # the other end is closed
            while os.read(ours, 4096):
                pass
        assert process.stdout.read().endswith(b"libllama.so\n")
    os.close(ours)


def test_a_bisect_that_finds_nothing_says_what_it_did_not_watch_and_what_to_try(standin):
    standin.notes(1)
    scope, advice = standin.bisect().json["notes"]
    assert "not watched: other inputs, stop tokens, chat templates, generated text, speed" in scope
    assert "--watch output" in advice and "--watch template --chat" in advice
