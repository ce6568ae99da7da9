"""Stand before `glslc` in a full build, and reuse a shader if all that it read is the same.

A Vulkan build compiles over a thousand shaders. Python would take a fifth as long to start as
`glslc` takes to compile one, so the stand-in is a shell script. To preprocess one takes nearly as
long as to compile it, so each is kept beside the checksums of its files.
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
from llama_build.tree import EXECUTABLE
from llama_build.workspace import Workspace, write_file

_SETTING = "Vulkan_GLSLC_EXECUTABLE"
_FIND_THE_TARGET = r"""
previous= target=
for word; do
    [ "$previous" = -o ] && target=$word
    previous=$word
done
case $target in *.spv) ;; *) exec "$glslc" "$@" ;; esac
"""
# Without -I, an `#include` can lead to one file only, so no new file can hide one that was read.
_SCRIPT = r"""
case " $*" in *" -I"*) exec "$glslc" "$@" ;; *" $source/"*) ;; *) exec "$glslc" "$@" ;; esac
previous= depfile=
for word; do
    shift
    case $previous,$word in
        -MF,*) depfile=$word ;;
        -o,* | *,-o | *,-MD | *,-MF) ;;
        *) set -- "$@" "${word#"$source"/}" ;;
    esac
    previous=$word
done
in_the_tree() (cd "$source" && "$@")
deliver() {
    cp "$1" "$target" || exit
    [ -n "$depfile" ] || return 0
    printf '%s:' "$target" > "$depfile"
    for file in $files; do printf ' %s' "$source/$file"; done >> "$depfile"
    echo >> "$depfile"
}

key=$(printf '%s\n' "$@" | sha256sum)
kept=$folder/${key%% *}
# Builds that run side by side meet the same shader at the same time. Not every system has flock.
exec 9>"$kept.lock"
flock 9 2>/dev/null
for sums in "$kept".*.sums; do
    if in_the_tree sha256sum --status -c "$sums" 2>/dev/null; then
        files=$(cut -c 67- "$sums")
        deliver "${sums%.sums}.spv"
        exit
    fi
done

new=$kept.new$$
messages=$(in_the_tree "$glslc" "$@" -o "$new" -MD -MT shader -MF "$new.d" 2>&1)
status=$?
[ -z "$messages" ] || printf '%s\n' "$messages" >&2
[ $status = 0 ] || exit $status
files=$(cut -d : -f 2- "$new.d")
deliver "$new"
# The generator takes any message for a failure, so a shader that gives one is not kept.
if [ -z "$messages" ] && in_the_tree sha256sum $files > "$new.d" 2>/dev/null; then
    key=$(sha256sum < "$new.d")
    mv "$new" "$kept.${key%% *}.spv" && mv "$new.d" "$kept.${key%% *}.sums"
fi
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
    write_file(path, os.fsencode(f"#!/bin/sh\n{settings}{_FIND_THE_TARGET}{script}"), EXECUTABLE)
    return {_SETTING: str(path)}


def _lend_what_is_cached(host: Host, kind: str, folder: Path) -> None:
    for key in host.cache.keys("shaders", kind):
        entry = host.cache.get("shaders", key)
        for sums in entry.path.glob("*.sums") if entry else ():
            for path in (sums.with_suffix(".spv"), sums):
                with contextlib.suppress(FileExistsError):
                    (folder / path.name).symlink_to(path)


def _cache_what_is_new(host: Host, kind: str, folder: Path) -> None:
    if finished := [path for path in folder.glob("*.sums") if not path.is_symlink()]:
        new = [*finished, *(path.with_suffix(".spv") for path in finished)]
        key = f"{kind}-{digest(sorted(path.name for path in new))}"

        def copy(target: Path) -> None:
            for path in new:
                shutil.copyfile(path, target / path.name)

        entry = host.cache.ensure("shaders", key, copy)
        host.counts["objects"] += len(finished)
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
    folder, source = host.cache.shared_scratch(f"shaders-{kind}"), str(workspace.source)
    with host.cache.making("shaders", kind):
        _lend_what_is_cached(host, kind, folder)
    try:
        yield stand_in(workspace, _SCRIPT, glslc=glslc, folder=str(folder), source=source)
    finally:
        with host.cache.making("shaders", kind):
            _cache_what_is_new(host, kind, folder)
