"""`--watch output` through the command, with a tiny Llama on real libraries."""

import logging
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from llama_bisect import HostError, InputError, Lab, audit, compare, render
from llama_build.convert.folders import open_folder
from llama_build.convert.weights import open_weights
from support import llamas, models
from support.command import SHORT_ON_CONDA, cli
from support.repos import Repo, patch_of

ROUNDS = ("ggml.c", "1.0f/sqrtf(mean + eps);", "sqrtf(1.0f/(mean + eps));")
FAULT = ("llama.cpp", "kq_mask, kq_scale);", "kq_mask, kq_scale * (n_tokens == 1 ? 1.001f : 1));")


@pytest.fixture
def published(tiny_llama):
    def command(*words, model=tiny_llama, **options):
        settings = (*SHORT_ON_CONDA, "--model", model, "-j1")
        return cli(*words, *settings, "--text", "a cat", **options)

    return command


@pytest.mark.git
def test_a_fault_is_found_behind_rounding_and_check_agrees(tmp_path, tiny_llama):
    repo = Repo(tmp_path / "llama.cpp", "0.2.38")
    rounds = repo.commit("Round", ROUNDS)
    repo.notes(2)
    fault = repo.commit("Fault", FAULT)
    repo.notes(2)
    watch = (
        "--repo",
        repo,
        "--watch",
        "output",
        "--workload",
        "short",
        "--model",
        tiny_llama,
        "--text",
        "a cat",
    )
    watch += (
        "--lean",
        "--param",
        "n_threads=1",
        "--param",
        "n_threads_batch=1",
    )  # other tests run too
    reports = ("--report", tmp_path / "r.md", "--report", tmp_path / "r.html")
    done = cli(
        "run", "--good", repo.base, "--bad", "master", *watch, *reports, "--explain", "--json"
    )
    assert (done.status, done.named) == (0, [fault])
    [change] = done.json["changes"]
    before, after = change["before"]["inference"], change["after"]["inference"]
    assert (before["agreement"], after["agreement"]) == ("rounding", "different")
    assert after["divergence"] < after["allowance"]
    [finding] = after["operations"]["findings"]
    assert (finding["path"], list(finding["parameters"])) == ("token by token", ["scale"])
    assert change["explanation"]["tensor"]["operation"] == "SOFT_MAX"
    assert Path(change["explanation"]["saved_operation"]).exists()
    ids = change["before"]["ids"] + before["generated_ids"][:1]
    assert ids[-1] == llamas.logits(ids[:-1])[-1].argmax()
    markdown = (tmp_path / "r.md").read_text()
    for words in (
        "llama-completion -m",
        "layer 0 and 2 more, SOFT_MAX: scale was 0.1767767 and is 0.1769535",
        "so it may be harmless",
        "n_tokens ==",
    ):
        assert words in markdown
    assert (tmp_path / "r.html").read_text().count("<circle") == len(
        done.json["path"]
    ) + llamas.LAYERS

    done = cli("run", "--good", repo.base, "--bad", rounds, *watch, "--json")
    assert (done.status, done.json["status"]) == (1, "rounding")
    assert cli("timeline", repo.base, rounds, *watch).status == 0
    for revision, status in ((rounds, 0), (fault, 1)):
        repo.git("checkout", "-q", revision)
        assert cli("check", "--good", repo.base, *watch).status == status


@pytest.mark.git
def test_a_library_without_a_hook_is_judged_by_its_logits_and_says_so(tmp_path, tiny_llama):
    fault = (
        "llama.cpp",
        "ggml_set_f32(KQ_scale, 1.0f/sqrtf(",
        "ggml_set_f32(KQ_scale, 2.0f/sqrtf(",
    )
    columns = "0.2.11", f"0.2.11+{patch_of('0.2.11', fault, tmp_path)}"
    with Lab(
        repo="pypi", watch="output", workloads="short", model=tiny_llama, lean=True, jobs=1
    ) as lab:
        result = compare(lab, columns, "a cat")
    assert result.differing == [0]
    for words in ("had no hook", "more than the allowance of", "They part at generated token"):
        assert words in " ".join(render(result).split())


