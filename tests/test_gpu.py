"""`pytest -m gpu`: the product on this machine's GPU, or else on llvmpipe.

Each part is a class. With `-k`, it can run alone and from an empty cache.
"""

import os
import re
import uuid

import pytest
from filelock import FileLock

from llama_bisect import Lab, build, compare
from llama_bisect.oracles import WORKLOADS, probing
from llama_bisect.oracles.output.logits import LOGITS
from support import faults, gpus
from support.command import cli

pytestmark = pytest.mark.gpu

# This spares most of the host compiler's time. The kernels of a GPU have flags of their own.
DEFINES = {"CMAKE_CXX_FLAGS_RELEASE": "-O0 -DNDEBUG"}


@pytest.fixture(scope="session")
def found():
    named = os.environ.get("LLAMA_TEST_BACKEND")
    if named and named not in gpus.FINDERS:
        pytest.fail(f"LLAMA_TEST_BACKEND takes one of {', '.join(gpus.FINDERS)}")
    gpu = gpus.find([named] if named else gpus.FINDERS)
    if isinstance(gpu, str):
        (pytest.fail if named else pytest.skip)(f"there is no GPU to test on ({gpu})")
    return gpu


@pytest.fixture
def gpu(found, cache, monkeypatch):
    """Tests take turns, since some fill the device's memory."""
    print(found)
    for name, value in found.shown.items():
        monkeypatch.setenv(name, value)
    # Every variable is part of a probe's key, so a cache that is kept gives only builds.
    monkeypatch.setenv("LLAMA_TEST_RUN", uuid.uuid4().hex)
    with FileLock(cache / "gpu.lock"):
        yield found


@pytest.fixture(scope="session")
def clone(found, tmp_path_factory):
    """The tags `good`, `rounds` and `fault`. The commits around them need no further build."""
    repo = gpus.tree(tmp_path_factory.mktemp("gpu") / "llama.cpp")
    (repo.path / "docs").mkdir()
    for tag, subject, edit in (
        ("rounds", "Scale the norm's root", faults.rounding_on(found.backend)),
        ("fault", "Make it faster", faults.kernel_on(found.backend)),
    ):
        for _ in range(3):  # so that the range is long enough for grafts
            repo.commit("Plan it", ("docs/notes.md", None, "A plan.\n"))
        repo.git("tag", tag, repo.commit(subject, edit))
        repo.commit("Describe it", ("docs/notes.md", None, "A note.\n"))
    return repo


@pytest.fixture
def command(gpu, clone):
    defines = [f"-D{name}={value}" for name, value in DEFINES.items()]
    return lambda *words, **env: cli(*words, "--repo", clone, *defines, "--json", **env)


@pytest.fixture
def hidden(gpu):
    return gpu.hidden or pytest.skip(f"no variable hides this tree's {gpu.backend} device")


class TestInputs:
    def test_they_are_under_64_mib(self):
        assert gpus.prepare().parent == gpus.INPUTS
        assert sum(path.stat().st_size for path in gpus.INPUTS.rglob("*")) < 64 << 20

    def test_every_backends_edits_have_one_place_in_the_tree(self, tmp_path):
        gpus.tree(tmp_path)
        for backend in gpus.FINDERS:
            for path, old, new in (faults.rounding_on(backend), faults.kernel_on(backend)):
                assert ((tmp_path / path).read_text().count(old), old != new) == (1, True), path


class TestBackendCheck:
    @pytest.fixture
    def watch(self, command, gpu, tiny_llama):
        options = ["--backend", gpu.backend, "--watch", "output", "--workload", "short"]
        options += ["--model", tiny_llama, "--param", "n_predict=2"]
        return lambda *more, **env: command("compare", "good", *options, *more, **env)

    @pytest.fixture(params=["--verbose", ""], ids=["logging", "silent"])
    def execute(self, command, gpu, tiny_llama, request):
        """The line does not spell out `-ngl 0`, which would be a request for the CPU."""

        def execute(start="", layers=99, **env):
            line = f"{start} llama-bench -m '{tiny_llama}' -p 0 -n 2 -r 1 -t 1 -ngl $LAYERS"
            options = ["--backend", gpu.backend, "--exec", f"{line} {request.param}"]
            return command("compare", "good", *options, LAYERS=layers, **env)

        return execute

    def test_output_is_watched_on_the_device(self, watch):
        done = watch()
        assert (done.status, done.json["columns"][0]["results"][0]["outcome"]) == (0, "ok")

    def test_output_is_not_watched_without_the_device(self, watch, hidden):
        assert watch(**hidden).refused(3, "needs a")

    def test_output_is_not_watched_with_all_weights_on_the_cpu(self, watch):
        assert watch("--param", "-ot=.*=CPU").refused(3, "ran on the CPU")

    def test_a_command_runs_on_the_device(self, execute):
        done = execute()
        assert (done.status, done.json["columns"][0]["results"][0]["exit_status"]) == (0, 0)

    def test_a_command_is_refused_without_the_device(self, execute, hidden):
        assert execute(**hidden).status == 3

    def test_a_command_that_hides_the_device_is_refused(self, execute, hidden):
        assert execute(" ".join(f"{name}='{value}'" for name, value in hidden.items())).status == 3

    def test_a_command_that_offloads_nothing_is_refused(self, execute):
        assert execute(layers=0).status == 3


