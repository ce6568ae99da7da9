"""`--watch output` on real trees, real builds and real models."""

import platform
import subprocess

import pytest

from llama_bisect import Lab, build, run, to_json
from llama_bisect.engine import bisection
from llama_bisect.oracles.output.logits import LOGITS
from support import faults
from support.command import SHORT_ON_CONDA, cli
from support.models import MINILM, SMOLLM2
from support.repos import Repo

pytestmark = pytest.mark.slow

PROMPT = "Once upon a time, in a land far away, there lived a young engineer who loved to"
KINDS = ["f16", "Q8_0", "Q4_K_M"]
ERAS = [faults.OLD, faults.NEW]
# For each fault: the layer of the first wrong tensor, its possible operations, and the path.
WHERE = {
    "rope": (0, ["ROPE"], "in a batch"),
    "one_layer": (15, ["SOFT_MAX", "FLASH_ATTN_EXT"], "in a batch"),
    "kv_cache": (0, ["MUL_MAT", "FLASH_ATTN_EXT"], "token by token"),  # which read the cache
}


@pytest.fixture(autouse=True)
def few_repeats(monkeypatch):
    monkeypatch.setattr(bisection, "RUNS_AGAINST_LUCK", 1)


@pytest.fixture(scope="module", params=ERAS)
def planted(request, tmp_path_factory):
    repo = faults.planted(tmp_path_factory.mktemp("planted"), request.param)
    repo.era = request.param
    return repo


def find(repo, fault, model):
    """Check that the fault's commit and hunk are named, and nothing else."""
    with Lab(repo=repo.path, watch="output", workloads="short", model=model, lean=True) as lab:
        result = to_json(run(lab, "good", fault, PROMPT, explain=True))
    print(result["message"], *result["path"], sep="\n")
    [change] = result["changes"]
    print(change["explanation"]["tensor"], change["after"]["inference"], result["stats"])
    assert change["revision"] == repo.git("rev-parse", f"{fault}-fault")
    assert change["build"] == "lean"
    [hunk] = change["explanation"]["hunks"]
    assert hunk["path"] == faults.FAULTS[fault](repo.era)[0]
    return change


@pytest.mark.parametrize("kind", KINDS)
def test_flash_attention_only_rounds_otherwise(kind, smollm2):
    with Lab(repo="conda-forge", watch="output", workloads="short", model=smollm2(kind)) as lab:
        assert run(lab, "b5649", "b9222", PROMPT).status == "rounding"
        lab.tolerance = 0
        assert run(lab, "b5649", "b9222", PROMPT).culprit.revision.id == "b6402"
        lab.params = {"flash_attn": False}
        assert run(lab, "b6191", "b6441", PROMPT).status == "no-change"


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("fault", WHERE)
def test_a_planted_fault_is_found_behind_a_change_of_rounding(planted, fault, kind, smollm2):
    change = find(planted, fault, smollm2(kind))
    assert change["before"]["inference"]["agreement"] == "rounding"
    tensor, (layer, operations, path) = change["explanation"]["tensor"], WHERE[fault]
    assert (tensor["layer"], tensor["path"]) == (layer, path)
    assert tensor["operation"] in operations
    after = change["after"]["inference"]
    assert (after["divergences"]["in a batch"] < after["allowance"]) == (fault == "kv_cache")


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the fault is in a kernel for AVX2")
def test_a_fault_in_one_quantised_kernel(planted, smollm2):
    kind, weights = ("Q4_K_M", "q4_K") if planted.era == faults.OLD else ("Q8_0", "q8_0")
    tensor = find(planted, "kernel", smollm2(kind))["explanation"]["tensor"]
    assert (tensor["operation"], tensor["source_types"][0]) == ("MUL_MAT", weights)
    with Lab(
        repo=planted.path, watch="output", workloads="short", model=smollm2("f16"), lean=True
    ) as lab:
        assert run(lab, "good", "kernel", PROMPT).status == "rounding"


def test_a_fault_in_pooling(planted, converted):
    tensor = find(planted, "pooling", converted(MINILM))["explanation"]["tensor"]
    assert (tensor["layer"], tensor["operation"]) == (None, "MUL_MAT")


@pytest.mark.parametrize(
    ("name", "params"), [(SMOLLM2, {"flash_attn": False, "type_k": "q8_0"}), (MINILM, {})]
)
def test_upstreams_program_shows_what_the_report_does(name, params, converted):
    settings = {"model": converted(name), "params": params, "tolerance": 0}
    with Lab(repo="conda-forge", watch="output", workloads="short", **settings) as lab:
        result = run(lab, "b6191", "b9222", "It's a \\n in\nthe")
        variables = build(lab, "b9222").environment()
    seen = result.endpoints[1].probe.results[0].get(LOGITS)
    printed = subprocess.run(
        result.upstream_command, shell=True, env=variables, capture_output=True, check=True
    ).stdout
    if name == MINILM:
        vector = [float(word) for word in printed.split(b":", 1)[1].split()[: len(seen.vector)]]
        assert vector == pytest.approx(seen.vector, abs=2e-3)
    else:
        generated = b"".join(step[0].piece for step in seen.steps).partition(b"<|im_end|>")[0]
        assert len(generated) > 20
        assert printed.startswith(b"It's a \\n in\nthe" + generated)


def test_a_fault_in_converting_weights(tmp_path, torch_python):
    repo = Repo(tmp_path / "llama.cpp", faults.OLD)
    script = "convert_hf_to_gguf.py"
    repo.commit("Comment", (script, None, "# The end.\n"))
    permute = "data_torch = LlamaModel.permute(data_torch, n_head, n_kv_head)"
    fault = repo.commit("Skip a copy", (script, permute, "pass"))
    repo.notes(2)
    settings = {"lean": True, "convert": SMOLLM2, "converter_python": torch_python}
    with Lab(repo=repo.path, watch="output", workloads="short", **settings) as lab:
        result = run(lab, repo.base, "master", PROMPT, explain=True)
    assert (result.culprit.revision.id, result.culprit.side) == (fault, "converter")
    assert result.culprit.before.get(LOGITS).agreement == "identical"
    tensor = result.culprit.explanation.departure.first
    assert (tensor.name, tensor.operation) == ("Kcur-0", "MUL_MAT")


@pytest.mark.parametrize("kind", KINDS)
def test_vulkan_only_rounds_otherwise(kind, smollm2, llvmpipe):
    settings = (*SHORT_ON_CONDA, "--model", smollm2(kind))
    for pair in (("b9222", "b9222@vulkan"), ("b9222@vulkan", "b9222")):
        done = cli(
            "compare", *pair, *settings, "--text", PROMPT, "--json", "--param", "n_predict=8"
        )
        assert done.json["columns"][1]["results"][0]["inference"]["agreement"] == "rounding"
