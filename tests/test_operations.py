"""Comparing operation by operation: tiny models on published libraries.

A fault is made by giving one side another setting or other weights, which needs no compiler.
"""

import json
from dataclasses import replace

import gguf
import numpy as np
import pytest
from hypothesis import given, strategies as st

import llama_bisect
from llama_bindings.operation import Operand, Operation
from llama_bisect import Lab
from llama_bisect.commands.subjects import Subject
from llama_bisect.commands.work import Work
from llama_bisect.oracles.output.logits import LOGITS
from llama_bisect.oracles.output.operations.bounds import HALF
from llama_bisect.oracles.output.operations.findings import Operations
from llama_bisect.oracles.output.operations.precision import Residuals, relative_error, sample
from llama_bisect.oracles.output.operations.recording import Recording
from llama_bisect.oracles.output.oracle import RUN
from support import llamas
from support.apart import apart
from support.command import cli

Q8_0 = gguf.GGMLQuantizationType.Q8_0
OLD, NEW = "b5649", "b9222"  # flash attention and fused gates came between them


class Sides:
    """Each side has its own settings."""

    def __init__(self, folder):
        self._folder, self._labs = folder, []

    def model(self, scaled=(), by=1.0, experts=0):
        weights = llamas.random_weights(experts)
        weights |= {
            name: values * np.float32(by) for name, values in weights.items() if name in scaled
        }
        path = self._folder / f"{len(list(self._folder.iterdir()))}.gguf"
        return llamas.write_llama(path, weights, Q8_0, experts, heads=1)  # or no cache is rotated

    def observe(self, revision, model, baseline=None, text="a cat", until=None, **settings):
        lab = Lab(
            repo="conda-forge", watch="output", workloads="short", model=model, jobs=1, **settings
        )
        self._labs.append(lab)
        work = Work(lab.resources)
        job = Subject.parse(lab, revision).job(work.cases(text))
        job = replace(job, baselines={job.cases[0]: baseline} if baseline else {}, until=until)
        observer = work.without_search([job])
        self.oracle = observer.oracle_of(job.cases[0])
        return observer.observe(job).results[0]

    def recording(self, seen):
        index, _ = self.oracle.runs.record(seen.get(RUN)).files
        return Recording(index, None)

    def close(self):
        for lab in self._labs:
            lab.close()


@pytest.fixture
def sides(tmp_path):
    sides = Sides(tmp_path)
    yield sides
    sides.close()


def statements(seen):
    return [finding.statement() for finding in seen.get(LOGITS).operations.distinct]


def test_a_changed_parameter_is_stated_and_hides_no_other(sides):
    model = sides.model()
    faults = {
        "params": {"rope_freq_base": 10_010.0},
        "overrides": {"llama.attention.layer_norm_rms_epsilon": 1e-4},
    }
    seen = sides.observe(NEW, model, sides.observe(OLD, model), **faults)
    assert sorted(statements(seen)) == [
        "layer 0 and 2 more, RMS_NORM: eps was 1e-05 and is 0.0001",
        "layer 0 and 2 more, ROPE: freq_base was 10000 and is 10010",
    ]
    assert seen.get(LOGITS).agreement == "different"


def test_a_short_probe_stops_after_the_block_of_the_clue_and_sees_the_fault_there(sides):
    model, faulty = sides.model(), sides.model(["blk.0.attn_v", "blk.2.ffn_up"], 1.2)
    baseline = sides.observe(OLD, model)
    whole = sides.observe(NEW, sides.model(["blk.0.attn_v"], 1.2), baseline)
    clue = sides.oracle.clue(LOGITS, baseline, whole)
    assert clue.place == "MUL_MAT of Vcur-0"
    assert clue.files[0].match("ggml/src/ggml-cpu/arch/x86/quants.c")
    short = sides.observe(NEW, faulty, baseline, until=clue.until).get(clue.aspect)
    assert [it.statement() for it in short.findings] == [
        "layer 0, MUL_MAT on Q8_0: relative error 0.2"
    ]
    assert 0 < short.compared < whole.get(clue.aspect).compared / 10
    assert not sides.observe(NEW, model, baseline, until=clue.until).get(clue.aspect).findings

    [found] = whole.get(clue.aspect).findings
    twice = Operations((replace(found, index=900, twin=900, effect=1), found))
    again = replace(whole, values={**whole.values, clue.aspect: twice})
    assert sides.oracle.clue(LOGITS, baseline, again).until == clue.until

    other_base = sides.observe(NEW, model, baseline, params={"rope_freq_base": 10_010.0})
    assert sides.oracle.clue(LOGITS, baseline, other_base).files[0].match("src/models/llama.cpp")
    assert sides.oracle.clue(LOGITS, baseline, sides.observe(NEW, model, baseline)) is None


