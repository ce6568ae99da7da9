"""Cache a step by the files that it really read.

A step's entry records each file's blob id. It is reused for any tree in which those files are
the same and no new file has a name that the step looked for.
"""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from llama_build.cache import Cache, Entry, digest
from llama_build.tree import Tree


def _namesakes(tree: Tree, names: Iterable[str]) -> str:
    return digest([tree.by_name[name] for name in names if name in tree.by_name])


def record_inputs(tree: Tree, paths: Iterable[str], names: Iterable[str] = ()) -> dict[str, Any]:
    """`names` are the file names that a search path was walked for, system headers included."""
    looked_for = sorted(set(names))
    return {
        "files": {path: tree.id_of(path) for path in sorted(paths)},
        "names": looked_for,
        "namesakes": _namesakes(tree, looked_for),
    }


def find(cache: Cache, kind: str, step: str, tree: Tree) -> Entry | None:
    for key in sorted(cache.keys(kind, step)):
        inputs = (cache.peek(kind, key) or {}).get("inputs")
        if (
            inputs
            and all(tree.id_of(path) == blob for path, blob in inputs["files"].items())
            and _namesakes(tree, inputs["names"]) == inputs["namesakes"]
            and (entry := cache.get(kind, key))
        ):
            return entry
    return None


def ensure(
    cache: Cache, kind: str, step: str, tree: Tree, make: Callable[[Path], dict[str, Any]]
) -> Entry:
    """`make` fills a folder and returns facts, with `record_inputs` under `inputs`."""
    if entry := find(cache, kind, step, tree):
        return entry
    with cache.temporary() as folder:
        facts = make(folder)
        return cache.put(kind, f"{step}-{digest(facts['inputs'])}", folder, facts)
