"""Compile single units, and reuse each object wherever its inputs are the same."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from llama_build import upstream
from llama_build.cache import Entry, digest
from llama_build.errors import LeftOut, Untestable, blame_host, first_error
from llama_build.host import Host
from llama_build.native import launcher
from llama_build.native.cmake import blame_packages
from llama_build.native.cuda import Toolkit
from llama_build.native.lean import inputs, prelude
from llama_build.native.lean.plan import Unit
from llama_build.native.options import Use
from llama_build.native.toolchain import Toolchain
from llama_build.process import Finished
from llama_build.tree import Tree
from llama_build.workspace import Workspace

# A missing header is in no list of inputs, and a compiler's own crash may be this machine's doing.
_UNSURE_FAILURE = re.compile(r"fatal error: |internal compiler error: ")
# The name is empty where a macro gives it.
_HAS_INCLUDE = re.compile(rb'__has_(?:include|include_next|embed)\s*\(\s*(?:[<"]([^>"]+))?')
_HOT_UNIT = re.compile(r"(llama-vocab|unicode)\.cpp$")
_ENVIRONMENT = {"LC_ALL": "C", "CCACHE_NODIRECT": "1"}


@dataclass(frozen=True)
class Compiler:
    """Compiles the units of one tree, which includes the plan's generated files."""

    host: Host
    toolchain: Toolchain
    tree: Tree
    use: Use
    toolkit: Toolkit | None

    def flags(self, unit: Unit) -> list[str]:
        if unit.is_cuda:  # this level is the host compiler's, and kernels stay optimised
            return [*(flag for flag in unit.flags if not flag.startswith("-O")), "-w"]
        if self.use == Use.INFERENCE and self._computes(unit):
            level = []  # the tree's own, since the optimiser decides how they round
        elif self.use == Use.MANY_TOKENS and _HOT_UNIT.search(unit.path):
            level = ["-O1"]
        elif self.toolchain.is_gcc:
            level = ["-O0", "-ftoplevel-reorder"]  # which drops static functions that nothing calls
        else:
            level = ["-O0"]
        return [*unit.flags, *level, "-g0", "-w", "-fPIC", "-pipe"]

    def _computes(self, unit: Unit) -> bool:
        if unit.stem == "ggml":
            return "ggml-cpu.c" not in self.tree.by_name  # which took its kernels
        is_a_kernel = upstream.KERNELS.fullmatch(unit.stem)
        return bool(is_a_kernel) or unit.path.startswith(upstream.CPU_BACKEND)

    def find(self, unit: Unit) -> Entry | None:
        entry = inputs.find(self.host.cache, self._step(unit), self.tree)
        return entry and _checked(entry)

    def compile(self, unit: Unit, workspace: Workspace, standard: Entry | None) -> Entry:
        def make(folder: Path) -> dict[str, Any]:
            return self._make(unit, workspace, standard, folder)

        cache, step = self.host.cache, self._step(unit)
        with cache.making("objects", f"{step} {self.tree.id_of(unit.source)}"):
            return _checked(inputs.ensure(cache, step, self.tree, make))

    def _step(self, unit: Unit) -> str:
        tools = self.toolchain.key, self.toolkit.key if self.toolkit and unit.is_cuda else ""
        return digest(tools, unit.source, self.flags(unit))

    def _run(
        self, unit: Unit, workspace: Workspace, folder: Path, flags: Sequence[str]
    ) -> Finished:
        tool, *_ = self.toolchain.cxx if unit.is_cxx else self.toolchain.cc  # the rest is in flags
        if self.toolkit and unit.is_cuda:
            tool = str(self.toolkit.nvcc)
        output = ["-MD", "-MT", "unit", "-MF", str(folder / "unit.d"), "-o", str(folder / "unit.o")]
        command = [tool, *flags, *output, "-c", unit.source]
        done = self.host.run_on_a_core(command, workspace.source, _ENVIRONMENT)
        blame_host("the compiler", done.status, done.log)
        return done

    def _make(
        self, unit: Unit, workspace: Workspace, standard: Entry | None, folder: Path
    ) -> dict[str, Any]:
        flags = self.flags(unit)
        if standard:
            flags += ["-include", str(standard.path / "prelude.h")]
        done = self._run(unit, workspace, folder, flags)
        self.host.counts["objects"] += 1
        # An instance that another revision called may not exist here, and then leaves no object.
        may_fail = unit.is_cuda and unit.pruned and (folder / "unit.d").exists()
        failure = self._failure(unit, workspace, folder) if done.status and not may_fail else ""
        paths, names = self._read(workspace, folder / "unit.d")
        if failure:  # it is the whole file's, and so are the inputs
            paths.add(unit.source)
        texts = [(workspace.source / path).read_bytes() for path in paths]
        if standard and any(map(prelude.CONFLICT.search, texts)):
            return self._make(unit, workspace, None, folder)
        tested = [os.fsdecode(name) for text in texts for name in _HAS_INCLUDE.findall(text)]
        links = [os.readlink(workspace.source / path) for path in self.tree.links]
        names += map(os.path.basename, (*tested, *links))
        if standard:
            names += standard.facts
        unseen = (
            "" in tested
            or any(map(launcher.UNSEEN_IN_SOURCE.search, texts))
            or any(map(launcher.UNSEEN_BY_FLAG.match, flags))
        )
        return {
            "inputs": inputs.record_inputs(self.tree, paths, names, complete=not unseen),
            "failure": failure,
            "absent": bool(done.status and may_fail),
            "prelude": bool(standard),
        }

    def _failure(self, unit: Unit, workspace: Workspace, folder: Path) -> str:
        """The log of a unit that fails with the tree's own flags too. Raises if not for keeps."""
        whole = replace(unit, pruned="")
        only_checking = [] if unit.is_cuda else ["-fsyntax-only"]
        done = self._run(whole, workspace, folder, [*unit.flags, *only_checking])
        if not done.status:
            remedy = unit.path if unit.pruned else ""
            raise LeftOut.lacking(remedy, f"{unit.path} compiles only in the real build")
        self.toolchain.check()
        blame_packages(done.log)
        is_sure = " error: " in done.log and not _UNSURE_FAILURE.search(done.log)
        if not is_sure or not (folder / "unit.d").exists():
            raise _untestable(done.log)
        return done.log[:100_000]

    def _read(self, workspace: Workspace, depfile: Path) -> tuple[set[str], list[str]]:
        """The tree's files that a compilation read, and the names of all that it read."""
        files = launcher.dependencies(depfile)
        paths = set()
        for file in files:
            if not os.path.isabs(file) or file.startswith(str(workspace.root)):
                place = workspace.source / file
                for spelling in (os.path.normpath(place), place.resolve()):
                    paths.add(os.path.relpath(spelling, workspace.source))
        if strays := paths - self.tree.files.keys():
            raise LeftOut(f"{min(strays)} is not part of the tree")
        return paths, [os.path.basename(file) for file in files]


def _untestable(log: str) -> Untestable:
    return Untestable(f"it does not build: {first_error(log)}", log)


def _checked(entry: Entry) -> Entry:
    if entry.facts["failure"]:
        raise _untestable(entry.facts["failure"])
    return entry
