"""Run CMake on a workspace, and read what it would build."""

import json
import os
import re
import uuid
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from llama_build import upstream
from llama_build.cache import digest
from llama_build.errors import HostError, Untestable, blame_disk, blame_host, blame_log, first_error
from llama_build.host import Host
from llama_build.native.toolchain import Toolchain
from llama_build.native.variables import build_variables
from llama_build.native.workarounds import Workaround
from llama_build.progress import Progress
from llama_build.workspace import Workspace

_ALWAYS = {
    "CMAKE_BUILD_TYPE": "Release",
    "BUILD_SHARED_LIBS": "ON",
    "CMAKE_EXPORT_COMPILE_COMMANDS": "ON",
    "GGML_CCACHE": "OFF",  # objects are reused by `launcher`, alike for every era
    "LLAMA_CCACHE": "OFF",
}
_NAMES_A_TOOL = re.compile(r"COMPILER|EXECUTABLE|PROGRAM|^(CC|ASM|OBJC|RC|NVCC_CCBIN|[A-Z]*CXX)$")
_NINJAS_COUNT = re.compile(rb"^\[(\d+)/(\d+)\] ", re.MULTILINE)
# Of the backends' own needs. A package that an old tree merely likes to have has a workaround.
# The words are those of CMake's modules, and of each backend's CMakeLists.txt.
_LACKS_A_PACKAGE = re.compile(
    r"Could NOT find (Vulkan|CUDAToolkit).*|No CMAKE_\w+_COMPILER could be found|No CUDA toolset"
    r"|Could not find a package configuration file provided by\s+\S+|Failed to find \w+ root"
    r"|Could not find (FOUNDATION_LIBRARY|METAL\w*_FRAMEWORK)|compiler lacks SYCL support"
    r"|((vulkan|spirv|cub)/\S+|nvml\.h): No such file|Not detect ENV \S+|glslc not found"
    r"|'\w+' is not a member of 'vk'|no (member|type) named '\w+' in namespace 'vk'"
    r"|oneDNN \(DNNL\) was requested|it\s+is\s+a\s+CPU-only\s+build|Failed to \w+ a default HIP \w+"
    r"|does\s+not\s+contain\s+the\s+HIP\s+runtime|is\s+set\s+to\s+the\s+hipcc\s+wrapper"
    r"|The (CUDA|HIP) compiler\s+\S+\s+is\s+not\s+able\s+to\s+compile"
)

Targets = Mapping[str, Any]


class MissingPackage(HostError):
    """CMake or the compiler lacks part of a backend's toolkit."""


def blame_packages(log: str) -> None:
    if lacking := _LACKS_A_PACKAGE.search(log):
        raise MissingPackage(" ".join(lacking[0].split()))


