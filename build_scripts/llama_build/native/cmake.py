"""Run CMake on a workspace, and read what it would build."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llama_build.cache import digest
from llama_build.errors import Untestable, blame_host, first_error
from llama_build.host import Host
from llama_build.native.toolchain import Toolchain
from llama_build.native.workarounds import Workaround
from llama_build.workspace import Workspace

_ALWAYS = {
    "CMAKE_BUILD_TYPE": "Release",
    "BUILD_SHARED_LIBS": "ON",
    "CMAKE_EXPORT_COMPILE_COMMANDS": "ON",
    "GGML_CCACHE": "OFF",  # the full build sets ccache up itself, alike for every era
    "LLAMA_CCACHE": "OFF",
}
LIBRARY_ONLY = {
    f"LLAMA_BUILD_{part}": "OFF"
    for part in ("COMMON", "TESTS", "EXAMPLES", "TOOLS", "SERVER", "APP")
}


@dataclass(frozen=True)
class CMake:
    """One way of configuring. A failure is `Untestable` unless the machine is to blame."""

    host: Host
    toolchain: Toolchain
    defines: Mapping[str, str]
    workarounds: Sequence[Workaround] = ()

    @property
    def key(self) -> str:
        return digest(self.toolchain.key, sorted(self.defines.items()), self.workarounds)

    def configure(self, workspace: Workspace, defaults: Mapping[str, str], *extra: str) -> str:
        """Configure from nothing, so that no setting of another revision lingers."""
        cures = {w.variable: w.value for w in self.workarounds if not w.variable.endswith("FLAGS")}
        defines = {
            "CMAKE_MAKE_PROGRAM": self.toolchain.ninja,
            "CMAKE_C_COMPILER": self.toolchain.cc,
            "CMAKE_CXX_COMPILER": self.toolchain.cxx,
            **_ALWAYS,
            **defaults,
            **cures,
            **self.defines,
        }
        query = workspace.build / ".cmake/api/v1/query/codemodel-v2"
        query.parent.mkdir(parents=True, exist_ok=True)
        query.touch()
        settings = [f"-D{name}={value}" for name, value in defines.items()]
        return self._run(workspace, "--fresh", "-GNinja", "-Ssource", "-Bbuild", *settings, *extra)

    def build(self, workspace: Workspace, targets: Sequence[str]) -> str:
        return self._run(workspace, "--build", "build", f"-j{self.host.jobs}", "--target", *targets)

    def _run(self, workspace: Workspace, *arguments: str) -> str:
        env = {
            "LC_ALL": "C",
            # No enclosing repository may lend the build its commit id.
            "GIT_CEILING_DIRECTORIES": str(workspace.root),
            "CCACHE_BASEDIR": str(workspace.root),
            "CCACHE_NOHASHDIR": "1",
        }
        for cure in self.workarounds:
            if cure.variable.endswith("FLAGS"):
                before = env.get(cure.variable, os.environ.get(cure.variable, ""))
                env[cure.variable] = f"{before} {cure.value}"
        done = self.host.runner.run([self.toolchain.cmake, *arguments], cwd=workspace.root, env=env)
        blame_host("the build", done.status, done.log)
        if done.status:
            self.toolchain.check()
            raise Untestable(f"it does not build: {first_error(done.log)}", done.log)
        return done.log


def read_targets(workspace: Workspace) -> dict[str, Any]:
    """CMake's description of each target, by name."""
    reply = workspace.build / ".cmake/api/v1/reply"

    def read(name: str | Path) -> Any:
        return json.loads((reply / name).read_bytes())

    model = read(read(max(reply.glob("index-*.json")))["reply"]["codemodel-v2"]["jsonFile"])
    return {t["name"]: read(t["jsonFile"]) for t in model["configurations"][0]["targets"]}
