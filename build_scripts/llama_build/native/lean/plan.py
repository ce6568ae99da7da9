"""The library's units and their flags, as the tree's own CMake files give them.

Paths are relative to the workspace, so that a plan and its objects serve any revision.
"""

import json
import os
import re
import shlex
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from llama_build import upstream
from llama_build.backends import find_switch
from llama_build.cache import digest
from llama_build.errors import LeftOut
from llama_build.native.cmake import CMake, read_targets, target_of, with_dependencies
from llama_build.native.cuda import Toolkit
from llama_build.native.lean import shaders
from llama_build.native.shaders import compiler_of
from llama_build.tree import LINK, File, Tree
from llama_build.workspace import Workspace, list_files, mode_of

_TARGET = re.compile(r"CMakeFiles/([^/]+)\.dir/")
# CMake's own notes, which no unit includes. It puts unity sources in a target's `.dir` folder.
_BOOKKEEPING = re.compile(
    r"\.cmake/|\.ninja_|CMakeFiles/(?![^/]*\.dir/)|CMakeCache\.txt$|compile_commands\.json$"
    r"|.*\.(ninja|cmake|o|d|spv|spv\.options)$|.*vulkan-shaders-gen"
)
_GPU_LIBRARY = re.compile(r"/.*/lib(cu|nccl|vulkan)\w*\.so[.\d]*")
GENERATED_AT = "../build/"  # the build folder, as seen from the tree's root

Generated = dict[str, tuple[str, str] | None]
"""The text and mode of each file that CMake or the tree's commands wrote; None if one went."""


@dataclass(frozen=True)
class Unit:
    path: str
    flags: tuple[str, ...]
    target: str
    pruned: str = ""
    """The path of a part of it, to be compiled in its place."""

    @property
    def source(self) -> str:
        return self.pruned or self.path

    @property
    def is_library(self) -> bool:
        return bool(upstream.LIBRARY_TARGET.fullmatch(self.target))

    @property
    def stem(self) -> str:
        return PurePosixPath(self.path).stem

    @property
    def is_cxx(self) -> bool:
        return not self.path.endswith((".c", ".cu"))

    @property
    def is_cuda(self) -> bool:
        return self.path.endswith(".cu")


@dataclass(frozen=True)
class Plan:
    units: list[Unit]
    generated: Generated
    """By their paths from the tree's root."""
    programs: dict[str, list[str]]
    """For each, its own target and then those that it needs besides the library's."""
    libraries: list[str]
    """The shared libraries that its backend needs."""
    backend: str
    glslc: str
    shaders: dict[str, list[str]]
    """The arguments with which `glslc` compiles each of Vulkan's."""

    @property
    def mains(self) -> set[str]:
        return {targets[0] for targets in self.programs.values()}

    @property
    def chats(self) -> bool:
        return not upstream.CHATTING.isdisjoint(self.programs)

    def is_only_shaders(self, unit: Unit) -> bool:
        """Whether a unit defines nothing, now that its shaders have been taken out."""
        text, _ = self.generated.get(unit.path) or ("", "")
        return unit.target == shaders.TARGET and bool(text) and "=" not in text

    def overlay(self, tree: Tree) -> Tree:
        """The tree as the compiler sees it."""
        return tree.changed(
            {
                path: File.of(os.fsencode(file[0]), file[1]) if file else None
                for path, file in self.generated.items()
            }
        )

    @property
    def single_units(self) -> list[Unit]:
        """The units, with each unity file taken apart."""
        units = []
        for unit in self.units:
            text, _ = self.generated.get(unit.path) or ("", "")
            members = re.findall(r'#include "(?:\.\./)+source/(.+)"', text)
            units += [Unit(path, unit.flags, unit.target) for path in members] or [unit]
        return units


