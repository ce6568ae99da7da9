"""A probe's child is forked from one that has made the imports, where the system allows."""

import os
import signal
import sys

import psutil
import pytest

from llama_build.process import import_path
from llama_build.system.limits import CAN_FORK

pytestmark = [pytest.mark.quick, pytest.mark.skipif(not CAN_FORK, reason="it needs fork")]

SCRIPT = """
import os, pathlib
from llama_build.system.forks import serve_forks
serve_forks(lambda: exec(pathlib.Path("work.py").read_text()))
"""
WHO = "os.write(1, b'%d' % os.getppid())"


@pytest.fixture
def run(host, tmp_path):
    def run(work, task, script=SCRIPT, **env):
        (tmp_path / "work.py").write_text(work)
        command = [sys.executable, "-c", script]
        return host.fork_servers.run(command, task, tmp_path, import_path() | env, 60)

    return run


def test_a_server_outlives_a_crash_but_never_repeats_a_task_or_changes_its_variables(run):
    first = run(WHO, 1).log
    crashed = run("os.write(2, b'last words'); os.kill(os.getpid(), 11)", 2)
    assert (crashed.status, crashed.log) == (-signal.SIGSEGV, "last words")
    assert run(WHO, 3).log == first
    assert len({first, run(WHO, 1).log, run(WHO, 4, GGML_SOMETHING="1").log}) == 3


def test_a_server_that_ends_gives_its_own_status_and_is_replaced(run):
    done = run(WHO, 1, script="import missing_module")
    assert (done.status, "missing_module" in done.log) == (1, True)
    os.kill(int(run(WHO, 1).log), signal.SIGKILL)
    assert run(WHO, 2).status == -signal.SIGKILL
    assert run(WHO, 3).status == 0


def test_a_stray_that_holds_the_output_open_is_not_waited_for(run):
    done = run("import subprocess; subprocess.Popen(['sleep', '600']); os.write(1, b'done')", 1)
    assert (done.status, done.log) == (0, "done")


def test_few_servers_are_kept_and_none_after_the_end(run, host):
    host.fork_servers._most_idle = 2
    servers = [int(run(WHO, 1).log) for _ in range(3)]
    assert list(map(psutil.pid_exists, servers)) == [False, True, True]
    host.close()
    assert not any(map(psutil.pid_exists, servers))
