"""Run the real command."""

import json
import os
import shutil
import signal
import subprocess
import sys
from dataclasses import dataclass

COMMAND = [sys.executable, "-m", "llama_bisect"]
SIGKILL = 9  # which Windows' `signal` lacks, even where a test is only collected
FOX = ("--model", "vocab:llama-spm", "--text", "The quick brown fox")
FOX_IDS = [1, 450, 4996, 17354, 1701, 29916]
FOX_WRONG_IDS = [1, 1576, 4996, 17354, 1701, 29916]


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


def cli(*arguments, cwd=None, shell=None, **env):
    """`shell` is a line for bash in which `"$@"` stands for the command."""
    done = subprocess.run(
        [*(["bash", "-c", shell, "-"] if shell else []), *COMMAND, *map(str, arguments)],
        cwd=cwd,
        env={**os.environ, **{name: str(value) for name, value in env.items()}},
        capture_output=True,
        text=True,
        preexec_fn=heed_interrupts if os.name == "posix" else None,
    )
    print(done.stderr, done.stdout[:3000], file=sys.stderr)
    return Done(done.returncode, done.stdout, done.stderr)


def wrapper(folder, program, script):
    """Put a `program` first on PATH that runs `script`, then the real one."""
    path = folder / "bin" / program
    path.parent.mkdir(exist_ok=True)
    path.write_text(f'#!/bin/sh\n{script}\nexec {shutil.which(program)} "$@"\n')
    path.chmod(0o755)
    return {"PATH": f"{path.parent}{os.pathsep}{os.environ['PATH']}"}