@pytest.mark.parametrize(
    ("old", "new", "params"),
    [(OLD, NEW, {}), (NEW, OLD, {"type_k": "q8_0", "type_v": "q8_0", "flash_attn": True})],
)
def test_fusing_splitting_and_rotating_a_cache_are_no_fault(sides, old, new, params):
    model = sides.model(experts=llamas.EXPERTS)
    seen = sides.observe(new, model, sides.observe(old, model, params=params), params=params)
    inference = seen.get(LOGITS)
    assert (inference.agreement, statements(seen)) == ("rounding", [])
    assert inference.operations.compared > 200


def test_the_last_layers_attention_is_a_block_of_its_own(sides):
    nodes = sides.recording(sides.observe(NEW, sides.model())).nodes_of(0)
    assert [node.layer for node in nodes if node.ends_a_block] == [0, 0, 1, 1, 2, 2]


@pytest.mark.parametrize("text", ["one", "two"])
def test_a_small_fault_in_the_experts_is_found_with_any_text(sides, text):
    baseline = sides.observe(NEW, sides.model(experts=llamas.EXPERTS), text=text)
    faulty = sides.model(["blk.1.ffn_down_exps"], 1.01, llamas.EXPERTS)
    seen = sides.observe(NEW, faulty, baseline, text=text)
    assert statements(seen) == ["layer 1, MUL_MAT_ID on Q8_0: relative error 1e-2"]
    assert seen.get(LOGITS).is_within_the_allowance


def test_a_prompt_of_several_batches_keeps_only_some_tokens_of_each(sides):
    model, text = sides.model(), " ".join("abcdefghijklmnopqrstuvwxyz" * 11)
    settings = {"text": text, "params": {"n_ctx": 1024, "n_predict": 4}}
    baseline = sides.observe(OLD, model, **settings)
    assert len(baseline.ids) > 512
    assert statements(sides.observe(NEW, model, baseline, **settings)) == []
    faulty = sides.model(["blk.2.ffn_up"], 1.005)
    assert statements(sides.observe(NEW, faulty, baseline, **settings)) == [
        "layer 2, MUL_MAT on Q8_0: relative error 5e-3"
    ]


def test_the_saved_operation_is_replayed_with_no_model(sides, tmp_path):
    before = sides.observe(NEW, sides.model())
    after = sides.observe(NEW, sides.model(["blk.1.attn_v"], 1.2), before)
    departure = sides.oracle.departure(before, after)
    assert departure.statement == "layer 1, MUL_MAT on Q8_0: relative error 0.2"
    assert [layer.error > 0 for layer in departure.layers] == [False, True, False]
    done = cli("replay", departure.saved, OLD, NEW, "--repo", "conda-forge", "--json")
    assert (done.status, done.json["finding"]) == (1, departure.statement)
    assert [each["like"] for each in done.json["revisions"]] == ["after", "after"]
    assert done.json["revisions"][1]["after"] < 0.01

    with np.load(departure.saved) as arrays:
        saved = dict(arrays)
    np.savez(tmp_path / "swapped", **saved | {"before": saved["after"], "after": saved["before"]})
    done = cli("replay", tmp_path / "swapped.npz", NEW, "--repo", "conda-forge")
    assert (done.status, "as before the commit" in done.out) == (0, True)
    about = json.dumps(json.loads(str(saved["about"])) | {"operation": "FUTURE"})
    np.savez(tmp_path / "future", **saved | {"about": about})
    assert (
        "has no operation FUTURE"
        in cli("replay", tmp_path / "future.npz", NEW, "--repo", "conda-forge").out
    )
    (tmp_path / "cut.npz").write_bytes(departure.saved.read_bytes()[:-100])
    done = cli("replay", tmp_path / "cut.npz", NEW, "--repo", "conda-forge")
    assert done.refused(2, "it is no operation that --explain saved")


