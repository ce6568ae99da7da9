"""Real Dask clusters, on loopback or with each member in a network namespace of its own."""

import contextlib
import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

_DASK = [sys.executable, "-m", "dask"]


def eventually(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return value


def _count(log, words):
    return log.read_text().count(words)


@dataclass
class Worker:
    process: subprocess.Popen
    folder: Path
    """Its working directory, which has its cache and its log."""

    def entries(self, kind):
        return list(self.folder.glob(f"cache/entries/{kind}/*"))


@dataclass
class Cluster:
    folder: Path
    host: str = "127.0.0.1"
    inside: tuple = ()
    """Words that run a command in the scheduler's namespace."""
    processes: list = field(default_factory=list)

    def __enter__(self):
        self.folder.mkdir(exist_ok=True)
        file = self.folder / "scheduler.json"
        options = ["--host", self.host, "--port", "0", "--scheduler-file", file]
        options += ["--no-dashboard", "--dashboard-address", f"{self.host}:0"]
        self._start([*self.inside, *_DASK, "scheduler", *options], self.folder, {})
        eventually(lambda: file.exists() and file.read_text().endswith("}"))
        self.address = json.loads(file.read_text())["address"]
        return self

    def __exit__(self, *_):
        for process in self.processes:
            process.kill()
            process.wait()

    @contextlib.contextmanager
    def for_new_workers(self, folder):
        """The same scheduler, which has forgotten these workers when the block is over."""
        shared, log = Cluster(folder, self.host, self.inside), self.folder / "log"
        shared.address = self.address
        try:
            yield shared
        finally:
            shared._show_endings(log)
            shared.__exit__()
            eventually(lambda: _count(log, "Register worker") == _count(log, "Remove worker"))

    def _show_endings(self, schedulers_log):
        """pytest prints this if the test has failed, and so tells why a worker was lost."""
        print("The workers' exit statuses:", [process.poll() for process in self.processes])
        for log in (schedulers_log, *self.folder.glob("*/log")):
            print(f"{log}:", log.read_text()[-3000:], sep="\n")

    def _start(self, command, folder, env):
        with (folder / "log").open("w") as log:
            process = subprocess.Popen(
                command, cwd=folder, env=os.environ | env, stdout=log, stderr=log
            )
        self.processes.append(process)
        return process

    def worker(self, name, *options, host="127.0.0.1", inside=(), **env):
        folder = self.folder / name
        folder.mkdir()
        command = [*inside, *_DASK, "worker", self.address, "--nthreads", "1", "--no-nanny"]
        command += ["--host", host, "--no-dashboard", "--dashboard-address", f"{host}:0", *options]
        env = {"LLAMA_BISECT_CACHE": str(folder / "cache"), "WORKER": name, **env}
        env["PYTHONFAULTHANDLER"] = "1"
        worker = Worker(self._start(command, folder, env), folder)
        eventually(lambda: "Registered to" in (folder / "log").read_text())
        return worker


@contextlib.contextmanager
def namespaces(count):
    """Each as the words that enter it and its address. The first has a bridge to the others."""
    names = [f"llama-bisect-{os.getpid()}-{number}" for number in range(count)]

    def ip(name, line):
        subprocess.run(["ip", "-n", name, *line.split()], check=True)

    with contextlib.ExitStack() as stack:
        for number, name in enumerate(names):
            subprocess.run(["ip", "netns", "add", name], check=True)
            stack.callback(subprocess.run, ["ip", "netns", "delete", name])
            if number:
                ip(names[0], f"link add port{number} type veth peer name wire netns {name}")
                ip(names[0], f"link set port{number} master wire up")
            else:
                ip(name, "link add wire type bridge")
            ip(name, f"address add 192.0.2.{number + 1}/24 dev wire")
            ip(name, "link set wire up")
            ip(name, "link set lo up")
        yield [(("ip", "netns", "exec", name), f"192.0.2.{n + 1}") for n, name in enumerate(names)]
