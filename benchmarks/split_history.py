"""A history of real edits: what differs between two releases, split into commits.

Files of one stem make a commit. One that touches the library is made only if the library then
compiles and links, and what never does by itself comes in one last commit. The others, which the
library's build does not read, are spread among those at random.
"""

import json
import os
import random
import re
import shutil
import subprocess
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from history import FAULTS, Commit
from llama_build import upstream
from support.repos import write_release

OLD, NEW = "0.3.35", "0.3.36"
_LIBRARY = re.compile(
    r"CMakeLists|(src|include|cmake)/|ggml/(CMakeLists|cmake/|include/|src/(ggml-cpu/|[^/]*$))"
)
_PASSES = 2


def _release(work: Path, version: str) -> Path:
    if not (work / version).exists():
        write_release(version, work / version)
    return work / version


def _contents(path: Path) -> bytes | None:
    return path.read_bytes() if path.is_file() else None


def _groups(old: Path, new: Path) -> list[list[str]]:
    groups = defaultdict(list)
    paths = {path.relative_to(tree) for tree in (old, new) for path in tree.rglob("*")}
    for path in sorted(paths):
        if _contents(old / path) != _contents(new / path):
            groups[path.with_suffix("")].append(path.as_posix())
    return list(groups.values())


class _Trials:
    def __init__(self, folder: Path, old: Path) -> None:
        shutil.rmtree(folder, ignore_errors=True)
        self._folder, self._source = folder, shutil.copytree(old, folder / "source")

    def take(self, paths: list[str], release: Path) -> None:
        for path in paths:
            (target := self._source / path).unlink(missing_ok=True)
            if (data := _contents(release / path)) is not None:
                target.parent.mkdir(parents=True, exist_ok=True)
                target.write_bytes(data)

    def builds(self, changed: list[str]) -> bool:
        """The changed units go first, since they are the likeliest to fail."""
        settings = upstream.parts_for([]) | {"CMAKE_SHARED_LINKER_FLAGS": "-Wl,--no-undefined"}
        settings |= {f"CMAKE_{language}_FLAGS_RELEASE": "-O0 -w" for language in ("C", "CXX")}
        options = [f"-D{name}={value}" for name, value in settings.items()]
        if not self._run("cmake", "-GNinja", "-Ssource", "-Bbuild", *options):
            return False
        known = (self._folder / "build/build.ninja").read_text()
        units = [self._source / path for path in changed if path.endswith((".c", ".cpp"))]
        first = [f"{unit}^" for unit in units if f" {unit} " in known]
        return self._run("ninja", "-Cbuild", *first) and self._run("ninja", "-Cbuild")

    def _run(self, *command: str) -> bool:
        env = os.environ | {"CCACHE_DIR": str(self._folder / "ccache")}
        done = subprocess.run(command, cwd=self._folder, env=env, capture_output=True)
        return not done.returncode


def _in_an_order_that_builds(work: Path, pending: list[list[str]]) -> list[list[str]]:
    old, new = _release(work, OLD), _release(work, NEW)
    trials, done = _Trials(work / "splitting", old), []
    assert trials.builds([])
    for _ in range(_PASSES):
        for group in pending[:]:
            trials.take(group, new)
            if trials.builds(group):
                done.append(group)
                pending.remove(group)
            else:
                trials.take(group, old)
    return [*done, [path for group in pending for path in group]]


def split(work: Path, fault_name: str, seed: int) -> Iterator[Commit]:
    """The commits from `OLD` to `NEW`, and among them one with the tag `fault-NAME`."""
    old, new, kept = _release(work, OLD), _release(work, NEW), work / "split.json"
    groups = _groups(old, new)
    random.Random(0).shuffle(groups)
    others = [group for group in groups if not _LIBRARY.match(group[0])]
    if not kept.exists():
        library = [group for group in groups if group not in others]
        kept.write_text(json.dumps(_in_an_order_that_builds(work, library)))
    rng, fault, commits = random.Random(seed), FAULTS[fault_name], json.loads(kept.read_text())
    for group in (*others, None):
        commits.insert(rng.randint(0, len(commits)), group)
    text, has_the_fault = (old / fault.path).read_text(), False
    for group in commits:
        changed = {path: _contents(new / path) for path in group or ()}
        text = (new / fault.path).read_text() if fault.path in changed else text
        has_the_fault |= group is None
        if has_the_fault and (group is None or fault.path in changed):
            changed[fault.path] = fault.planted_in(text).encode()
        yield changed, f"fault-{fault_name}" * (group is None)
