"""The Python API's settings and mistakes."""

import pytest

from llama_bisect import BuildError, Command, InputError, Lab, compare, run, tokenize
from llama_bisect.aspects import OUTPUT
from support.standins import FAULT, IDS, SHIFTED, TEXT, StandIn, tokenizing, write_model


@pytest.fixture
def lab(standin):
    with Lab(repo=standin.path, model=standin.model) as lab:
        assert ids(lab) == IDS
        yield lab


def ids(lab):
    return list(tokenize(lab, "master", TEXT).results[0].ids)


def test_another_model_counts_and_so_does_a_new_file_in_its_place(lab, tmp_path):
    lab.model = write_model(tmp_path / "other.gguf", base=1)
    assert ids(lab) == SHIFTED
    write_model(lab.model, base=0)
    assert ids(lab) == IDS


def test_another_repository_counts(lab, tmp_path):
    other = StandIn(tmp_path / "other")
    other.commit("Fault", FAULT)
    lab.repo = other.path
    assert ids(lab) == SHIFTED


def test_build_settings_count_even_if_changed_in_place(lab, standin):
    standin.commit("Prepare", tokenizing("\n#ifdef EXTRA\nshift++;\n#endif"))
    assert ids(lab) == IDS
    lab.defines["CMAKE_CXX_FLAGS"] = "-DEXTRA"
    assert ids(lab) == SHIFTED


def test_another_cache_and_another_oracle_count(lab, standin, tmp_path):
    fault = standin.commit("Fault", FAULT)
    lab.cache, lab.model, lab.command = tmp_path / "moved", None, Command("llama-tokenize ab")
    result = run(lab, standin.base, fault)
    assert (result.culprit.revision.id, result.culprit.after.get(OUTPUT)) == (fault, b"98 99\n")
    assert list((tmp_path / "moved").glob("entries/builds/*"))


def test_a_senseless_change_is_refused_and_can_be_taken_back(lab):
    lab.convert = "some/model"
    with pytest.raises(InputError, match="not both"):
        ids(lab)
    lab.convert = None
    with pytest.raises(InputError, match="is it add_special"):
        lab.add_specal = False
    assert ids(lab) == IDS


def test_a_bare_string_is_forgiven_and_other_mistakes_are_named(lab):
    assert list(compare(lab, "master", TEXT).columns[0].probe.results[0].ids) == IDS
    with pytest.raises(InputError, match="not a dict"):
        tokenize(lab, "master", [{"text": "a"}])
    lab.close()
    with pytest.raises(BuildError, match="closed"):
        ids(lab)
