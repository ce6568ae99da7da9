"""Workloads, random models, flags and folders, on published libraries."""

import os
import shutil
from pathlib import Path

import pytest
from hypothesis import given, strategies as st

from llama_bindings import UnsupportedError
from llama_bisect import InputError, Lab, build, compare
from llama_bisect.inputs.flags import as_flags, parse_params
from llama_bisect.inputs.gguf_metadata import read_weights
from llama_bisect.oracles import WORKLOADS
from llama_bisect.oracles.output import planning, workloads
from llama_bisect.oracles.output.placement import fit
from llama_bisect.oracles.output.steps import Batch, Copy, Truncate, histories
from llama_build.own_builds import open_folder
from support import llamas
from support.command import cli
from support.repos import Repo

CONDA = ("--repo", "conda-forge", "-j1", "--json")


def agreements(done):
    results = done.json["columns"][-1]["results"]
    return [it["inference"]["agreement"] if "inference" in it else it["outcome"] for it in results]


def test_all_workloads_run_unasked_across_a_year_of_rewritten_caches(tmp_path):
    report = tmp_path / "grid.html"
    done = cli("compare", "b5649", "b9222", *CONDA, "--model", "random:gemma2", "--report", report)
    assert [case["workload"] for case in done.json["cases"]] == list(WORKLOADS)
    assert (agreements(done), done.json["differing"]) == (["rounding"] * 6, [])
    for result in done.json["columns"][1]["results"]:
        assert result["inference"]["operations"]["compared"] > 100
    assert report.read_text().count(">rounding</td>") == 6


def test_a_long_sum_in_half_precision_is_rounding_and_its_cost_is_told_first(monkeypatch, caplog):
    monkeypatch.setattr(planning, "_WORTH_TELLING", 0)
    with Lab(repo="conda-forge", model="random:llama", workloads="short", jobs=1) as lab:
        lab.model, lab.watch = compare(lab, "b9222", []).cases[0].model.path, "output"
        lab.workloads = ["short", "long"]
        for order in ("off", "on"), ("on", "off"):
            assert compare(lab, [f"b9222 -fa {it}" for it in order], []).differing == []
    assert "The workloads long will take about " in caplog.text


@pytest.mark.parametrize(
    ("architecture", "workload", "newer", "note"),
    [
        pytest.param("deepseek2", "long", "b9222", "", id="another order of dimensions"),
        pytest.param("mamba", "parallel", "b9222", "in different orders", id="of sequences"),
        pytest.param("dbrx", "long", "b7700", "", id="a flipped choice of experts"),
        pytest.param("nomic-bert", "long", "b7700", "", id="an error that all tokens share"),
    ],
)
def test_a_harmless_change_is_no_fault(architecture, workload, newer, note):
    words = "--model", f"random:{architecture}", "--workload", workload
    done = cli("compare", "b5649", newer, *CONDA, *words)
    assert (agreements(done), done.json["differing"]) == (["rounding"], [])
    assert [note in it for it in done.json["notes"]] == [True] * bool(note)


@pytest.mark.parametrize(
    ("columns", "workloads"),
    [
        (("b9222", "b9222 -ctv q8_0"), "long"),
        (("b7700 -ctk q4_0", "b9222 --cache_type_k q4_0"), "short,shift"),
    ],
)
def test_a_quantised_or_rotated_cache_is_rounding(columns, workloads):
    done = cli("compare", *columns, *CONDA, "--model", "random:llama", "--workload", workloads)
    assert (set(agreements(done)), done.json["differing"]) == ({"rounding"}, [])


def test_a_column_has_its_own_flags_and_its_cell_leads_to_the_operation(tiny_llama, tmp_path):
    lora, _ = llamas.write_lora(tmp_path / "a LoRA.gguf")
    columns = "b9222", "b9222 --rope-freq-base 10010 -fa off"
    words = "--workload", "reuse,shift", "--param", f"--lora={lora}", "--watch", "output"
    report = tmp_path / "grid.html"
    done = cli("compare", *columns, *CONDA, "--model", tiny_llama, *words, "--report", report)
    assert done.json["differing"] == [0, 1]
    page = report.read_text()
    assert page.count('<a href="#case-1">ROPE</a>') == 2
    assert "freq_base was 10000 and is 10010" in page.partition('id="case-1"')[2]


