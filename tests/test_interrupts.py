"""A run that is interrupted ends soon and leaves no process. The next one resumes it."""

import contextlib
import os
import random
import signal
import subprocess
import time
from pathlib import Path

import psutil
import pytest

from llama_bisect import Case, Lab
from support import labs
from support.command import COMMAND, SIGKILL, cli, heed_interrupts, is_alive, wrapper
from support.models import write_json
from support.servers import Index, serve
from support.standins import FAULT, IDS, TEXT, VOCAB, converter, files, tokenizing

pytestmark = pytest.mark.usefixtures("empty_cache")
SIGNALS = pytest.mark.parametrize("how", [signal.SIGINT, SIGKILL], ids=["Ctrl-C", "SIGKILL"])
HUNG = 20  # seconds after the signal


def start(arguments, stdout=subprocess.DEVNULL, **env):
    return psutil.Popen(
        [*COMMAND, *map(str, arguments)],
        env={**os.environ, **env},
        stdout=stdout,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=heed_interrupts,
    )


def stop(process, how):
    """Signal the command's process group, as a terminal does. Return what it printed."""
    children = process.children(recursive=True)
    os.killpg(process.pid, how)
    try:
        errors = process.communicate(timeout=HUNG)[1]
    except subprocess.TimeoutExpired:
        process.kill()
        raise
    deadline = time.monotonic() + HUNG
    while alive := list(filter(is_alive, children)):
        assert time.monotonic() < deadline, [child.cmdline() for child in alive]
        time.sleep(0.01)
    return errors


def interrupt(arguments, how, when, stdout=subprocess.DEVNULL, **env):
    """Stop the command once `when` is true or, for a string, is in a child's command line."""
    process = start(arguments, stdout, **env)

    def reached():
        if callable(when):
            return when()
        with contextlib.suppress(psutil.Error):
            return any(when in " ".join(child.cmdline()) for child in process.children(True))

    while not reached():
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.05)
    errors = stop(process, how)
    if how == signal.SIGINT:
        assert (process.returncode, "Traceback" in errors) == (130, False), errors
    return errors


@SIGNALS
def test_interrupted_during_checkout_compile_and_probe(standin, tmp_path, how):
    good = standin.commit("Prepare", tokenizing('if (getenv("STALL")) system("/bin/sleep 603");'))
    fault = standin.commit("Fault", FAULT)
    bisect = ("run", *standin.ends(good), *standin.input, "--json", "--jobs", 1, "--lean")
    wrapper(tmp_path, "git", 'case "$STALL $*" in git*cat-file*) sleep 601;; esac')
    env = wrapper(tmp_path, "c++", 'case "$STALL $*" in c++*-O0*) sleep 602;; esac')
    interrupt(bisect, how, "sleep 601", STALL="git", **env)
    interrupt(bisect, how, "sleep 602", STALL="c++", **env)  # while another unit waits its turn
    errors = interrupt(bisect, how, "sleep 603", STALL="probe", **env)
    if how == signal.SIGINT:
        assert f"The range so far: {good[:10]}.." in errors
    done = cli(*bisect, **env)
    assert done.named == [fault]
    assert done.json["stats"]["builds"] < 2
    assert not list(Path(os.environ["LLAMA_BISECT_CACHE"], "runs").iterdir())


def test_a_child_that_was_being_started_at_ctrl_c_is_ended_too(host):
    started = []

    def launch(variables, options):
        started.append(subprocess.Popen(["sleep", "600"], env=os.environ | variables, **options))
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        host.runner.adopt(launch)
    host.close()
    assert started[0].wait(HUNG) == -SIGKILL


@SIGNALS
def test_interrupted_during_a_download(standin, how, monkeypatch):
    good = files()
    bad = {**good, VOCAB: good[VOCAB].replace(*(text.encode() for text in FAULT[1:]))}
    index = Index({"1.0": good, "1.1": bad})
    arguments = ("run", "--repo", "pypi", "--good", "1.0", "--bad", "1.1", *standin.input, "--json")
    arguments += ("--lean",)
    with serve(index) as server:
        monkeypatch.setenv("PIP_INDEX_URL", f"{server.url}/simple")
        index.trouble = "stall"
        interrupt(arguments, how, index.stalled.is_set)
        index.trouble = "drop"
        assert cli(*arguments).refused(3, "cannot download")
        index.trouble = None
        assert cli(*arguments).named == ["1.1"]
        server.requests.clear()
        assert cli(*arguments).named == ["1.1"]
        assert server.requests == []


def test_ctrl_c_during_the_proof_leaves_the_likely_answer(standin, tmp_path):
    standin.notes(1)
    stall = '\n#ifdef __OPTIMIZE__\nsystem("/bin/sleep 604");\n#endif'
    fault = standin.commit("Fault", FAULT, tokenizing(stall))
    with (tmp_path / "answer").open("w") as stdout:
        interrupt(("run", *standin.ends(), *standin.input), signal.SIGINT, "sleep 604", stdout)
    answer = (tmp_path / "answer").read_text()
    assert f"The first bad revision is {fault[:10]}. This is not proven" in answer


@SIGNALS
def test_interrupted_during_a_conversion(standin, standin_python, tmp_path, how):
    standin.commit(
        "Convert", converter(f'os.path.exists("{tmp_path}/go") or os.system("sleep 605")')
    )
    folder = write_json(tmp_path / "model", config={"architectures": ["Any"]})
    arguments = ("tokenize", "master", "--repo", standin, "--convert", folder, "--text", TEXT)
    arguments += ("--converter-python", standin_python, "--lean")
    interrupt(arguments, how, "sleep 605")
    (tmp_path / "go").touch()
    assert cli(*arguments, "--json").ids == IDS


def test_after_ctrl_c_a_reference_answers_the_next_text_and_not_the_last(
    plamo3, cache, monkeypatch
):
    def interrupted(_file):
        raise KeyboardInterrupt

    with Lab(cache=cache, reference=plamo3, trust_remote_code=True, add_special=False) as lab:

        def ids(text):
            return labs.expected(lab, [Case(text)])[0].ids

        right = ids(b"oooo")
        assert ids(b"hell") != right
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr("pickle.load", interrupted)
            ids(b"hell")
        assert ids(b"oooo") == right


@pytest.mark.parametrize("count", [3, pytest.param(200, marks=pytest.mark.slow)])
def test_interrupts_at_random_moments(standin, tmp_path, count):
    """Most runs start from an empty cache, and the others from what an interrupted one left."""
    for number in range(4):
        standin.commit("Tidy", (VOCAB, None, f"int tidy{number};\n"))
    fault = standin.commit("Fault", FAULT)
    rng, waits = random.Random(count), []
    ways = [standin.input, (*standin.input, "--full"), ("--exec", "llama-tokenize ab")]
    while len(waits) < count:
        cache = str(tmp_path / f"cache {rng.randrange(count)}")
        bisect = ("run", *standin.ends(), *rng.choice(ways), "--json", "-j", rng.choice([1, 4]))
        process = start(bisect, LLAMA_BISECT_CACHE=cache)
        assert "Testing" in process.stderr.readline()
        time.sleep(rng.uniform(0, 2.5))
        if process.poll() is None:
            began = time.monotonic()
            errors = stop(process, signal.SIGINT)
            waits.append(time.monotonic() - began)
            # It may have been in Python's own last steps already.
            assert process.returncode in (0, 130, -signal.SIGINT), errors
    print(f"the longest of {count} waits: {max(waits):.2f} s")
    assert cli(*bisect, LLAMA_BISECT_CACHE=cache).named == [fault]
