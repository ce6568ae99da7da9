"""Run the real command."""

import contextlib
import json
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import psutil

from llama_bisect.cli.main import main
from llama_bisect.engine import bisection

COMMAND = [sys.executable, "-m", "llama_bisect"]
SIGKILL = 9  # which Windows' `signal` lacks, even where a test is only collected
SHORT_ON_CONDA = ("--repo", "conda-forge", "--watch", "output", "--workload", "short")
FOX = ("--model", "vocab:llama-spm", "--text", "The quick brown fox")
FOX_IDS = [1, 450, 4996, 17354, 1701, 29916]
FOX_WRONG_IDS = [1, 1576, 4996, 17354, 1701, 29916]
# When they are imported, these read nothing of the environment but PATH.
_PRELOADED = [
    "support.command",
    "llama_bisect.api",
    "llama_bisect.cli.invocation",
    "llama_bisect.cli.main",
    "llama_bisect.diagnosis.overview",
    "llama_bisect.oracles.command.oracle",
    "llama_bisect.oracles.command.probabilities",
    "llama_bisect.oracles.tokens.oracle",
    "llama_bisect.providers.downloaded",
    "llama_build.native.full",
    "llama_build.native.lean.build",
    "llama_build.prebuilt.releases",
    "llama_build.sources.git.clones",
    "cmake",
    "httpcore2",
]


@dataclass
class Done:
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.out, self.err
        return json.loads(self.out)

    @property
    def named(self):
        """The revisions that a `--json` run names."""
        return [change["revision"] for change in self.json["changes"]]

    @property
    def ids(self):
        """The first case's, from `tokenize --json`."""
        return self.json["results"][0]["ids"]

    def refused(self, status, cause):
        """Whether it ended with one line that names the cause."""
        *_, last = self.err.splitlines()
        assert "Traceback" not in self.err
        return self.status == status and last.startswith("Error: ") and cause in last


def heed_interrupts():
    """For a child: a shell has its background jobs ignore Ctrl-C, and `nohup` a hang-up."""
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _main(arguments, cwd, env, repeats, folder):
    bisection.RUNS_AGAINST_LUCK = repeats
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    for stream in (1, 2):
        os.dup2(os.open(Path(folder, str(stream)), os.O_WRONLY | os.O_CREAT), stream)
    heed_interrupts()
    sys.argv = ["llama-bisect", *arguments]
    main()


def _forked(arguments, cwd, env):
    """Run it in a fork of a process that has made the imports, which take half a second."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED)
    with tempfile.TemporaryDirectory() as folder:
        given = arguments, cwd or os.getcwd(), env, bisection.RUNS_AGAINST_LUCK, folder
        process = context.Process(target=_main, args=given)
        process.start()
        process.join()
        return Done(process.exitcode, *(Path(folder, name).read_text() for name in "12"))


def _started(arguments, cwd, shell, env):
    done = subprocess.run(
        [*(["bash", "-c", shell, "-"] if shell else []), *COMMAND, *arguments],
        cwd=cwd,
        env=env,
        capture_output=True,
        text=True,
        preexec_fn=heed_interrupts if os.name == "posix" else None,
    )
    return Done(done.returncode, done.stdout, done.stderr)


def cli(*arguments, cwd=None, shell=None, **env):
    """`shell` is a line for bash in which `"$@"` stands for the command."""
    needs_a_start = shell or any(name.startswith(("PATH", "PYTHON", "LD_")) for name in env)
    words, env = list(map(str, arguments)), os.environ | {k: str(v) for k, v in env.items()}
    if needs_a_start or sys.platform != "linux":
        done = _started(words, cwd, shell, env)
    else:
        done = _forked(words, cwd, env)
    print(done.err, done.out[:3000], file=sys.stderr)
    return done


def shared(path):
    """A word for a file that all runs of a command share, since no run's view can hide it."""
    return f"$(echo {path})"


def wrapper(folder, program, script):
    """Put a `program` first on PATH that runs `script`, then the real one."""
    path = folder / "bin" / program
    path.parent.mkdir(exist_ok=True)
    path.write_text(f'#!/bin/sh\n{script}\nexec {shutil.which(program)} "$@"\n')
    path.chmod(0o755)
    return {"PATH": f"{path.parent}{os.pathsep}{os.environ['PATH']}"}