def test_an_audit_needs_no_other_revision_and_lists_what_it_cannot_check():
    words = "--model", "random:mamba", "--workload", "long,reuse,shift,restore"
    done = cli("audit", "b9222", *CONDA, *words, "--param", "-c 256")
    assert (done.status, done.json["cases"], done.json["findings"]) == (0, 3, [])
    scope, left_out, shortened = done.json["notes"]
    assert "in the workloads long, reuse, restore;" in scope
    assert "only 256 ids" in shortened
    assert left_out.startswith("not watched: mamba shift (")


def test_a_diffusion_model_is_not_blamed_for_keeping_no_cache():
    done = cli("audit", "b9222", *CONDA, "--model", "random:llada")
    assert done.refused(2, "the model keeps no cache")


def test_a_workload_that_cannot_run_is_never_good():
    ends = "--good", "b8646", "--bad", "b9222", "--model", "random:bert", "--workload"
    assert cli("run", *ends, "reuse", *CONDA).json["status"] == "untestable"
    done = cli("run", *ends, "parallel,reuse", *CONDA)
    assert done.json["status"] in ("no-change", "rounding")
    assert "in the workload parallel;" in done.json["notes"][0]
    assert "not watched: bert reuse (an embedding model keeps no cache)" in done.json["notes"]


def test_a_random_model_has_its_type_and_a_wrong_name_is_refused():
    with Lab(repo="conda-forge", model="random:qwen3moe:Q4_K", workloads="short") as lab:
        [case] = compare(lab, "b9222", []).cases
        weights = read_weights(case.model.path)
        assert weights["blk.1.ffn_up_exps.weight"].size == 4 * 256 * 144
        lab.model = "random:llama:Q9"
        with pytest.raises(InputError, match=r"no type Q9: choose from .*Q8_0"):
            compare(lab, "b9222", [])
        lab.model = "random:qwen3-moe"
        with pytest.raises(InputError, match="is it qwen3moe"):
            compare(lab, "b9222", [])


def listing(folder):
    return {path: path.lstat().st_mtime_ns for path in folder.rglob("*")}


@pytest.mark.skipif(os.name == "nt", reason="it needs conda-forge")
def test_folders_are_revisions_with_no_repository(tiny_llama, tmp_path):
    with Lab(repo="conda-forge") as lab:
        for name, revision in (("old", "b5649"), ("new", "b7700")):
            (tmp_path / name).symlink_to(build(lab, revision).prefix)
    before = listing(tmp_path / "old")
    words = "--watch", "output", "--workload", "restore", "--model", tiny_llama, "-j1", "--json"
    done = cli("compare", tmp_path / "old", tmp_path / "new", *words)
    assert agreements(done) == ["rounding"]
    assert [it["build"] for it in done.json["columns"]] == ["own", "own"]
    assert listing(tmp_path / "old") == before
    assert cli("compare", tmp_path, *words).refused(2, "has no libllama")


@pytest.mark.git
def test_a_cmake_build_gets_the_header_that_it_was_built_from(host, tmp_path):
    repo, tree = Repo(tmp_path / "llama.cpp"), tmp_path / "build"
    (repo.path / "include").mkdir(exist_ok=True)
    built_from = repo.commit("One", ("include/llama.h", None, "one"))
    (tree / "bin").mkdir(parents=True)
    (tree / "CMakeCache.txt").write_text(f"llama.cpp_SOURCE_DIR:STATIC={repo.path}\n")
    (tree / "llama-config.cmake").write_text(f"set(LLAMA_BUILD_COMMIT {built_from[:9]})\n")
    with Lab(repo="conda-forge") as lab:
        library = Path(shutil.copy(build(lab, "b9222").library, tree / "bin"))

    def header(*in_order_of_age):
        for age, path in enumerate(in_order_of_age):
            os.utime(path, (age, age))
        return (open_folder(host, str(tree), None, ()).prefix / "include/llama.h").read_text()

    source, configured = repo.path / "include/llama.h", tree / "llama-config.cmake"
    source.write_text("edited")
    assert header(configured, source, library) == "edited"
    repo.commit("Two")
    assert header(configured, library, source).endswith("one")
    assert header(source, configured, library).endswith("one")
    assert header(configured, source, library) == "edited"
    configured.write_text("")
    with pytest.raises(InputError, match="has changed since"):
        header(library, source)