def _units(workspace: Workspace, targets: Collection[str]) -> list[tuple[str, list[str], str]]:
    def relative(word: str) -> str:
        return word.replace(str(workspace.source), ".").replace(str(workspace.root), "..")

    units = []
    for entry in json.loads((workspace.build / "compile_commands.json").read_bytes()):
        words = shlex.split(entry["command"])
        target = _TARGET.search(words[words.index("-o") + 1])
        if not target or not entry["file"].endswith((".c", ".cc", ".cpp", ".cxx", ".cu")):
            continue
        if target[1] in targets or upstream.LIBRARY_TARGET.fullmatch(target[1]):
            end = min(words.index("-o"), words.index("-c"))
            flags = [relative(word) for word in words[1:end]]
            units.append((os.path.normpath(relative(entry["file"])), flags, target[1]))
    return units


def _generated(workspace: Workspace) -> Generated:
    built = [name for name in list_files(workspace.build) if not _BOOKKEEPING.match(name)]
    files: Generated = {}
    for name in (*workspace.tampered(), *(GENERATED_AT + name for name in built)):
        path = Path(os.path.normpath(workspace.source / name))
        if not (mode := mode_of(path)):
            files[name] = None
            continue
        text = os.readlink(path) if mode == LINK else os.fsdecode(path.read_bytes())
        if "ggml-vulkan" in name:
            text = shaders.without_shaders(text)
        up = os.path.relpath(workspace.root, path.parent)
        files[name] = text.replace(str(workspace.root), up), mode
    return files


def _make_sources(
    cmake: CMake, workspace: Workspace, targets: Sequence[str], variables: Mapping[str, str]
) -> str:
    """Run the commands that come before these targets' units, such as one that writes a header."""
    steps = [f"cmake_object_order_depends_target_{it}" for it in targets]
    return cmake.build(workspace, steps, variables)


def _targets_of(workspace: Workspace, programs: Sequence[str]) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    targets = read_targets(workspace) if programs else {}
    for program in programs:
        names = (
            target["name"] for target in with_dependencies([target_of(program, targets)], targets)
        )
        found[program] = [name for name in names if not upstream.LIBRARY_TARGET.fullmatch(name)]
    return found


def _gpu_libraries(workspace: Workspace) -> list[str]:
    links = [target.get("link", {}) for target in read_targets(workspace).values()]
    words = [part["fragment"] for link in links for part in link.get("commandFragments", ())]
    return list(dict.fromkeys(filter(_GPU_LIBRARY.fullmatch, words)))


def make_plan(
    cmake: CMake, tree: Tree, programs: Sequence[str], backend: str, toolkit: Toolkit | None
) -> Plan:
    """CMake can run any script, and that can read any file: a plan serves one tree only."""
    if backend == "vulkan" and not upstream.opens_shaders_when_needed(tree):
        raise LeftOut("it needs all of its shaders")

    def configure(folder: Path) -> dict[str, Any]:
        defaults = upstream.parts_for(programs) | (toolkit.settings_for(tree) if toolkit else {})
        if backend == "vulkan":
            defaults[find_switch(tree, backend)] = "ON"
        with cmake.host.checkout(tree, "lean") as workspace:
            log = cmake.configure(workspace, defaults)
            glslc, noting = compiler_of(workspace), {}
            if glslc:
                noting = shaders.noting(workspace, glslc)
                log += cmake.configure(workspace, defaults | noting)
            targets = _targets_of(workspace, programs)
            roots = ["llama", *(it[0] for it in targets.values())]
            log += _make_sources(cmake, workspace, roots, noting)
            (folder / "configure.log").write_text(log)
            others = [name for names in targets.values() for name in names]
            return {
                "units": _units(workspace, others),
                "generated": _generated(workspace),
                "programs": targets,
                "libraries": _gpu_libraries(workspace) if backend != "cpu" else [],
                "glslc": glslc,
                "shaders": shaders.noted(workspace),
            }

    key = digest(cmake.key, tree.key, sorted(programs), backend, toolkit and toolkit.key)
    facts = cmake.host.cache.ensure("plans", key, configure).facts
    units = [Unit(path, tuple(flags), target) for path, flags, target in facts["units"]]
    return Plan(**facts | {"units": units, "backend": backend})
