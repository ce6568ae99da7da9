"""Comparing operation by operation, on real trees, real builds and real models."""

import itertools
import platform
import random

import gguf
import pytest

from llama_bisect import Lab, compare, replay, run, to_json
from llama_bisect.engine import bisection
from llama_bisect.oracles.output.logits import LOGITS
from support import faults, llamas
from support.models import MINILM
from support.repos import patch_of

pytestmark = pytest.mark.slow

PROMPT = "Once upon a time, in a land far away, there lived a young engineer who loved to"
T5 = "google-t5/t5-small"
BUILDS = "5649 6191 6402 6441 6999 7126 7327 7423 7700 7880 8224 8606 8646 9222"
STATEMENTS = {
    "rope_base": "layer 0 and 29 more, ROPE: freq_base was 100000 and is 100100",
    "attention_scale": "layer 15, ATTENTION: scale was 0.125 and is 0.12625",
    "epsilon": "more, RMS_NORM: eps was 1e-05 and is 0.0001",
    "kernel_gain": "MUL_MAT on Q8_0: relative error 5e-3",
}
CASES = [(fault, kind) for fault in STATEMENTS for kind in ("f16", "Q8_0", "Q4_K_M")]
CASES.remove(("kernel_gain", "f16"))


@pytest.fixture(scope="module", params=[faults.OLD, faults.NEW])
def planted(request, tmp_path_factory):
    repo = faults.planted(tmp_path_factory.mktemp("planted"), request.param, faults.SMALL)
    repo.era = request.param
    return repo


@pytest.mark.parametrize(("fault", "kind"), CASES)
def test_a_small_fault_is_found_and_placed_behind_rounding(
    planted, fault, kind, smollm2, monkeypatch
):
    if fault == "kernel_gain" and platform.machine() != "x86_64":
        pytest.skip("the fault is in a kernel for AVX2")
    monkeypatch.setattr(bisection, "RUNS_AGAINST_LUCK", 1)
    with Lab(
        repo=planted.path, watch="output", workloads="short", model=smollm2(kind), lean=True
    ) as lab:
        [change] = to_json(run(lab, "good", fault, PROMPT))["changes"]
    before, after = (change[side]["inference"] for side in ("before", "after"))
    assert change["revision"] == planted.git("rev-parse", f"{fault}-fault")
    assert (before["agreement"], after["agreement"]) == ("rounding", "different")
    attention = "SOFT_MAX" if planted.era == faults.OLD else "FLASH_ATTN_EXT"
    for finding in after["operations"]["findings"]:
        assert STATEMENTS[fault].replace("ATTENTION", attention) in finding["statement"] or (
            fault == "epsilon" and list(finding["parameters"]) == ["eps"]
        )


def test_the_experts_weights_are_found_with_each_of_20_texts(planted, tmp_path):
    model = llamas.write_llama(tmp_path / "m", kind=gguf.GGMLQuantizationType.Q8_0, experts=8)
    rng = random.Random(1)
    texts = ["one", "two", *(" ".join(rng.sample(PROMPT.split(), 3)) for _ in range(18))]
    with Lab(
        repo=planted.path, watch="output", workloads="short", model=model, lean=True, jobs=1
    ) as lab:
        columns = compare(lab, ["good", "rounds", "experts"], texts).columns
    assert "different" not in [seen.get(LOGITS).agreement for seen in columns[1].probe.results]
    for seen in columns[2].probe.results:
        assert seen.summary.startswith("layer 0 and 2 more, SCALE: relative error 1e-2")


def test_the_experts_weights_of_a_qwen3moe_are_found_with_any_text(tmp_path):
    patched = f"{faults.NEW}+{patch_of(faults.NEW, faults.experts(faults.NEW), tmp_path)}"
    with Lab(repo="pypi", model="random:qwen3moe", workloads="short", lean=True) as lab:
        result = compare(lab, [faults.NEW, patched], ["one", "two"])
    assert result.differing == [0, 1]
    for seen in result.columns[1].probe.results:
        assert "SCALE: relative error 1e-2" in seen.summary


def test_a_kernels_fault_is_replayed_on_both_sides(smollm2, tmp_path, monkeypatch):
    monkeypatch.setattr(bisection, "RUNS_AGAINST_LUCK", 1)
    repo = faults.planted(tmp_path, faults.OLD, ["kernel_gain"])
    with Lab(
        repo=repo.path, watch="output", workloads="short", model=smollm2("Q8_0"), lean=True
    ) as lab:
        result = run(lab, "good", "kernel_gain", PROMPT, explain=True, budget=0)
    with Lab(repo=repo.path) as lab:
        saved = result.culprit.explanation.departure.saved
        replayed = replay(lab, saved, ["rounds", "kernel_gain"]).revisions
    assert [each.like for each in replayed] == ["before", "after"]
    assert saved.stat().st_size < 1 << 20


@pytest.mark.parametrize("params", [{}, {"type_k": "q8_0", "type_v": "q8_0", "flash_attn": True}])
@pytest.mark.parametrize("kind", ["f16", "Q8_0", "Q4_K_M"])
def test_no_pair_of_published_builds_raises_an_alarm(smollm2, kind, params):
    builds, alarms = [f"b{number}" for number in BUILDS.split()], []
    with Lab(
        repo="conda-forge", watch="output", workloads="short", model=smollm2(kind), params=params
    ) as lab:
        columns = compare(lab, builds, PROMPT).columns
        # Builds that give the same bits stand for each other.
        kinds = {it.probe.results[0].get(LOGITS).numbers: it.name for it in columns}
        print(list(kinds.values()))
        for pair in itertools.permutations(kinds.values(), 2):
            columns.append(compare(lab, pair, PROMPT).columns[1])
    for column in columns:
        inference = column.probe.results[0].get(LOGITS)
        alarms += [(column.name, inference.summary)] * (inference.agreement == "different")
        assert inference.operations
    assert alarms == []


@pytest.mark.parametrize("name", [MINILM, T5])
def test_an_embedding_model_and_an_encoder_with_a_decoder(name, converted, tmp_path):
    settings = {
        "repo": "conda-forge",
        "watch": "output",
        "workloads": "short",
        "model": converted(name),
    }
    with Lab(**settings) as lab:
        text = "translate English to German: The house is wonderful."
        inference = compare(lab, ["b5649", "b9222"], text).columns[1].probe.results[0].get(LOGITS)
    assert (inference.agreement, inference.operations.compared > 100) == ("rounding", True)
    if name == T5:
        generated = b"".join(step[0].piece for step in inference.steps)
        assert generated.strip().startswith(b"Das Haus ist wunderbar.")