@pytest.mark.quick
def test_flags_as_reporters_write_them():
    line = "-fa -ctk q8_0 -ngl all -nkvo -ts 3,1 -ot 'a b=CPU' --n-cpu-moe 2 -dev CUDA0 -sm row"
    params = parse_params([line, "-ub=64", "ctv=q4_0", "--lora-scaled=C:/a b.gguf:0.5", "n_ctx=9"])
    experts = r"blk\.(0|1)\.ffn_(up|down|gate|gate_up)_(ch|)exps=CPU"
    assert params == {
        "flash_attn": True,
        "type_k": "q8_0",
        "n_gpu_layers": 999,
        "offload_kqv": False,
        "tensor_split": "3,1",
        "tensor_buft_overrides": f"a b=CPU,{experts}",
        "devices": "CUDA0",
        "split_mode": "row",
        "n_ubatch": 64,
        "type_v": "q4_0",
        "lora": "C:/a b.gguf",
        "lora_scale": 0.5,
        "n_ctx": 9,
    }
    assert as_flags(params)[:7] == ["-fa", "on", "-ctk", "q8_0", "-ngl", "999", "-nkvo"]
    assert parse_params(["--rope_scale 2"]) == {"rope_freq_scale": 0.5}
    with pytest.raises(InputError, match="leave -np out"):
        parse_params(["-np 5"])
    assert parse_params(["-fa auto -ngl -1"]) == {"n_gpu_layers": -1}


@pytest.mark.quick
@given(st.integers(0, 60), st.integers(1, 2), st.sampled_from([0, 1 << 30]))
def test_a_placement_fits_and_moves_experts_before_layers(gigabytes, devices, experts):
    sizes = {f"blk.{at}.attn_q.weight": 200 << 20 for at in range(32)}
    sizes |= {f"blk.{at}.ffn_up_exps.weight": experts for at in range(32) if experts}
    placed = fit(sizes, [(gigabytes + 4) << 30] * devices)
    moved = placed.get("tensor_buft_overrides", "").partition(")")[0]
    layers, moved_layers = min(32, placed["n_gpu_layers"]), moved.count("|") + bool(moved)
    used, room = (
        layers * (200 << 20) + (32 - moved_layers) * experts,
        devices * (gigabytes + 2 << 30),
    )
    assert used <= room
    assert used == sum(sizes.values()) or room - used < max(sizes.values())
    assert layers == 32 or moved_layers == 32 * bool(experts)


@pytest.mark.quick
@given(st.lists(st.integers(1, 40), min_size=1, max_size=3), st.integers(3, 50))
def test_a_batch_is_cut_into_graphs_without_loss(lengths, size):
    batch = Batch({at: tuple(range(length)) for at, length in enumerate(lengths)})
    graphs = list(batch.in_graphs(size))
    for sequence, ids in batch.ids.items():
        assert sum((graph.get(sequence, ()) for graph in graphs), ()) == ids
    for graph in graphs:
        [length] = set(map(len, graph.values()))
        assert length * len(graph) <= size


@pytest.mark.quick
def test_each_output_has_the_ids_that_give_it_afresh():
    steps = [Batch({0: (1, 2, 3)}, 1), Truncate(1), Copy(1), Batch({0: (4,), 1: (5, 6)}, 2)]
    assert histories(steps) == [(1, 2, 3), (1, 4), (1, 5), (1, 5, 6)]
    with pytest.raises(UnsupportedError):
        histories(workloads.steps_of("shift", [1], 96, True))
    assert ("short", *workloads.WORKLOADS) == WORKLOADS
