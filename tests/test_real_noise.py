"""Numbers and rare crashes on real trees, while another process loads the machine on and off."""

import subprocess
import sys

import pytest

from llama_bisect import Command, Lab, run
from support import examples, faults, llamas

pytestmark = pytest.mark.slow

LOAD = """
import hashlib, os, random, threading, time
data = bytes(50_000_000)
while True:
    end = time.monotonic() + random.uniform(1, 6)
    def work():
        while time.monotonic() < end:
            hashlib.sha256(data)
    threads = [threading.Thread(target=work) for _ in range(os.cpu_count())]
    for thread in threads:
        thread.start()
    time.sleep(end - time.monotonic() + random.uniform(1, 6))
"""
"""It keeps every core busy for some seconds, then rests for some."""


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    """The recipes' history, whose builds it shares."""
    return faults.planted(tmp_path_factory.mktemp("planted"), faults.OLD, examples.PLANTED)


@pytest.fixture
def load():
    with subprocess.Popen([sys.executable, "-c", LOAD]) as process:
        yield
        process.kill()


def find(repo, fault, command, **how):
    with Lab(repo=repo.path, command=command) as lab:
        result = run(lab, "good", fault, **how)
    print(result.message, result.stats, *(effect.summary for effect in result.effects), sep="\n")
    assert [change.revision for change in result.changes] == [result.culprit.revision]
    assert result.culprit.revision.id == repo.git("rev-parse", f"{fault}-fault")
    return result.culprit.effects[0]


@pytest.fixture
def tiny_llama(tmp_path):
    """That era's llama-bench cuts a path at its first space."""
    return llamas.write_llama(tmp_path / "tiny.gguf")


@pytest.fixture
def bench(smollm2):
    return f"llama-bench -m {smollm2('Q8_0')} -p 8 -n 8 -r 1 -t 1"


@pytest.mark.parametrize("turn", range(5))
def test_a_slowdown_of_ten_percent(planted, bench, load, turn):
    form = ("md", "json", "csv")[turn % 3]
    effect = find(planted, "slowdown", Command(f"{bench} -o {form}"), metric="bench")
    assert effect.quantity == "tg8"
    assert effect.change == pytest.approx(0.9, abs=0.06)


@pytest.mark.parametrize("turn", range(5))
def test_a_leak(planted, tiny_llama, load, turn):
    command = Command(f"llama-bench -m '{tiny_llama}' -p 0 -n 10 -r 1 -t 1")
    effect = find(planted, "leak", command, metric="memory")
    assert effect.after - effect.before == pytest.approx(22, abs=6)


@pytest.mark.parametrize("turn", range(5))
def test_a_crash_in_one_run_of_five(planted, tiny_llama, load, turn):
    command = Command(f"llama-bench -m '{tiny_llama}' -p 0 -n 4 -r 1 -t 1", crashes=True)
    effect = find(planted, "crash", command, repeat=50)
    assert effect.before == 0
    assert 0.05 < effect.after < 0.5


def test_the_time_of_the_output_oracle(planted, smollm2):
    settings = {"model": smollm2("Q8_0"), "params": {"n_predict": 16}, "jobs": 1}
    with Lab(repo=planted.path, watch="output", **settings) as lab:
        result = run(lab, "slowdown-fault~1", "slowdown-fault", "Once", metric="time")
    assert (result.status, result.effects[0].change > 1.02) == ("found", True)