def test_nan_is_a_behaviour(published, tmp_path):
    weights = llamas.random_weights()
    weights["output"][7, 0] = np.nan
    done = published(
        "compare", "b9222", "--json", model=llamas.write_llama(tmp_path / "m", weights)
    )
    assert done.json["columns"][0]["results"][0]["outcome"] == "nan"


def test_what_does_not_suit_the_model_is_refused(published):
    assert published("compare", "b9222", "--param", "n_cxt=9").refused(2, "is it n_ctx?")
    assert published("compare", "b9222", "--param", "n_predict=300").refused(2, "context of 256")
    vast = ("--param", "n_ctx=4000000")
    if os.name == "posix":
        done = published("compare", "b9222", *vast, shell='ulimit -d 2000000; exec "$@"')
        assert done.refused(3, "does not fit in this machine's memory")
    assert published("compare", "b9222", model="vocab:gpt-2").refused(2, "has no weights")


def test_a_lack_of_memory_is_this_machines_failure(tiny_llama, monkeypatch):
    with Lab(repo="conda-forge", watch="output", model=tiny_llama) as lab:
        lab.params = {"n_ctx": 512}
        monkeypatch.setattr("llama_bisect.oracles.output.running.available_memory", lambda: 1000)
        with pytest.raises(HostError, match="does not fit in this machine's memory"):
            compare(lab, "b9222", "a cat")


@pytest.mark.quick
@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--tolerance 0", "go with --watch output"),
        ("--param n_ctx=1", "go with --watch output"),
        ("--watch output --tolerance -1", "from 0 up"),
        ("--watch output --tolerance nan", "from 0 up"),
        ("--watch output --param n_predict=0", "n_predict takes"),
        ("--watch output --param n_ctx", "KEY=VALUE"),
        ("--watch output --expect 1,2", "expected ids cannot judge"),
        ("--watch output --reference gpt2", "cannot judge"),
        ("--watch output --exec true", "not both"),
        ("--workload long", "go with --watch output"),
        ("--watch output --workload longer", "no workload 'longer'"),
        ("--watch output --workload long", "only the workload short takes an input"),
        ("--watch output --param -ctx", "is it -ct"),
        ("--watch output --param -ub", "-ub needs a value"),
        ("--watch output --param --lora=missing.gguf", "cannot read"),
        ("--model random:", "random:ARCHITECTURE"),
        ("--model random:llama --watch vocab", "--watch output alone"),
        ("--good ./build", "no history"),
        ("--good a+fix.diff", "plain revisions"),
    ],
)
def test_senseless_options_are_refused(tiny_llama, words, cause):
    given = ("--model", tiny_llama, "--text", "-a")
    done = cli("run", "--good", "a", "--bad", "b", *given, *words.split())
    assert done.refused(2, cause)


@pytest.mark.quick
def test_python_is_refused_what_the_command_does_not_offer():
    with pytest.raises(InputError, match="choose from tokens"):
        Lab(watch="outputs")
    with Lab(watch="output") as lab, pytest.raises(InputError, match="use compare"):
        audit(lab, "a", against="b")


@pytest.mark.quick
def test_weights_are_linked_in_one_format_and_a_change_is_noticed(host, tmp_path, caplog):
    folder = models.write_json(tmp_path / "model", config={})
    with pytest.raises(InputError, match="has no weights"):
        open_weights(host, open_folder(host, folder))
    shards = ["model-1.safetensors", "model-2.safetensors", "model.safetensors.index.json"]
    for name in (*shards, "pytorch_model.bin", "consolidated.safetensors"):
        (folder / name).write_bytes(bytes(10**6))
    with caplog.at_level(logging.INFO):
        weights = open_weights(host, open_folder(host, folder))
    assert "3 MB" in caplog.text
    weights.link_into(scratch := host.cache.scratch())
    assert [(scratch / name).samefile(folder / name) for name in shards] == [True] * 3
    assert len(list(scratch.iterdir())) == 3
    shutil.copyfile(folder / "config.json", folder / shards[1])
    with pytest.raises(HostError, match="changed during the run"):
        weights.require_unchanged()
    (folder / shards[0]).write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(InputError, match="LFS pointer"):
        open_weights(host, open_folder(host, folder))
