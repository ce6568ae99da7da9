"""The ordinary Release build, gathered into a folder that works from anywhere."""

import contextlib
import shutil
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from llama_build import upstream
from llama_build.backends import BACKENDS, find_switch
from llama_build.cache import digest
from llama_build.errors import Untestable
from llama_build.host import Host
from llama_build.native import cuda, launcher
from llama_build.native.cmake import (
    CMake,
    Targets,
    read_targets,
    target_of,
    with_dependencies,
)
from llama_build.native.headers import write_headers
from llama_build.native.options import Build, Level
from llama_build.native.shaders import reusing_shaders
from llama_build.progress import Progress
from llama_build.system import compiling, files
from llama_build.tree import Tree
from llama_build.workspace import Workspace


@contextlib.contextmanager
def _reusing_objects(host: Host, workspace: Workspace, compilers: str) -> Iterator[dict[str, str]]:
    """CMake's settings for `launcher`. Its objects are cached even if the build is cut short."""
    if files.SYSTEM == "windows":  # the launcher knows only gcc's and clang's options
        yield {}
        return
    fresh = host.cache.shared_scratch("units")
    folders = (workspace.root, host.cache.folder_of("units"), fresh)
    words = [sys.executable, "-I", "-S", launcher.__file__, *map(str, folders), compilers]
    try:
        yield {f"CMAKE_{name}_COMPILER_LAUNCHER": ";".join(words) for name in ("C", "CXX", "CUDA")}
    finally:
        with host.cache.making("units", "any"):
            for folder in list(fresh.glob("[0-9a-f]*")):
                host.cache.put("units", folder.name, folder, None)
                shutil.rmtree(folder, ignore_errors=True)  # if another run was faster
                host.counts["objects"] += 1


@contextlib.contextmanager
def _configured(cmake: CMake, workspace: Workspace, defaults: dict[str, str]) -> Iterator[str]:
    """Gives CMake's log. Shaders that are compiled meanwhile are cached."""
    log = cmake.configure(workspace, defaults)
    with reusing_shaders(cmake.host, workspace) as stand_in:
        if stand_in:  # from nothing, since CMake may decide otherwise the second time
            shutil.rmtree(workspace.build)
            log = cmake.configure(workspace, defaults | stand_in)
        yield log


def _gather_libraries(workspace: Workspace, targets: Sequence[Any], folder: Path) -> None:
    folder.mkdir()
    for target in targets:
        if target["type"] in ("SHARED_LIBRARY", "MODULE_LIBRARY"):
            built = workspace.build / target["artifacts"][0]["path"]
            for path in built.parent.glob(built.name.partition(".")[0] + ".*"):
                if path.resolve() == built.resolve():  # the file and its version links
                    shutil.copy2(path, folder, follow_symlinks=False)


def _gather_programs(workspace: Workspace, programs: Targets, folder: Path) -> None:
    for name, target in programs.items():
        folder.mkdir(exist_ok=True)
        built = workspace.build / target["artifacts"][0]["path"]
        shutil.copy2(built, folder / (name + files.PROGRAM_SUFFIX))


def _gather_shaders(workspace: Workspace, build: Build) -> None:
    """Before March 2024, Metal read them beside the library, or else the program."""
    for shaders in workspace.build.glob("bin/ggml-metal.metal"):
        for folder in filter(Path.is_dir, [build.library.parent, *build.program_folders]):
            shutil.copy2(shaders, folder)


def _switches(tree: Tree, backend: str) -> dict[str, str]:
    settings = {}
    if backend == "metal":
        settings["LLAMA_METAL_EMBED_LIBRARY"] = "ON"
    elif files.SYSTEM == "macos":  # where it is on by default
        settings = dict.fromkeys(BACKENDS["metal"].switches, "OFF")
    if backend != "cpu":
        settings[find_switch(tree, backend)] = "ON"
    return settings


def _verify(build: Build) -> None:
    if not build.library.exists():
        raise Untestable("it built no shared libllama")
    if backend := BACKENDS.get(build.backend):
        libraries = [path for path in build.library.parent.iterdir() if not path.is_symlink()]
        if not any(backend.mark in path.read_bytes() for path in libraries):
            reason = f"its build holds no {backend.title} code, although that was asked for"
            raise Untestable(reason, build.log.read_text(encoding="utf-8"))


def build_full(
    cmake: CMake,
    tree: Tree,
    programs: Sequence[str],
    backend: str,
    toolkit: cuda.Toolkit | None,
    name: str,
    configured_as: Tree | None = None,
) -> Build:
    """With `configured_as`, it goes on in the folder of that tree's build, and is only a guess."""
    host = cmake.host
    compilers = digest(cmake.toolchain.key, toolkit and toolkit.key)

    def key_of(sources: Tree) -> str:
        return digest(cmake.key, compilers, sources.key, sorted(programs), backend)

    key, kept_from = key_of(tree), key_of(configured_as) if configured_as else ""

    def make(folder: Path) -> None:
        build = Build(folder, Level.FULL, backend)
        with (
            Progress(f"Compiling {name} (full {backend} build)") as progress,
            host.checkout(tree, "full", kept_from) as workspace,
            _reusing_objects(host, workspace, compilers) as launchers,
            contextlib.ExitStack() as stack,
        ):
            log = ""
            if not workspace.configured_for:
                defaults = compiling.RELOCATABLE | upstream.parts_for(programs)
                defaults |= toolkit.settings_for(tree) if toolkit else _switches(tree, backend)
                log = stack.enter_context(_configured(cmake, workspace, defaults | launchers))
                workspace.configured_for = kept_from or key
            targets = read_targets(workspace)
            named = {program: target_of(program, targets) for program in programs}
            roots = ["llama", *named.values()]
            log += cmake.build(workspace, roots, launchers, progress)
            build.log.write_text(log, encoding="utf-8")
            _gather_libraries(workspace, with_dependencies(roots, targets), build.library.parent)
            _gather_programs(workspace, {n: targets[t] for n, t in named.items()}, folder / "bin")
            _gather_shaders(workspace, build)
        write_headers(tree, folder / "include")
        _verify(build)
        host.counts["builds"] += 1

    entry = host.cache.ensure("builds", digest(key, kept_from) if kept_from else key, make)
    return Build(entry.path, Level.FULL, backend)
