"""`--scheduler`, on real Dask workers that each have a cache of their own."""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
from pathlib import Path

import psutil
import pytest

import llama_bisect
from llama_bisect.cluster import sending
from llama_bisect.cluster.sending import Blobs, Lacking, Unpacker
from llama_bisect.inputs.model import ModelFile
from llama_build import Tree
from llama_build.tree import EXECUTABLE, File
from support.clusters import Cluster, eventually, namespaces
from support.command import (
    COMMAND,
    FOX,
    FOX_IDS,
    SIGKILL,
    cli,
    heed_interrupts,
    is_alive,
    wrapper,
)
from support.standins import FAULT, IDS, TEXT, tokenizing

pytestmark = pytest.mark.git


@pytest.fixture(scope="module")
def scheduler(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("scheduler")) as cluster:
        yield cluster


@pytest.fixture
def cluster(scheduler, tmp_path):
    """Each test has workers of its own."""
    with scheduler.for_new_workers(tmp_path) as cluster:
        yield cluster


@pytest.fixture
def fault(standin):
    standin.notes(1)
    fault = standin.commit("The fault", FAULT)
    standin.notes(1)
    return fault


def start(*arguments, inside=()):
    command = [*inside, *COMMAND, *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, preexec_fn=heed_interrupts, **pipes)


@pytest.mark.quick
def test_a_worker_is_sent_what_it_lacks_and_only_once(host, tmp_path, monkeypatch):
    monkeypatch.setattr(sending, "_PARCEL", 100)
    shards = {tmp_path / f"a-{n}.gguf": os.urandom(size) for n, size in enumerate((250, 100))}
    for path, data in shards.items():
        path.write_bytes(data)
    model = ModelFile(next(iter(shards)), "key", "llama").watching(shards)
    tree = Tree({f"{n}.c": File.of(b"%d" % n * 30, EXECUTABLE) for n in range(10)})

    def deliver(work):
        package, blobs, sent = sending.Package(work), Blobs(host.cache), []
        while True:
            try:
                return Unpacker(package.data, host, blobs, None, tmp_path).load(), sent
            except Lacking as lacking:
                for parcel in package.parcels(*lacking.args):
                    blobs.add(parcel)
                    sent += parcel.values()

    (their_tree, their_model), _ = deliver((tree, model))
    assert dict(their_tree.read(tree.files)) == dict(tree.read(tree.files))
    assert their_tree.key == tree.key
    assert [path.read_bytes() for path in their_model.files] == list(shards.values())
    assert their_model.path.is_relative_to(host.cache.root)
    assert deliver((tree.changed({"0.c": File.of(b"new")}), model))[1] == [b"new"]


def test_workers_share_a_bisect_and_need_no_compiler_here(standin, fault, cluster, tmp_path):
    workers = [cluster.worker(name) for name in "ab"]
    done = standin.bisect("--scheduler", cluster.address, "--explain", "--lean", CXX="/no/compiler")
    assert (done.named, done.json["changes"][0]["before"]["ids"]) == ([fault], IDS)
    assert all(worker.entries("builds") for worker in workers)
    assert done.json["stats"]["builds"] >= 2
    assert done.json["changes"][0]["explanation"]["hunks"]
    assert standin.tokenize("--scheduler", cluster.address, "--lean").json["stats"]["builds"] == 0


def test_a_difference_between_workers_is_blamed_on_no_commit(standin, cluster):
    good = standin.commit("Ask the worker", tokenizing('shift += *getenv("WORKER");'))
    standin.notes(2)
    for name in "ab":
        cluster.worker(name)
    standin.commit("Harmless", tokenizing("shift += 0;"))
    given = ("--repo", standin, *standin.input, "--full", "--scheduler", cluster.address, "--json")
    result = cli("timeline", good, "master", *given).json
    assert (result["status"], result["changes"]) == ("unstable", [])


def test_a_lost_worker_costs_only_its_job(standin, fault, cluster):
    doomed, _ = cluster.worker("doomed"), cluster.worker("other")
    command = f"[ $WORKER = other ] || kill -9 {doomed.process.pid}; llama-tokenize ab"
    done = standin.bisect_command(command, "--scheduler", cluster.address)
    assert done.named == [fault]
    assert "is lost" in done.err


