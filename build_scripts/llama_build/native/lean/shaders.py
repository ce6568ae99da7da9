"""Compile only those of Vulkan's shaders that a probe reaches.

The tree's generator runs with a stand-in for `glslc` that only notes each shader's options. The
shaders are taken out of the files that it writes, and one unit of ours defines them instead. One
that is left out has a length but no bytes, so it is a trap like any other missing variable.
"""

import os
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from llama_build import upstream
from llama_build.cache import Entry, digest
from llama_build.errors import LeftOut, blame_host, first_error
from llama_build.host import Host
from llama_build.native import launcher, shaders
from llama_build.native.lean import inputs
from llama_build.native.options import Scope, Use
from llama_build.tree import EXECUTABLE, Tree
from llama_build.workspace import Workspace, write_file

TARGET = "ggml-vulkan"

_SCRIPT = r"""
printf '%s\n' "$@" > "$target.options"
printf none > "$target"
"""
# CMake makes ggml's base library before the shaders, which do not need it. The generator takes
# four times as long to optimise as to compile.
_LAUNCHER = """#!/bin/sh
case "$*" in */ggml-base.dir/*) ;; *) exec "$@" -O0 ;; esac
"""
_LAUNCHERS = [
    f"CMAKE_{it}_{tool}_LAUNCHER" for it in ("C", "CXX") for tool in ("COMPILER", "LINKER")
]
_BYTES = re.compile(r"(?m)^(?:const )?unsigned char \w+_data\[4\] = \{[^}]*\};")
_LENGTH = re.compile(r"(?m)^(const uint64_t \w+_len) = 4;")
_OUTPUTS = re.compile(r"(?m)^(-o\n.*|-MF\n.*|-MD)\n")


def noting(workspace: Workspace, glslc: str) -> dict[str, str]:
    """The settings with which a build notes its shaders, and compiles none."""
    path = workspace.root / "launcher"
    write_file(path, _LAUNCHER.encode(), EXECUTABLE)
    return shaders.stand_in(workspace, _SCRIPT, glslc=glslc) | dict.fromkeys(_LAUNCHERS, str(path))


def noted(workspace: Workspace) -> dict[str, list[str]]:
    """Each shader's arguments for `glslc`, which runs in the tree's root."""
    options = {}
    for path in sorted(workspace.build.rglob("*.spv.options")):
        text = _OUTPUTS.sub("", os.fsdecode(path.read_bytes()))
        options[path.name.partition(".")[0]] = text.replace(str(workspace.source), ".").splitlines()
    return options


def without_shaders(generated: str) -> str:
    """What stays are declarations, and the tables that point to shaders."""
    return _LENGTH.sub(r"extern \1;", _BYTES.sub("", generated))


@dataclass(frozen=True)
class Shaders:
    """Those of one tree."""

    host: Host
    tree: Tree
    glslc: str
    options: Mapping[str, list[str]]

    def unit(self, scope: Scope) -> tuple[str, set[str]]:
        """The C source that defines them, and the tree's files that went into it."""
        compiled = self._compile(self._wanted(scope))
        lines = ["#include <stdint.h>"]
        for name in self.options:
            length = "4"
            if entry := compiled.get(name):
                lines.append(
                    f"const uint32_t {name}_data[] = {(entry.path / 'words').read_text()};"
                )
                length = f"sizeof {name}_data"
            lines.append(f"const uint64_t {name}_len = {length};")
        read = {path for entry in compiled.values() for path in entry.facts["inputs"]["files"]}
        return "\n".join(lines), read | {upstream.SHADER_GENERATOR}

    def _wanted(self, scope: Scope) -> list[str]:
        reached = self.options.keys() & {symbol.removesuffix("_data") for symbol in scope.reached}
        families = set(map(upstream.shader_family, reached))
        runs_a_model = scope.use == Use.INFERENCE
        return [
            name
            for name in self.options
            if upstream.shader_family(name) in families
            or (runs_a_model and upstream.COMMON_SHADER.fullmatch(name))
        ]

    def _compile(self, names: Collection[str]) -> dict[str, Entry]:
        cache, tool = self.host.cache, shaders.identity(self.host, self.glslc)
        steps = {name: digest(tool, self.options[name]) for name in names}
        found = {name: it for name in names if (it := inputs.find(cache, steps[name], self.tree))}
        if missing := [name for name in names if name not in found]:
            with self.host.checkout(self.tree, "lean") as workspace:

                def compile_one(name: str) -> Entry:
                    make = partial(self._make, name, workspace)
                    with cache.making("objects", steps[name]):
                        return inputs.ensure(cache, steps[name], self.tree, make)

                made = self.host.each(compile_one, missing, tidily=True)
            found.update(zip(missing, made, strict=True))
        return found

    def _make(self, name: str, workspace: Workspace, folder: Path) -> dict[str, Any]:
        outputs: list[str | Path] = ["-mfmt=c", "-o", folder / "words", "-MD", "-MF", folder / "d"]
        done = self.host.run_on_a_core(
            [self.glslc, *self.options[name], *outputs], workspace.source
        )
        blame_host("glslc", done.status, done.log)
        if done.status:
            raise LeftOut(f"the shader {name} does not compile: {first_error(done.log)}")
        self.host.counts["objects"] += 1
        paths = set(map(os.path.normpath, launcher.dependencies(folder / "d")))
        is_complete = paths <= self.tree.files.keys() and not self.tree.links.keys() & paths
        names = map(os.path.basename, paths)
        return {"inputs": inputs.record_inputs(self.tree, paths, names, is_complete)}
