"""The bindings' `Model`, held against a textbook Llama."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from llama_bindings import (
    ClosedError,
    LoadError,
    Model,
    ParameterError,
    TokenRangeError,
    UnsupportedError,
)
from llama_bisect import Lab, build
from llama_build import Level
from support import labs, llamas
from support.apart import apart

IDS = [1, 260, 270, 5, 100, 285, 261, 40, 262]
SMALL = {"n_ctx": 256, "n_threads": 1, "n_threads_batch": 1, "n_gpu_layers": 0}
LATER_ERAS = "0.2.12 0.2.20 0.2.38 0.2.56 0.2.64 0.2.90 0.3.2 0.3.7 0.3.9 0.3.16 0.3.38"


def compiled(version):
    with Lab(repo="pypi") as lab:
        return labs.library_of(lab, version, Level.LEAN, inference=True)


@pytest.fixture(scope="module")
def newest():
    with Lab(repo="conda-forge") as lab:
        return build(lab, "b9222").library


def evaluate_in_every_way(model_path, library):
    expected = pytest.approx(llamas.logits(IDS), abs=0.02)
    with Model(model_path, library, params={**SMALL, "n_batch": 4}) as model:
        assert model.evaluate(IDS) == expected
        model.reset()
        assert np.vstack([model.evaluate([token]) for token in IDS]) == expected
        model.reset()
        assert model.evaluate(IDS[:3], last=0).shape == (0, len(llamas.TOKENS))
        assert model.evaluate(IDS[3:], last=3) == pytest.approx(llamas.logits(IDS)[-3:], abs=0.02)
    with Model(model_path, library, params={**SMALL, "embeddings": True}) as model:
        last = np.atleast_2d(model.embed(IDS))[-1]
        assert last == pytest.approx(llamas.hidden_states(IDS)[-1], abs=0.02)


def load_in_each_spelling(model_path, library):
    for params in (
        {"use_mmap": False},
        {"use_mlock": True},
        {"load_mode": "mmap+mlock"},
        {"load_mode": "none"},
    ):
        with Model(model_path, library, params=SMALL | params) as model:
            is_mapped = model_path.name in Path("/proc/self/maps").read_text()
            assert is_mapped == ("mlock" in str(params))
            assert model.evaluate(IDS) == pytest.approx(llamas.logits(IDS), abs=0.02)


def test_the_ways_to_load_span_their_renaming(tiny_llama, newest):
    for library in (newest, compiled("0.3.38")):
        apart(load_in_each_spelling, tiny_llama, library)


def test_a_library_without_llama_decode_runs_by_llama_process(tiny_llama, tmp_path):
    """Upstream has deprecated it, so it is taken out of a copy of the newest tree's header."""
    library = compiled("0.3.38")
    shutil.copytree(library.parent.parent, tmp_path / "build", symlinks=True)
    header = tmp_path / "build/include/llama.h"
    text, count = re.subn(r" llama_(de|en)code\(\n", r" gone_\1(\n", header.read_text())
    assert count == 2
    header.write_text(text)
    for job in (evaluate_in_every_way, edit_sequences):
        apart(job, tiny_llama, tmp_path / "build/lib" / library.name)


def edit_sequences(model_path, library, can_save=True):
    def textbook(ids, count):
        return pytest.approx(llamas.logits(ids)[-count:], abs=0.02)

    with Model(model_path, library, params={**SMALL, "n_ctx": 768}, sequences=3) as model:
        rows = model.evaluate_batch({0: IDS, 1: IDS[4:], 2: IDS[7:]}, last=3)
        assert list(rows.values()) == [textbook(IDS[start:], 3) for start in (0, 4, 7)]
        model.truncate(4)
        assert model.evaluate([9, 8]) == textbook([*IDS[:4], 9, 8], 2)
        model.copy(0, 1)
        assert model.evaluate([7], sequence=1) == textbook([*IDS[:4], 9, 8, 7], 1)
        assert model.positions == (6, 7, 2)
        if can_save:
            state = model.save()
            model.reset()
            model.restore(state)
        else:
            with pytest.raises(UnsupportedError, match="llama_state_get_size"):
                model.save()
        assert model.evaluate([7], sequence=2) == textbook([*IDS[7:], 7], 1)
    with Model(model_path, library, params=SMALL) as model:
        model.evaluate(IDS)
        model.shift(2, 3)
        assert model.position == 6
        assert model.evaluate([7])[0] == pytest.approx(llamas.after_a_shift(IDS, 2, 3, 7), abs=0.02)


def see_tensors(model_path, library):
    seen = {}

    def keep(tensor):
        seen[tensor.name] = tensor, tensor.read()

    with Model(model_path, library, params=SMALL, hook=keep) as model:
        logits = model.evaluate(IDS)
    tensor, values = seen["result_output"]
    assert (tensor.operation, tensor.source_types) == ("MUL_MAT", ("f32", "f32"))
    assert np.array_equal(values.squeeze(), logits)
    with pytest.raises(ClosedError):
        tensor.read()

    hooks = {
        "hook": lambda t: t.write(2 * t.read()),
        "hook_filter": lambda t: t.name == "result_norm",
    }
    with Model(model_path, library, params=SMALL, **hooks) as model:
        assert model.evaluate(IDS) == pytest.approx(2 * logits, abs=0.02)
    model = Model(model_path, library, params=SMALL, hook=lambda _: 1 / 0)
    with model, pytest.raises(ZeroDivisionError):
        model.evaluate(IDS)