def test_unfit_workers_are_refused_by_name(standin, fault, cluster, tmp_path):
    other = tmp_path / "other/llama_bisect"
    shutil.copytree(Path(llama_bisect.__file__).parent, other)
    (other / "lab.py").write_text((other / "lab.py").read_text() + "# Changed.\n")
    stranger = cluster.worker("stranger", PYTHONPATH=str(other.parent))
    assert standin.bisect("--scheduler", cluster.address).refused(3, "another version")

    cluster.worker("fit")
    done = standin.tokenize("--scheduler", cluster.address)
    assert "another version" in done.err
    assert (done.status, stranger.entries("*")) == (0, [])
    on_a_gpu = standin.tokenize("--scheduler", cluster.address, "--backend", "vulkan")
    assert on_a_gpu.refused(3, "--resources vulkan=1")


def test_a_command_stays_on_one_kind_of_machine(standin, fault, cluster, tmp_path):
    version = 'case "$1" in --version) echo "c++ (Another) 99.0"; exit;; esac'
    odd = cluster.worker("odd", **wrapper(tmp_path, "c++", version))
    for name in "ab":
        cluster.worker(name)
    done = standin.bisect_command("llama-tokenize ab", "--scheduler", cluster.address)
    assert (done.named, odd.entries("builds")) == ([fault], [])
    assert "Not using" not in done.err


@pytest.mark.parametrize("ending", [signal.SIGINT, SIGKILL], ids=["Ctrl-C", "kill"])
def test_the_remote_work_ends_with_the_run(standin, fault, cluster, ending):
    worker = cluster.worker("a")
    run = start("run", *standin.ends(), "--exec", "sleep 600", "--scheduler", cluster.address)

    def sleeping():
        children = psutil.Process(worker.process.pid).children(recursive=True)
        with contextlib.suppress(psutil.Error):
            return [child for child in children if child.cmdline() == ["sleep", "600"]]

    [sleep] = eventually(sleeping)
    run.send_signal(ending)
    run.communicate()
    eventually(lambda: not is_alive(sleep))
    assert standin.tokenize("--scheduler", cluster.address).status == 0


@pytest.mark.parametrize(
    "address", ["gopher://127.0.0.1:1", "127.0.0.1", "127.0.0.1:port", "127.0.0.1:99999"]
)
def test_a_bad_address_is_refused(standin, address):
    assert standin.tokenize("--scheduler", address).refused(2, "tcp://HOST:PORT")


def test_a_scheduler_that_is_not_there_or_goes_away_is_no_verdict(standin, fault, tmp_path):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{unused.getsockname()[1]}"
        assert standin.bisect("--scheduler", address).refused(3, "cannot reach")
    with Cluster(tmp_path / "cluster") as cluster:
        cluster.worker("a")
        command = f"kill -9 {cluster.processes[0].pid}; sleep 5"
        done = standin.bisect_command(command, "--scheduler", cluster.address)
    assert done.refused(3, "connection to the scheduler is lost")
    assert "distributed." not in done.err


def test_real_builds_are_watched_on_a_worker(cluster, cache, tmp_path, tiny_llama):
    cluster.worker("a", LLAMA_BISECT_CACHE=str(cache))
    chat, template = tmp_path / "chat.json", tmp_path / "chat.jinja"
    chat.write_text('[{"role": "user", "content": "Hi"}]')
    template.write_text("{% for message in messages %}<{{ message.content }}>{% endfor %}")
    watch = (
        "--watch",
        "template",
        "--watch",
        "output",
        "--workload",
        "short",
        "--chat",
        chat,
        "--chat-template",
        template,
    )
    where = "--scheduler", cluster.address, "--json"
    given = "--repo", "conda-forge", "--model", tiny_llama, "-j1"
    done = cli("compare", "b5649", "b9222", *given, *watch, *where)
    prompt, output = done.json["columns"][1]["results"]
    assert output["inference"]["operations"]["compared"] > 100
    assert (prompt["decoded"], len(output["inference"]["generated_ids"])) == ("<Hi>", 32)
    assert cli("tokenize", "0.2.11", "--repo", "pypi", *FOX, *where).ids == FOX_IDS


def test_workers_in_separate_namespaces_see_neither_clone_nor_model(standin, fault, tmp_path):
    if os.geteuid() or not shutil.which("ip"):
        pytest.skip("it needs root and iproute2")
    model = shutil.copy(standin.model, standin.path)
    blind = "unshare", "-m", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', standin.path
    with (
        namespaces(3) as [(hub, address), *others],
        Cluster(tmp_path / "cluster", address, hub) as cluster,
    ):
        workers = [
            cluster.worker(host, host=host, inside=(*inside, *blind)) for inside, host in others
        ]
        given = "--model", model, "--text", TEXT, "--lean", "--scheduler", cluster.address
        out, err = start("run", *standin.ends(), *given, "--json", inside=hub).communicate()
    print(err)
    assert [change["revision"] for change in json.loads(out)["changes"]] == [fault]
    assert all(worker.entries("builds") for worker in workers)
