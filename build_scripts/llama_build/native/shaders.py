"""Stand before `glslc` in a full build, and reuse a shader if its preprocessed text is the same.

A Vulkan build compiles over a thousand shaders. Python would take a fifth as long to start as
`glslc` takes to compile one, so the stand-in is a shell script.
"""

import contextlib
import os
import re
import shlex
import shutil
from collections.abc import Iterator
from pathlib import Path

from llama_build.cache import digest
from llama_build.host import Host
from llama_build.system import files
from llama_build.workspace import Workspace

_SETTING = "Vulkan_GLSLC_EXECUTABLE"
_FIND_THE_TARGET = r"""
previous= target=
for word; do
    [ "$previous" = -o ] && target=$word
    previous=$word
done
case $target in *.spv) ;; *) exec "$glslc" "$@" ;; esac
"""
_SCRIPT = r"""
options=
for word; do
    case $word in /*) options="$options ${word##*/}" ;; *) options="$options $word" ;; esac
done
key=
"$glslc" "$@" -E 2>/dev/null && text=$(grep -v '^#line' "$target") &&
    key=$(printf '%s\n' "$options" "$text" | sha256sum)
rm -f "$target"
[ -n "$key" ] || exec "$glslc" "$@"
kept=$folder/${key%% *}.spv
# Builds that run side by side meet the same shader at the same time. Not every system has flock.
exec 9>"$kept.lock"
flock 9 2>/dev/null
[ -f "$kept" ] && exec cp "$kept" "$target"

# The generator takes any message for a failure, so a shader that gives one is not kept.
messages=$("$glslc" "$@" 2>&1)
status=$?
if [ -n "$messages" ]; then
    printf '%s\n' "$messages" >&2
elif [ $status = 0 ]; then
    cp "$target" "$kept.$$" && mv "$kept.$$" "$kept"
fi
exit $status
"""


def compiler_of(workspace: Workspace) -> str:
    """The one that CMake has found, if the build needs one."""
    settings = (workspace.build / "CMakeCache.txt").read_bytes()
    found = re.search(rf"(?m)^{_SETTING}:\w+=(.+)$", os.fsdecode(settings))
    return found[1] if found and os.path.isfile(found[1]) else ""


def identity(host: Host, glslc: str) -> str:
    status, version = os.stat(glslc), host.runner.run([glslc, "--version"]).log
    return digest(glslc, status.st_size, status.st_mtime_ns, version)


def stand_in(workspace: Workspace, script: str, **variables: str) -> dict[str, str]:
    """CMake's settings under which `script` makes each shader, as the file `$target`."""
    path = workspace.root / "glslc"
    settings = " ".join(f"{name}={shlex.quote(value)}" for name, value in variables.items())
    path.write_bytes(os.fsencode(f"#!/bin/sh\n{settings}{_FIND_THE_TARGET}{script}"))
    path.chmod(0o755)
    return {_SETTING: str(path)}


def _lend_what_is_cached(host: Host, kind: str, folder: Path) -> None:
    for key in host.cache.keys("shaders", kind):
        entry = host.cache.get("shaders", key)
        for path in entry.path.glob("*.spv") if entry else ():
            if not os.path.lexists(link := folder / path.name):
                link.symlink_to(path)


def _cache_what_is_new(host: Host, kind: str, folder: Path) -> None:
    if new := [path for path in folder.glob("*.spv") if not path.is_symlink()]:
        key = f"{kind}-{digest(sorted(path.name for path in new))}"

        def copy(target: Path) -> None:
            for path in new:
                shutil.copyfile(path, target / path.name)

        entry = host.cache.ensure("shaders", key, copy)
        host.counts["objects"] += len(new)
        for path in new:  # another build may be reading it, so it is replaced in one step
            (link := path.with_suffix(".link")).symlink_to(entry.path / path.name)
            link.replace(path)


@contextlib.contextmanager
def reusing_shaders(host: Host, workspace: Workspace) -> Iterator[dict[str, str]]:
    """The settings with which to configure once more, if the first time has found a `glslc`."""
    glslc = compiler_of(workspace)
    if not glslc or files.SYSTEM == "windows" or not shutil.which("sha256sum"):
        yield {}
        return
    kind = digest(identity(host, glslc), _SCRIPT)
    folder = host.cache.shared_scratch(f"shaders-{kind}")
    with host.cache.making("shaders", kind):
        _lend_what_is_cached(host, kind, folder)
    try:
        yield stand_in(workspace, _SCRIPT, glslc=glslc, folder=str(folder))
    finally:
        with host.cache.making("shaders", kind):
            _cache_what_is_new(host, kind, folder)