class TestAgainstTheCpu:
    @pytest.mark.parametrize("model", ["llama:F16", "llama:Q8_0", "qwen3moe:F16", "qwen3moe:Q4_K"])
    def test_every_workload_only_rounds_otherwise(self, command, gpu, model):
        if gpu.is_emulated and model not in ("llama:Q8_0", "qwen3moe:F16"):
            pytest.skip("llvmpipe takes minutes to compile and run each model's matrix products")
        options = ["--model", f"random:{model}"]
        if gpu.is_emulated and "moe" in model:
            # On llvmpipe, this tree really gets a router's product wrong beyond 32 tokens.
            options += ["--param", "n_ubatch=32"]
        data = command("compare", "good", f"good@{gpu.backend}", *options).json
        assert [case["workload"] for case in data["cases"]] == list(WORKLOADS)
        for case, seen in zip(data["cases"], data["columns"][1]["results"], strict=True):
            assert seen["outcome"] == "ok", (case, seen)
            inference = seen["inference"]
            assert inference["operations"]["findings"] == [], case
            assert inference["operations"]["compared"] > 0, case
            assert inference["agreement"] == "rounding", case


class TestPlantedFault:
    def test_it_is_found_behind_rounding_and_named_at_its_operation(self, command, gpu, clone):
        ends = ["--good", "good", "--bad", "master", "--backend", gpu.backend]
        done = command("run", *ends, "--model", "random:llama:F16", "--workload", "short")
        assert (done.status, done.named) == (0, [clone.git("rev-parse", "fault")])
        assert f"Likely, by grafts: the change comes with {done.named[0][:10]}" in done.err
        before, after = (done.json["changes"][0][side]["inference"] for side in ("before", "after"))
        assert (before["agreement"], after["agreement"]) == ("rounding", "different")
        findings = after["operations"]["findings"]
        assert {(it["operation"], *it["layers"]) for it in findings} == {("SWIGLU", 0, 1)}


class TestModelThatDoesNotFit:
    """The model is larger than what the device reports as free.

    Under CUDA and HIP that is a true limit, which another process lowers to about 3 GiB. This
    tree's Vulkan reports its whole heap, which for llvmpipe is 2 GiB and is not enforced. So there
    the tests do not show that the model would fail without the placement.
    """

    @pytest.fixture
    def loads(self, monkeypatch):
        """For each library, the bytes that its log puts on the device, in each of its runs."""
        loads, run_child = {}, probing.run_child

        def listening(host, build, model, *rest):
            records, done = run_child(host, build, model, *rest)
            sizes = re.findall(r"(?:CUDA|ROCm|Vulkan)0 model buffer size = +([\d.]+)", done.log)
            if model:
                loads.setdefault(build.library, []).append(sum(map(float, sizes)) * 2**20)
            return records, done

        monkeypatch.setattr(probing, "run_child", listening)
        return loads

    @pytest.mark.parametrize("has_experts", [False, True], ids=["layers", "experts"])
    def test_both_revisions_leave_the_same_part_on_the_cpu(
        self, gpu, clone, loads, has_experts, tmp_path
    ):
        settings = {"repo": clone.path, "backend": gpu.backend, "defines": DEFINES}
        with Lab(**settings) as lab:
            libraries = [build(lab, name).library for name in ("good", "rounds")]
        if gpu.backend == "metal":
            assert not gpus.free_bytes(libraries[0])
            pytest.skip("this tree's Metal keeps weights in main memory, so nothing is placed")
        # From 32 tokens on, the device also computes with weights that lie on the CPU.
        text = "a" if gpu.is_emulated and not has_experts else "once upon a time in a land far away"
        with gpus.memory_held(libraries[0]) as free:
            model = gpus.write_larger_than(free, tmp_path / "large.gguf", has_experts)
            settings |= {"model": model, "workloads": "short", "params": {"n_predict": 2}}
            with Lab(watch="output", **settings) as lab:
                columns = compare(lab, ["good", "rounds"], text).columns
        good, rounds = (column.probe.results[0] for column in columns)
        assert good.ok and rounds.ok, (good.summary, rounds.summary)
        assert list(loads) == libraries
        [on_the_device] = {size for sizes in loads.values() for size in sizes}
        print(f"{free=}, {on_the_device=}, model={model.stat().st_size}, {rounds.summary}")
        assert free / 4 < on_the_device < free < model.stat().st_size
        inference = rounds.get(LOGITS)
        assert (inference.agreement, inference.operations.findings) == ("rounding", ())
        assert inference.operations.compared > 0
