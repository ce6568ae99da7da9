"""The ordinary Release build, gathered into a folder that works from anywhere."""

import logging
import shutil
import sys
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from llama_build.cache import digest
from llama_build.errors import Untestable
from llama_build.native import cuda
from llama_build.native.cmake import LIBRARY_ONLY, CMake, read_targets
from llama_build.native.headers import write_headers
from llama_build.native.options import Build, Level
from llama_build.tree import Tree

logger = logging.getLogger(__name__)

_ORIGIN = "@loader_path" if sys.platform == "darwin" else "$ORIGIN"
_RELOCATABLE = {
    "CMAKE_BUILD_WITH_INSTALL_RPATH": "ON",
    "CMAKE_INSTALL_RPATH": f"{_ORIGIN};{_ORIGIN}/../lib",
    "CMAKE_INSTALL_RPATH_USE_LINK_PATH": "ON",
}
# Programs that did more than gain the `llama-` prefix.
_EARLIER_NAMES = {"llama-cli": ["main"], "llama-completion": ["llama-cli", "main"]}


def _program(name: str, targets: Mapping[str, Any]) -> str:
    """This tree's target for a program's current name."""
    for candidate in (name, *_EARLIER_NAMES.get(name, ()), name.removeprefix("llama-")):
        if targets.get(candidate, {}).get("type") == "EXECUTABLE":
            return candidate
    raise Untestable(f"it has no program named {name}")


def _needed(roots: Collection[str], targets: Mapping[str, Any]) -> list[Any]:
    by_id = {target["id"]: target for target in targets.values()}
    needed = [targets[name] for name in roots]
    for target in needed:
        more = (by_id.get(dependency["id"]) for dependency in target.get("dependencies", ()))
        needed += [other for other in more if other and other not in needed]
    return needed


def build_full(
    cmake: CMake, tree: Tree, programs: Sequence[str], toolkit: cuda.Toolkit | None
) -> Build:
    host = cmake.host

    def make(folder: Path) -> None:
        defaults = {**_RELOCATABLE, **({"LLAMA_BUILD_TESTS": "OFF"} if programs else LIBRARY_ONLY)}
        if toolkit:
            toolkit.check()
            defaults |= toolkit.defines(tree)
        if ccache := shutil.which("ccache"):
            defaults |= {f"CMAKE_{name}_COMPILER_LAUNCHER": ccache for name in ("C", "CXX", "CUDA")}
        logger.info("Making a full %s build; this takes minutes", "CUDA" if toolkit else "CPU")
        with host.checkout(tree, f"full {cmake.key} {bool(toolkit)}") as workspace:
            log = cmake.configure(workspace, defaults)
            targets = read_targets(workspace)
            named = {name: _program(name, targets) for name in programs}
            roots = ["llama", *named.values()]
            (folder / "build.log").write_text(log + cmake.build(workspace, roots))
            (folder / "lib").mkdir()
            for target in _needed(roots, targets):
                if target["type"] in ("SHARED_LIBRARY", "MODULE_LIBRARY"):
                    built = workspace.build / target["artifacts"][0]["path"]
                    for path in built.parent.glob(built.name.partition(".")[0] + ".*"):
                        if path.resolve() == built.resolve():  # the file and its version links
                            shutil.copy2(path, folder / "lib", follow_symlinks=False)
            for name, target in named.items():
                (folder / "bin").mkdir(exist_ok=True)
                built = workspace.build / targets[target]["artifacts"][0]["path"]
                shutil.copy2(built, folder / "bin" / name)
        write_headers(tree, folder / "include")
        if not Build(folder, Level.FULL).library.exists():
            raise Untestable("it built no shared libllama")
        if toolkit and not any(map(cuda.holds_cuda_code, (folder / "lib").iterdir())):
            raise Untestable("its build holds no CUDA code, although CUDA was asked for", log)
        host.counts["builds"] += 1

    key = digest(cmake.key, tree.key, sorted(programs), toolkit and toolkit.key)
    return Build(host.cache.ensure("builds", key, make).path, Level.FULL)