@pytest.mark.parametrize(
    "version",
    [
        "0.2.11",
        *(pytest.param(v, marks=pytest.mark.slow) for v in LATER_ERAS.split()),
    ],
)
def test_every_era_computes_a_llama(version, tiny_llama):
    library = compiled(version)
    apart(evaluate_in_every_way, tiny_llama, library)
    can_save = version not in ("0.2.11", "0.2.12", "0.2.20", "0.2.38", "0.2.56")
    apart(edit_sequences, tiny_llama, library, can_save)
    if version in ("0.2.11", "0.2.12", "0.2.20"):
        with pytest.raises(UnsupportedError, match="no hook"):
            apart(see_tensors, tiny_llama, library)
    else:
        apart(see_tensors, tiny_llama, library)


def test_a_published_library_computes_a_llama(newest, tiny_llama):
    apart(evaluate_in_every_way, tiny_llama, newest)
    apart(edit_sequences, tiny_llama, newest)
    apart(see_tensors, tiny_llama, newest)


def beyond_a_small_context(model_path, library):
    with Model(model_path, library, params={**SMALL, "n_ctx": 64}) as model:
        return model.evaluate([260] * 65, last=1)


def test_a_batch_that_llama_cpp_has_cut_to_the_context_is_split(newest, tiny_llama):
    logits = apart(beyond_a_small_context, tiny_llama, newest)
    assert logits == pytest.approx(llamas.logits([260] * 65)[-1:], abs=0.02)


def with_a_lora(model_path, library, lora):
    with Model(model_path, library, params={**SMALL, "lora": lora, "lora_scale": 0.5}) as model:
        model.evaluate([1])
        model.reset()
        return model.evaluate(IDS)


def test_a_lora_is_added_to_the_weights(newest, tiny_llama, tmp_path):
    lora, added = llamas.write_lora(tmp_path / "lora.gguf")
    expected = llamas.hidden_states(IDS) @ (llamas.random_weights()["output"] + 0.5 * added).T
    assert apart(with_a_lora, tiny_llama, newest, str(lora)) == pytest.approx(expected, abs=0.02)
    assert expected != pytest.approx(llamas.logits(IDS), abs=0.2)


def misuse(model_path, library):
    for params, words in [
        ({"n_cxt": 1}, "no parameter n_cxt: is it n_ctx"),
        ({"vocab_only": True}, "no weights to run"),
        ({"n_batch": 0}, "from 1 up"),
        ({"devices": "CUDA7"}, "no device 'CUDA7'"),
        ({"tensor_split": "half"}, "a share for each GPU"),
        ({"tensor_buft_overrides": "exps"}, "REGEX=DEVICE"),
        ({"tensor_buft_overrides": "exps=GPU"}, "no device 'GPU': this build has .*CPU"),
        ({"cb_eval": 1}, "no parameter cb_eval"),
        ({"n_ctx": -1}, "cannot hold -1"),
        ({"n_ctx": 1.5}, "a whole number"),
        ({"type_k": "q9"}, "one of .*q8_0"),
        ({"type_k": "8_0"}, "such as q8_0, not"),
        ({"embeddings": "perhaps"}, "true or false"),
        ({"rope_freq_base": float("nan")}, "a number"),
    ]:
        with pytest.raises(ParameterError, match=words):
            Model(model_path, library, params=params)
    with pytest.raises(LoadError, match="flash"):
        Model(model_path, library, params={"type_v": "q8_0", "flash_attn": "off"})
    with Model(model_path, library, params=SMALL) as model:
        with pytest.raises(TokenRangeError):
            model.evaluate([len(llamas.TOKENS)])
        with pytest.raises(UnsupportedError):
            model.evaluate([1] * 257)
        with pytest.raises(UnsupportedError):
            model.embed(IDS)
        with pytest.raises(TypeError):
            model.evaluate(b"Hi")
        for wrong in (
            lambda: model.truncate(1),
            lambda: model.copy(0, 1),
            lambda: model.shift(0, 1),
        ):
            with pytest.raises(ParameterError):
                wrong()
        assert model.position == 0
    with pytest.raises(ClosedError):
        model.evaluate(IDS)


def test_misuse_is_a_clear_error(newest, tiny_llama):
    apart(misuse, tiny_llama, newest)


def operations(model_path, library, **params):
    seen = set()

    def note(tensor):
        seen.add((tensor.operation, tensor.type))

    with Model(model_path, library, params={**SMALL, **params}, hook=note) as model:
        model.evaluate(IDS)
    return seen


def test_parameters_take_effect_under_an_older_name_too(newest, tiny_llama):
    fused = apart(operations, tiny_llama, newest, flash_attn_type="enabled", type_k="q8_0")
    assert {("FLASH_ATTN_EXT", "f32"), ("SET_ROWS", "q8_0")} <= fused
    assert ("SOFT_MAX", "f32") in apart(operations, tiny_llama, newest, flash_attn=False) - fused
