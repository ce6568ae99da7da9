"""What a release offered, every later one offers. `support/interface.py` writes `released/`."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from llama_bisect import read_cases
from support import interface

RELEASES = sorted(Path(__file__).with_name("released").iterdir())
pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)


def pinned(release, part):
    return json.loads((release / f"{part}.json").read_text())


def accepts_the_same_calls(old, new):
    """Parameters may be added if they have defaults, and positional ones only at the end."""

    def name(word):
        return word.lstrip("*").partition("=")[0]

    positional = [name(word) for word in old if not word.startswith("*")]
    in_place = [name(word) for word in new if not word.startswith("*")][: len(positional)]
    now = {name(word): word.partition("=")[2] for word in new}
    before = {name(word): word.partition("=")[2] for word in old}
    kept = all(key in now and default in ("", now[key]) for key, default in before.items())
    optional = all(default for key, default in now.items() if key not in before)
    return in_place == positional and kept and optional


@pytest.mark.quick
def test_python_names_and_arguments(release):
    now = interface.python_names()
    broken = {
        name: (old, now.get(name))
        for name, old in pinned(release, "python").items()
        if name not in now or (old and not accepts_the_same_calls(old, now[name]))
    }
    assert broken == {}


@pytest.mark.quick
def test_flags(release):
    now, before = interface.flags(), pinned(release, "flags")
    for name, old in before.items():
        assert now[name]["takes"] == old["takes"], name
        assert set(now[name]["choices"]) >= set(old["choices"]), name
        assert now[name]["repeats"] >= old["repeats"], name
    commands = {name.split()[0] for name in before}
    for name, flag in now.items():
        if flag["required"] and name.split()[0] in commands:
            assert before[name]["required"], name


@pytest.fixture(scope="module")
def now(tmp_path_factory):
    return interface.invocations(tmp_path_factory.mktemp("invocations"))


def test_exit_statuses_and_json_keys(release, now):
    for name, old in pinned(release, "commands").items():
        assert now[name]["status"] == old["status"], name
        assert set(old["keys"]) - set(now[name]["keys"]) == set(), name


@pytest.mark.quick
def test_case_files_open_whole(release):
    def read(name):
        return [replace(case, origin=()) for case in read_cases(release / name)]

    assert read("cases.jsonl") == [*interface.CASES, interface.LOOSE_CASE]
    assert read("cases.inp") == interface.CASES
