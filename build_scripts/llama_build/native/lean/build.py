"""Lean and wide builds: cached objects, most of them at -O0, linked into one library."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from llama_build.cache import Entry, digest
from llama_build.errors import LeftOut
from llama_build.native.cmake import CMake
from llama_build.native.cuda import Toolkit
from llama_build.native.headers import public_functions, public_headers, write_headers
from llama_build.native.lean.link import Parts, link
from llama_build.native.lean.objects import Compiler
from llama_build.native.lean.plan import GENERATED_AT, Plan, Unit
from llama_build.native.lean.prelude import Prelude
from llama_build.native.lean.selection import Selection, select, use_for
from llama_build.native.lean.shaders import TARGET, Shaders
from llama_build.native.options import SOURCES, Build, Level, Scope
from llama_build.progress import Progress
from llama_build.tree import Tree
from llama_build.workspace import write_file

_SHADERS = Unit(f"{GENERATED_AT}shaders.c", (), TARGET)


def _compile_missing(
    compiler: Compiler, units: list[Unit], prelude: Prelude, progress: Progress
) -> list[Entry]:
    host, tree = compiler.host, compiler.tree
    generated = {path for path in tree.files if path.startswith(GENERATED_AT)}
    with host.checkout(tree.only(lambda path: path not in generated), "lean") as workspace:
        for path, data in tree.read(generated):
            write_file(
                workspace.build / path.removeprefix(GENERATED_AT), data, tree.files[path].mode
            )

        def cost(unit: Unit) -> tuple[bool, int]:
            size = (workspace.source / unit.source).stat().st_size
            return unit.is_cuda, size // (1 if unit.is_cxx else 10)

        def compile_one(unit: Unit) -> Entry:
            header = prelude.header(compiler.flags(unit)) if unit.is_cxx else None
            entry = compiler.compile(unit, workspace, header)
            progress.advance()
            return entry

        in_order = sorted(units, key=cost, reverse=True)  # so that no core is left to finish alone
        # No compiler may outlive the loan of the workspace.
        made = dict(zip(in_order, host.each(compile_one, in_order, tidily=True), strict=True))
    return [made[unit] for unit in units]


def _parts(plan: Plan, objects: Mapping[Unit, Entry], prelude: Prelude) -> Parts:
    objects = {unit: entry for unit, entry in objects.items() if not entry.facts["absent"]}
    library = [entry.path / "unit.o" for unit, entry in objects.items() if unit.is_library]
    if any(entry.facts["prelude"] for entry in objects.values()):
        library.append(prelude.templates())
    programs = {
        name: [entry.path / "unit.o" for unit, entry in objects.items() if unit.target in targets]
        for name, targets in plan.programs.items()
    }
    openmp = any(flag.startswith("-fopenmp") for unit in objects for flag in unit.flags)
    return Parts(library, openmp, programs, libraries=plan.libraries)


def build_lean(
    cmake: CMake,
    plan: Plan,
    tree: Tree,
    level: Level,
    scope: Scope,
    toolkit: Toolkit | None,
    name: str,
) -> Build:
    host, toolchain = cmake.host, cmake.toolchain
    scope, sources, tree = replace(scope, use=use_for(scope, plan)), tree, plan.overlay(tree)
    selection = select(plan, tree, scope) if level == Level.LEAN else Selection(plan.units, tree)
    has_a_main_part = any(unit.target == "llama" and unit.is_cxx for unit in selection.units)
    if not has_a_main_part or not all(tree.follow(unit.path) for unit in selection.units):
        raise LeftOut("the library's sources are not where they used to be")
    read: set[str] = set()
    if plan.shaders:
        text, read = Shaders(host, sources, plan.glslc, plan.shaders).unit(scope)
        selection = selection.with_unit(_SHADERS, text)
    units = selection.units
    compiler = Compiler(host, toolchain, selection.tree, scope.use, toolkit)
    prelude = Prelude(host, toolchain, [compiler.flags(unit) for unit in units if unit.is_cxx])

    found = {unit: entry for unit in units if (entry := compiler.find(unit))}
    if missing := [unit for unit in units if unit not in found]:
        with Progress(f"Compiling {name} ({level} build)", len(missing)) as progress:
            made = _compile_missing(compiler, missing, prelude, progress)
        found.update(zip(missing, made, strict=True))
    objects = {unit: found[unit] for unit in units}

    def make(folder: Path) -> None:
        parts = _parts(plan, objects, prelude)
        if scope.is_for_a_command:
            parts = replace(parts, exports=public_functions(tree))
        link(host, toolchain, parts, folder)
        write_headers(tree, folder / "include")
        commands = (" ".join([unit.path, *compiler.flags(unit)]) for unit in units)
        (folder / "build.log").write_text("\n".join(commands) + "\n")
        read.update(path for entry in objects.values() for path in entry.facts["inputs"]["files"])
        read.update(unit.path for unit in units)
        (folder / SOURCES).write_text(json.dumps(sorted(read & tree.files.keys())))
        host.counts["builds"] += 1

    # llama.h and the headers that it includes are inputs of the objects, so the key covers them.
    names = [entry.path.name for entry in objects.values()]
    key = digest(level, names, public_headers(tree), plan.programs, scope.is_for_a_command)
    return Build(host.cache.ensure("builds", key, make).path, level, plan.backend)
