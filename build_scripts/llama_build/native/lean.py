"""Lean and wide builds: cached objects, most of them at -O0, linked into one library."""

import json
import logging
from concurrent.futures import FIRST_EXCEPTION, wait
from pathlib import Path

from llama_build.cache import Entry, digest
from llama_build.errors import LeftOut
from llama_build.native.cmake import CMake
from llama_build.native.headers import public_headers, write_headers
from llama_build.native.link import link
from llama_build.native.objects import Compiler, quick_flags
from llama_build.native.options import SOURCES, Build, Level, Use
from llama_build.native.plan import GENERATED_AT, Plan, Unit
from llama_build.native.prelude import make_prelude
from llama_build.native.selection import reached
from llama_build.tree import Tree
from llama_build.workspace import write_file

logger = logging.getLogger(__name__)

# The prelude costs as much as it saves on about five units.
_UNITS_FOR_PRELUDE = 6


def _compile_missing(compiler: Compiler, units: list[Unit], standard: Entry | None) -> list[Entry]:
    host, tree = compiler.host, compiler.tree
    generated = {path for path in tree.files if path.startswith(GENERATED_AT)}
    with host.checkout(tree.only(lambda path: path not in generated), "lean") as workspace:
        for path, data in tree.read(generated):
            write_file(
                workspace.build / path.removeprefix(GENERATED_AT), data, tree.files[path].mode
            )

        def cost(unit: Unit) -> int:  # dearest first, so that no core is left to finish alone
            return (workspace.source / unit.path).stat().st_size // (1 if unit.is_cxx else 10)

        futures = {
            unit: host.cores.submit(
                compiler.compile, unit, workspace, standard if _is_main(unit) else None
            )
            for unit in sorted(units, key=cost, reverse=True)
        }
        wait(futures.values(), return_when=FIRST_EXCEPTION)
        started = [future for future in futures.values() if not future.cancel()]
        wait(started)  # none may outlive the loan of the workspace
    for future in started:
        future.result()
    return [futures[unit].result() for unit in units]


def _is_main(unit: Unit) -> bool:
    return unit.target == "llama" and unit.is_cxx


def build_lean(
    cmake: CMake, plan: Plan, tree: Tree, level: Level, architecture: str, use: Use
) -> Build:
    host, toolchain = cmake.host, cmake.toolchain
    units = plan.units
    if level == Level.LEAN:
        units = reached(plan.single_units, tree, architecture, use)
    main = list(filter(_is_main, units))
    compiler = Compiler(host, toolchain, plan.overlay(tree), use)
    if not main or not all(compiler.tree.follow(unit.path) for unit in units):
        raise LeftOut("the library's sources are not where they used to be")

    def standard() -> Entry | None:
        if toolchain.is_gcc and len(main) >= _UNITS_FOR_PRELUDE:
            return make_prelude(host, toolchain, quick_flags(main[0], Use.TOKENS))
        return None

    found = {unit: entry for unit in units if (entry := compiler.find(unit))}
    if missing := [unit for unit in units if unit not in found]:
        logger.info("Compiling %d of %d units (%s build)", len(missing), len(units), level)
        found.update(zip(missing, _compile_missing(compiler, missing, standard()), strict=True))

    def make(folder: Path) -> None:
        objects = [found[unit].path / "unit.o" for unit in units]
        if any(entry.facts["prelude"] for entry in found.values()) and (shared := standard()):
            objects.append(shared.path / "prelude.o")
        (folder / "lib").mkdir()
        openmp = any(flag.startswith("-fopenmp") for unit in units for flag in unit.flags)
        link(host, toolchain, objects, openmp, folder / "lib")
        write_headers(compiler.tree, folder / "include")
        commands = (" ".join([unit.path, *quick_flags(unit, use)]) for unit in units)
        (folder / "build.log").write_text("\n".join(commands) + "\n")
        read = {path for entry in found.values() for path in entry.facts["inputs"]["files"]}
        (folder / SOURCES).write_text(json.dumps(sorted(read)))
        host.counts["builds"] += 1

    # llama.h and the headers that it includes are inputs of the objects, so the key covers them.
    key = digest(
        level, SOURCES, [found[unit].path.name for unit in units], public_headers(compiler.tree)
    )
    return Build(host.cache.ensure("builds", key, make).path, level)
