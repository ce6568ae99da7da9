"""Workloads and random models, on real trees of two eras."""

import pytest

from llama_bisect import Lab, audit, check, compare, render, run, timeline, to_json
from llama_bisect.engine import bisection
from llama_bisect.oracles.output.making.maker import Maker
from support import faults
from support.repos import patch_of

pytestmark = pytest.mark.slow

# Only later libraries take a Gemma 2 of any size, and only earlier ones use Phi-3's window.
WITH_A_WINDOW = {faults.OLD: "phi3", faults.NEW: "gemma2"}


@pytest.fixture(scope="module", params=[faults.OLD, faults.NEW])
def planted(request, tmp_path_factory):
    repo = faults.planted(tmp_path_factory.mktemp("planted"), request.param, faults.WORKLOADS)
    repo.era = request.param
    return repo


@pytest.mark.parametrize("fault", faults.WORKLOADS)
def test_a_fault_is_found_with_no_option_but_the_model(planted, fault, monkeypatch):
    monkeypatch.setattr(bisection, "RUNS_AGAINST_LUCK", 1)
    architecture = {"window": WITH_A_WINDOW[planted.era], "recurrent": "mamba"}.get(fault, "llama")
    workload = fault if architecture == "llama" else "long"
    with Lab(repo=planted.path, model=f"random:{architecture}", lean=True) as lab:
        [change] = to_json(run(lab, "good", fault))["changes"]
    assert change["revision"] == planted.git("rev-parse", f"{fault}-fault")
    assert change["before"]["inference"]["agreement"] == "rounding"
    assert all(aspect.endswith(f" {workload})") for aspect in change["aspects"])


def test_a_token_too_many_is_found_with_or_without_a_good_revision(planted, monkeypatch):
    monkeypatch.setattr(bisection, "RUNS_AGAINST_LUCK", 1)
    planted.git("checkout", "-q", "reuse")
    with Lab(repo=planted.path, model="random:llama:Q8_0", lean=True) as lab:
        checked = check(lab, [], good="good")
        assert (checked.verdict, [it.workload for it in checked.cases]) == ("bad", ["reuse"])
        assert [finding.cause for finding in audit(lab, "reuse").findings] == ["llama reuse"]
        assert audit(lab, "rounds").findings == []
        lab.workloads = "reuse"
        culprit = run(lab, None, "reuse").culprit
    assert culprit.revision.id == planted.git("rev-parse", "reuse-fault")


def test_a_slot_that_is_restored_over_its_neighbour_is_found(tmp_path):
    old = "dst_offset = (kv_self.head + j * kv_self.size)"
    edit = "src/llama.cpp", old, old.replace("kv_self.head + ", "")
    faulty = f"{faults.OLD}+{patch_of(faults.OLD, edit, tmp_path)}"
    with Lab(repo="pypi", model="random:llama", lean=True) as lab:
        result = compare(lab, [faults.OLD, faulty], [])
        assert [result.cases[at].workload for at in result.differing] == ["restore"]
        assert [finding.cause for finding in audit(lab, faulty).findings] == ["llama restore"]


def test_a_real_fault_of_upstreams_is_found_with_no_model_at_hand():
    with Lab(repo="conda-forge", model="random:qwen2vl", workloads="short") as lab:
        culprit = run(lab, "b8646", "b9222").culprit
    assert culprit.after.summary.endswith("RMS_NORM: eps was 1e-05 and is 0")


@pytest.mark.parametrize(
    ("architecture", "workloads"),
    [("cogvlm", ["short", "parallel"]), ("arwkv7", ["parallel"]), ("rwkv7", [])],
)
def test_an_audit_finds_real_faults_of_upstreams(architecture, workloads):
    settings = {"model": f"random:{architecture}", "workloads": ["short", "parallel"]}
    with Lab(repo="conda-forge", **settings) as lab:
        assert [finding.case.workload for finding in audit(lab, "b9222").findings] == workloads


@pytest.mark.parametrize(
    ("architecture", "revisions"),
    [("smallthinker", ["b9222", "b6191"]), ("llama-embed", ["b7880", "b9222"])],
)
def test_neither_fusion_nor_a_key_that_an_old_library_ignores_is_blamed(architecture, revisions):
    with Lab(repo="conda-forge", model=f"random:{architecture}", workloads="short") as lab:
        assert compare(lab, revisions, []).differing == []


def test_a_timeline_goes_on_past_a_workload_or_a_model_that_does_not_run(monkeypatch):
    monkeypatch.setattr(Maker, "_architectures", lambda *_: ["bert", "granitemoe"])
    with Lab(repo="conda-forge", model="random:all", workloads=["short", "reuse"]) as lab:
        result = timeline(lab, "b8224", "b9222")
    assert [change.revision.id for change in result.changes] == ["b8606", "b9222"]
    assert "granitemoe short, granitemoe reuse" in render(result, "html")


def test_a_fault_in_one_architectures_file_lights_that_row_alone(tmp_path):
    patch = patch_of(faults.NEW, faults.IN_OLMOE, tmp_path)
    with Lab(repo="pypi", model="random:all", lean=True) as lab:
        result = compare(lab, [faults.NEW, f"{faults.NEW}+{patch}"], [])
    assert len({case.model.architecture for case in result.cases}) >= 100
    assert {result.cases[at].model.architecture for at in result.differing} == {"olmoe"}