@dataclass(frozen=True)
class CMake:
    """One way of configuring. A failure is `Untestable` unless the machine is to blame."""

    host: Host
    toolchain: Toolchain
    defines: Mapping[str, str]
    workarounds: Sequence[Workaround] = ()
    _this_run: str = field(default_factory=lambda: uuid.uuid4().hex)

    @property
    def outside_files(self) -> list[str]:
        """The user's own files that the settings name. What those read in turn cannot be known."""
        settings = build_variables() | dict(self.defines)
        words = [*self.toolchain.cc[1:], *self.toolchain.cxx[1:]]
        for name, value in settings.items():
            if not _NAMES_A_TOOL.search(name):
                words += [value, *re.split(r"[\s;,=@\"']|-include", value)]
        return sorted({word for word in words if os.path.isabs(word) and os.path.isfile(word)})

    @property
    def key(self) -> str:
        """With outside files, nothing is taken for the same as in an earlier run."""
        outside = [(self._this_run, os.stat(path).st_mtime_ns) for path in self.outside_files]
        return digest(self.toolchain.key, sorted(self.defines.items()), self.workarounds, outside)

    def configure(self, workspace: Workspace, defaults: Mapping[str, str]) -> str:
        cures = {w.variable: w.value for w in self.workarounds if not w.variable.endswith("FLAGS")}
        wants_web_ui = any(name in self.defines for name in upstream.WEB_UI_DOWNLOADS)
        defines = {
            **_ALWAYS,
            **({} if wants_web_ui else dict.fromkeys(upstream.WEB_UI_DOWNLOADS, "OFF")),
            **defaults,
            **cures,
            **self.defines,
        }
        # The system's own generator, which is Visual Studio's, would prepare four kinds of build.
        generator = [f"-DCMAKE_CONFIGURATION_TYPES={defines['CMAKE_BUILD_TYPE']}"]
        if self.toolchain.cxx:
            generator = ["-GNinja", f"-DCMAKE_MAKE_PROGRAM={self.toolchain.ninja.as_posix()}"]
            for language, tool in (("C", self.toolchain.cc), ("CXX", self.toolchain.cxx)):
                words = [Path(tool[0]).as_posix(), *tool[1:]]
                defines[f"CMAKE_{language}_COMPILER"] = ";".join(words)
        query = workspace.build / ".cmake/api/v1/query/codemodel-v2"
        query.parent.mkdir(parents=True, exist_ok=True)
        query.touch()
        settings = [f"-D{name}={value}" for name, value in defines.items()]
        log = self._run(workspace, *generator, "-Ssource", "-Bbuild", *settings)
        # A trial build that this machine spoils only turns a feature off, without a word.
        for trials in workspace.build.glob("CMakeFiles/CMakeConfigureLog.yaml"):
            blame_log("CMake", trials.read_text(errors="replace"))
        return log

    def build(
        self,
        workspace: Workspace,
        targets: Sequence[str],
        variables: Mapping[str, str],
        progress: Progress | None = None,
    ) -> str:
        """Unlike settings, `variables` reach a project inside the tree's, such as a generator's."""

        def count_units(output: bytes) -> None:
            for done, total in _NINJAS_COUNT.findall(output):
                if progress:
                    progress.update(int(done), int(total))

        kind = self.defines.get("CMAKE_BUILD_TYPE", _ALWAYS["CMAKE_BUILD_TYPE"])
        options = ["--config", kind, f"-j{self.host.jobs}"]
        arguments = ["--build", "build", *options, "--target", *targets]
        return self._run(workspace, *arguments, variables=variables, on_output=count_units)

    def _run(
        self,
        workspace: Workspace,
        *arguments: str,
        variables: Mapping[str, str] | None = None,
        on_output: Callable[[bytes], None] | None = None,
    ) -> str:
        env = {
            **self.toolchain.variables,
            **(variables or {}),
            "LC_ALL": "C",
            "NINJA_STATUS": "[%f/%t] ",
            # No enclosing repository may lend the build its commit id.
            "GIT_CEILING_DIRECTORIES": str(workspace.root),
            # If the user's compiler is ccache: its direct mode misses a header that hides another.
            "CCACHE_NODIRECT": "1",
            # Vulkan's shader generator is a project of its own, which is not told where Ninja is.
            "PATH": f"{os.environ.get('PATH', '')}{os.pathsep}{self.toolchain.ninja.parent}",
        }
        for cure in self.workarounds:
            if cure.variable.endswith("FLAGS"):
                before = env.get(cure.variable, os.environ.get(cure.variable, ""))
                env[cure.variable] = f"{before} {cure.value}"
        command: list[str | Path] = [self.toolchain.cmake, *arguments]
        done = self.host.runner.run(command, cwd=workspace.root, env=env, on_output=on_output)
        blame_host("the build", done.status, done.log)
        blame_disk("the build", workspace.root)  # CMake cuts its files short without a word
        if done.status:
            self.toolchain.check()
            blame_packages(done.log)
            cause = first_error(done.log.replace(f"{workspace.source}{os.sep}", ""))
            raise Untestable(f"it does not build: {cause}", done.log)
        return done.log


def read_targets(workspace: Workspace) -> dict[str, Any]:
    """CMake's description of each target, by name."""
    reply = workspace.build / ".cmake/api/v1/reply"

    def read(name: str | Path) -> Any:
        return json.loads((reply / name).read_bytes())

    model = read(read(max(reply.glob("index-*.json")))["reply"]["codemodel-v2"]["jsonFile"])
    [configuration] = model["configurations"]
    return {target["name"]: read(target["jsonFile"]) for target in configuration["targets"]}


def target_of(name: str, targets: Targets) -> str:
    """This tree's target for a program's current name."""
    for candidate in upstream.targets_of(name):
        if targets.get(candidate, {}).get("type") == "EXECUTABLE":
            return candidate
    raise Untestable(f"it has no program named {name}")


def with_dependencies(roots: Collection[str], targets: Targets) -> list[Any]:
    by_id = {target["id"]: target for target in targets.values()}
    needed = [targets[name] for name in roots]
    for target in needed:
        more = (by_id.get(dependency["id"]) for dependency in target.get("dependencies", ()))
        needed += [other for other in more if other and other not in needed]
    return needed
