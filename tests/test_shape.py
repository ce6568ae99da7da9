"""The rules that keep the code in its layers."""

import ast
from pathlib import Path

import pytest

from llama_bisect.cli.commands import cli
from llama_bisect.oracles import ORACLES
from llama_build import backends

pytestmark = pytest.mark.quick

ROOT = Path(__file__).parent.parent
MAIN = ROOT / "bisect/llama_bisect"


def nodes(folder):
    for path in folder.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            yield path.relative_to(folder), node


def imports(folder):
    """Pairs of a file and one of our modules that it imports."""
    for path, node in nodes(folder):
        if isinstance(node, ast.ImportFrom | ast.Import):
            name = getattr(node, "module", None) or node.names[0].name
            if name.startswith("llama_"):
                yield path, name


@pytest.mark.parametrize(
    ("folder", "allowed"),
    [
        ("bindings", {"llama_bindings"}),
        ("build_scripts", {"llama_bindings", "llama_build"}),
    ],
)
def test_imports_run_one_way(folder, allowed):
    assert {name.partition(".")[0] for _, name in imports(ROOT / folder)} <= allowed


def test_the_search_is_pure():
    assert all(name.startswith("llama_bisect.search") for _, name in imports(MAIN / "search"))


def test_no_module_outside_oracles_and_cli_asks_which_oracle_it_has():
    def is_outside(path):
        return path.parts[0] not in ("oracles", "cli")

    def tells_oracles_apart(node):
        if isinstance(node, ast.Attribute):
            return ast.unparse(node).endswith(("lab.command", "settings.command"))
        if isinstance(node, ast.Compare):
            return any(getattr(part, "value", None) in ORACLES for part in node.comparators)
        return False

    own_modules = {kind.__module__ for kind in ORACLES.values()}
    users = {path for path, name in imports(MAIN) if name in own_modules}
    users |= {path for path, node in nodes(MAIN) if tells_oracles_apart(node)}
    assert users
    assert list(filter(is_outside, users)) == []


def test_the_command_line_offers_every_oracle_and_backend():
    """It has its own lists, so that `--help` imports neither."""
    types = {option.name: option.type for option in cli.commands["run"].params}
    assert set(types["watch"].choices) == ORACLES.keys() - {"command"}
    assert tuple(types["backend"].choices) == backends.NAMES