def attention_with(precision_at, number, library):
    """Each key gets the same weight, so the result is the values' mean."""

    def operand(array, kind):
        return Operand(kind, array.shape, array.strides, array.tobytes())

    query, values = np.zeros((1, 1, 1, 32), np.float32), np.ones((1, 1, 256, 32), np.float16)
    values[0, 0, :128] = 3
    parameters = np.zeros(4, np.int32)
    parameters[0], parameters[precision_at] = np.float32(0.5).view(np.int32), number
    sources = operand(query, "f32"), operand(values, "f16"), operand(values, "f16")
    attention = Operation("FLASH_ATTN_EXT", parameters.tobytes(), sources, operand(query, "f32"))
    return attention.compute(library)


@pytest.mark.parametrize(("precision_at", "number"), [(2, 1), (3, 1), (3, 10)])
def test_an_operation_keeps_its_precision_in_another_era(precision_at, number):
    with Lab(repo="conda-forge") as lab:
        library = llama_bisect.build(lab, NEW).library
    assert apart(attention_with, precision_at, number, library) == pytest.approx(2, abs=0.01)


def logits_and_a_tensor(path):
    seen = []
    hooks = {
        "hook": lambda it: seen.append(it.read()),
        "hook_filter": lambda it: it.name == "result_norm",
    }
    with llama_bisect.model(
        path, NEW, repo="conda-forge", params={"n_threads": 1}, **hooks
    ) as model:
        return model.evaluate([1, 260, 270]), seen[0].squeeze()


def test_one_call_gives_a_revisions_logits_and_tensors(tiny_llama):
    logits, hidden = apart(logits_and_a_tensor, tiny_llama)
    assert logits == pytest.approx(llamas.logits([1, 260, 270]), abs=0.02)
    assert hidden == pytest.approx(llamas.hidden_states([1, 260, 270]), abs=0.02)


@pytest.mark.quick
@given(st.integers(0, 999), st.sampled_from([3e-3, 1e-2, 3e-2]))
def test_a_kernel_that_rounds_otherwise_has_no_fault_and_one_that_adds_an_error_has(seed, size):
    exact, one, other, added = np.random.default_rng(seed).normal(size=(4, 400, 96))
    old = exact + size * one

    def has_a_fault(new):
        return Residuals.of(old, new, sample(exact)).has_a_fault(HALF)

    assert not any(map(has_a_fault, (exact, exact + size * other, exact + 1.5 * size * other)))
    assert all(
        map(has_a_fault, (old * 1.005, old + size / 2 * added, (exact + size * other) * 1.005))
    )


@pytest.mark.quick
def test_each_token_is_held_against_its_own_size():
    old = np.array([[1e4, -np.inf, 0], [3, 4, 0]], np.float32)
    assert relative_error(old, old.copy(), 2) == 0
    new = old + np.array([[0, 0, 0], [0, 0, 0.5]], np.float32)
    assert relative_error(old, new, 2) == pytest.approx(0.1 / 2**0.5)
    new[0, 0] = np.nan
    assert relative_error(old, new, 2) == np.inf


@pytest.mark.quick
def test_products_that_are_all_zero_have_no_fault():
    zeros = np.zeros((4, 8), np.float32)
    assert not Residuals.of(zeros, zeros + 1e-9, sample(zeros)).has_a_fault(HALF)
