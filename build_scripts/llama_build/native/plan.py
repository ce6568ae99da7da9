"""The library's units and their flags, as the tree's own CMake files give them.

Paths are relative to the workspace, so that a plan and its objects serve any revision.
"""

import json
import os
import re
import shlex
import shutil
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from llama_build.cache import digest
from llama_build.native import inputs
from llama_build.native.cmake import LIBRARY_ONLY, CMake
from llama_build.native.options import Level
from llama_build.tree import File, Tree
from llama_build.workspace import Workspace

# What a `vocab_only` load reaches. A miss costs time only: the probe moves up a level.
_LEAN = re.compile(
    r"llama(-(vocab|model|model-loader|arch|hparams|impl|mmap))?|unicode.*|gguf"
    r"|ggml(-(threading|backend|backend-reg|backend-dl))?"
)
_TARGET = re.compile(r"CMakeFiles/(llama|ggml[\w-]*)\.dir/")
_GENERATED = (".h", ".hpp", ".inc", ".c", ".cpp", ".cxx")
GENERATED_AT = "../build/"  # generated files, as seen from the tree's root


@dataclass(frozen=True)
class Unit:
    path: str
    flags: tuple[str, ...]
    target: str

    @property
    def is_cxx(self) -> bool:
        return not self.path.endswith(".c")


@dataclass(frozen=True)
class Plan:
    units: list[Unit]
    generated: dict[str, str]
    """What configuring wrote, by its path from the tree's root."""
    made_later: list[str]
    """The names of headers that only the real build would generate."""

    def overlay(self, tree: Tree) -> Tree:
        return tree.changed({p: File.of(os.fsencode(text)) for p, text in self.generated.items()})

    def select(self, level: Level, architecture: str) -> list[Unit]:
        if level == Level.WIDE:
            return self.units
        wanted = re.sub(r"[-_.]", "", architecture)
        return [
            unit
            for unit in self._without_unity()
            if (
                re.sub(r"[-_.]", "", PurePosixPath(unit.path).stem) == wanted
                if "/models/" in unit.path
                else _LEAN.fullmatch(PurePosixPath(unit.path).stem)
            )
        ]

    def _without_unity(self) -> list[Unit]:
        units = []
        for unit in self.units:
            members = re.findall(
                r'#include "(?:\.\./)+source/(.+)"', self.generated.get(unit.path, "")
            )
            units += [Unit(path, unit.flags, unit.target) for path in members] or [unit]
        return units


def _units(workspace: Workspace) -> list[tuple[str, list[str], str]]:
    def relative(word: str) -> str:
        return word.replace(str(workspace.source), ".").replace(str(workspace.root), "..")

    units = []
    for entry in json.loads((workspace.build / "compile_commands.json").read_bytes()):
        words = shlex.split(entry["command"])
        target = _TARGET.search(words[words.index("-o") + 1])
        if target and entry["file"].endswith((".c", ".cc", ".cpp", ".cxx")):
            flags = [relative(word) for word in words[1 : words.index("-o")]]
            units.append((os.path.normpath(relative(entry["file"])), flags, target[1]))
    return units


def _generated(workspace: Workspace) -> dict[str, str]:
    files = {}
    for path in workspace.build.rglob("*"):
        name = str(path.relative_to(workspace.build))
        if path.suffix in _GENERATED and path.is_file() and not re.match(r"CMakeFiles/\d", name):
            up = os.path.relpath(workspace.root, path.parent)
            files[GENERATED_AT + name] = os.fsdecode(path.read_bytes()).replace(
                str(workspace.root), up
            )
    return files


def _files_read(tree: Tree, trace: Path) -> set[str]:
    """Every CMake file, and each file whose name a command that can read files was given."""
    names = {name for name in tree.by_name if name.endswith((".cmake", "CMakeLists.txt"))}
    commands = re.compile(rb'"cmd":"(file|configure_file|execute_process|include|try_\w+)"', re.I)
    for line in filter(commands.search, trace.read_bytes().splitlines()):
        names.update(os.fsdecode(word) for word in re.findall(rb'([^/"; ]+)[;" ]', line))
    return {path for name in names for path in tree.by_name.get(name, ())}


def make_plan(cmake: CMake, tree: Tree) -> Plan:
    def configure(folder: Path) -> dict[str, Any]:
        with cmake.host.checkout(tree, "lean") as workspace:
            shutil.rmtree(workspace.build, ignore_errors=True)
            trace = workspace.root / "trace.json"
            tracing = ("--trace-expand", "--trace-format=json-v1", f"--trace-redirect={trace}")
            (folder / "configure.log").write_text(
                cmake.configure(workspace, LIBRARY_ONLY, *tracing)
            )
            rules = os.fsdecode((workspace.build / "build.ninja").read_bytes())
            return {
                "inputs": inputs.record_inputs(tree, _files_read(tree, trace)),
                "units": _units(workspace),
                "generated": _generated(workspace),
                "made_later": sorted(set(re.findall(r"[\w.-]+\.(?:h|hpp|inc)\b", rules))),
            }

    step = digest(cmake.key, sorted(tree.files))  # CMake files glob, and test what exists
    facts = inputs.ensure(cmake.host.cache, "plans", step, tree, configure).facts
    units = [Unit(path, tuple(flags), target) for path, flags, target in facts["units"]]
    return Plan(units, facts["generated"], facts["made_later"])
