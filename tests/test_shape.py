"""The rules that keep the code in its layers."""

import ast
import graphlib
import re
from collections import defaultdict
from pathlib import Path

import pytest

from llama_bisect import Lab, Observation, Outcome, Probe, render, run, to_json
from llama_bisect.aspects import Aspect
from llama_bisect.cli.commands import cli
from llama_bisect.inputs.cases import NO_INPUT
from llama_bisect.observations import Needs
from llama_bisect.oracles import ORACLES, WATCHABLE
from llama_bisect.oracles.base import Description, Oracle
from llama_build import backends
from support.standins import add_unit

ROOT = Path(__file__).parent.parent
FILES = {
    path.relative_to(top).with_suffix("").parts: path
    for top in (ROOT / "bindings", ROOT / "build_scripts", ROOT / "bisect")
    for path in top.glob("llama_*/**/*.py")
}


def imports(path):
    """The files of ours that a file imports, wherever in it that is done."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            name = (*(getattr(node, "module", None) or "").split("."), *alias.name.split("."))
            name = tuple(filter(None, name))
            nearest = (name, (*name, "__init__"), name[:-1], (*name[:-1], "__init__"))
            if found := next(filter(FILES.__contains__, nearest), None):
                yield found


IMPORTS = [(name, other) for name, path in FILES.items() for other in imports(path)]


@pytest.mark.quick
def test_imports_run_one_way_between_files_and_between_folders():
    """Each import counts for the two things that lie side by side and hold its two files."""
    graph = defaultdict(set)
    for name, other in IMPORTS:
        depth = next((at for at, part in enumerate(name) if other[at] != part), None)
        if depth is not None and other[depth:] != ("__init__",):
            graph[name[: depth + 1]].add(other[: depth + 1])
    assert graph["llama_bisect", "engine"] >= {("llama_bisect", "search")}
    graphlib.TopologicalSorter(graph).prepare()


@pytest.mark.quick
def test_the_map_has_one_line_for_each_folder_and_it_says_what_that_may_import():
    text = (ROOT / "docs/contributing.md").read_text(encoding="utf-8")
    rows = dict(re.findall(r"(?m)^\| `(llama_\w+/[\w/]*)` \|.*\| (.*) \|$", text))
    assert sorted(rows) == sorted({"/".join(name[:-1]) + "/" for name in FILES})
    used = {
        ("/".join(name[:-1]) + "/", other[1])
        for name, other in IMPORTS
        if name[0] == other[0] and name[1] != other[1] and len(name) > 2 < len(other)
    }
    assert [(folder, other) for folder, other in used if f"`{other}/`" not in rows[folder]] == []


@pytest.mark.quick
def test_the_search_is_pure_and_the_engine_knows_no_oracle():
    def imported_by(folder):
        return {other for name, other in IMPORTS if name[:2] == ("llama_bisect", folder)}

    assert {name[1] for name in imported_by("search")} == {"search"}
    assert {name[2] for name in imported_by("engine") if name[1] == "oracles"} == {"base"}


@pytest.mark.quick
def test_the_command_line_offers_every_backend():
    """It has its own list, so that `--help` imports nothing of the builds."""
    types = {option.name: option.type for option in cli.commands["run"].params}
    assert tuple(types["backend"].choices) == backends.NAMES


class GreetingOracle(Oracle):
    takes_texts = False

    def cases(self, given):
        return [NO_INPUT]

    def needs(self, job):
        return Needs()

    def observe(self, build, job, needs):
        greets = b"a greeting" in build.library.read_bytes()
        return Probe((Observation(Outcome.OK, {Aspect("greets"): greets}),), build.level)

    def describe(self, reached):
        return Description(topic="greetings", watched="the greeting", unwatched=[])

    def reproduce(self, case, seen):
        return [], ""


@pytest.mark.git
def test_an_oracle_is_one_class_and_one_line_in_the_list(standin, monkeypatch):
    monkeypatch.setitem(ORACLES, "greeting", f"{__name__}:GreetingOracle")
    monkeypatch.setattr("llama_bisect.oracles.base.WATCHABLE", [*WATCHABLE, "greeting"])
    fault = standin.commit("Greet", *add_unit("hello", 'const char * hello = "a greeting";\n'))
    with Lab(repo=standin.path, model=standin.model, watch="greeting") as lab:
        result = run(lab, standin.base, "master")
    assert (result.culprit.revision.id, to_json(result)["changes"][0]["aspects"]) == (
        fault,
        ["greets"],
    )
    assert all("greets" in render(result, form) for form in ("text", "md", "html"))
