"""Workloads and random models, on real trees of two eras."""

import pytest

from llama_bisect import Lab, audit, check, compare, run, to_json
from llama_bisect.engine import bisection
from support import faults
from support.repos import patch_of

pytestmark = pytest.mark.slow

# For each fault, its model and the one workload that shows it.
CASES = {name: ("random:llama:Q8_0", name) for name in faults.WORKLOADS} | {
    "window": ("random:gemma2:Q8_0", "long"),
    "recurrent": ("random:mamba", "long"),
}


@pytest.fixture(scope="module", params=[faults.OLD, faults.NEW])
def planted(request, tmp_path_factory):
    return faults.planted(tmp_path_factory.mktemp("planted"), request.param, faults.WORKLOADS)


@pytest.mark.parametrize("fault", CASES)
def test_a_fault_is_found_with_no_option_but_the_model(planted, fault, monkeypatch):
    monkeypatch.setattr(bisection, "RUNS_AGAINST_LUCK", 1)
    model, workload = CASES[fault]
    with Lab(repo=planted.path, model=model, lean=True) as lab:
        [change] = to_json(run(lab, "good", fault))["changes"]
    print(change["aspects"], change["after"].get("inference") or change["after"])
    assert change["revision"] == planted.git("rev-parse", f"{fault}-fault")
    assert change["before"]["inference"]["agreement"] == "rounding"
    assert all(aspect.endswith(f" {workload})") for aspect in change["aspects"])


def test_a_token_too_many_is_found_with_or_without_a_good_revision(planted, smollm2):
    planted.git("checkout", "-q", "reuse")
    with Lab(repo=planted.path, watch="output", model=smollm2("Q8_0"), lean=True) as lab:
        checked = check(lab, [], good="good")
        assert (checked.verdict, [it.workload for it in checked.cases]) == ("bad", ["reuse"])
        assert [finding.cause for finding in audit(lab, "reuse").findings] == ["reuse"]
        assert audit(lab, "rounds").findings == []
        lab.workloads = "reuse"
        culprit = run(lab, None, "reuse").culprit
    assert culprit.revision.id == planted.git("rev-parse", "reuse-fault")


def test_a_fault_in_one_architectures_file_lights_that_row_alone(tmp_path):
    old = "1.0f/sqrtf(float(n_embd_head)), il);"
    patch = patch_of(faults.NEW, ("src/models/olmoe.cpp", old, f"1.01f * {old}"), tmp_path)
    with Lab(repo="pypi", model="random:all", lean=True) as lab:
        result = compare(lab, [faults.NEW, f"{faults.NEW}+{patch}"], [])
    print(result.stats, *result.notes, sep="\n")
    assert len({case.model.architecture for case in result.cases}) >= 100
    assert {result.cases[at].model.architecture for at in result.differing} == {"olmoe"}
