"""Cache a compilation by the files that it really read.

An entry records each file's blob id. It is reused for a tree in which those files are the same and
every `#include` must lead to them again: the links are the same, and no file has come or gone that
has a name which the compiler looked for. If what it reads cannot be told, it serves one tree only.
"""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from llama_build.cache import Cache, Entry, digest
from llama_build.tree import Tree


def _surroundings(tree: Tree, names: Iterable[str]) -> str:
    namesakes = [tree.by_name[name] for name in names if name in tree.by_name]
    return digest(namesakes, tree.links)


def record_inputs(
    tree: Tree, paths: Iterable[str], names: Iterable[str], complete: bool
) -> dict[str, Any]:
    """`names` are the file names that a search path was walked for, system headers included."""
    looked_for = sorted(set(names))
    return {
        "files": {path: tree.id_of(path) for path in sorted(paths)},
        "names": looked_for,
        "surroundings": _surroundings(tree, looked_for),
        "only_tree": None if complete else tree.key,
    }


def _are_the_same(inputs: dict[str, Any], tree: Tree) -> bool:
    if inputs["only_tree"]:
        return bool(inputs["only_tree"] == tree.key)
    if any(tree.id_of(path) != blob for path, blob in inputs["files"].items()):
        return False
    return bool(_surroundings(tree, inputs["names"]) == inputs["surroundings"])


def find(cache: Cache, step: str, tree: Tree) -> Entry | None:
    for key in sorted(cache.keys("objects", step)):
        facts = cache.peek("objects", key)
        if facts and _are_the_same(facts["inputs"], tree) and (entry := cache.get("objects", key)):
            return entry
    return None


def ensure(cache: Cache, step: str, tree: Tree, make: Callable[[Path], dict[str, Any]]) -> Entry:
    """`make` fills a folder and returns facts, with `record_inputs` under `inputs`."""
    if entry := find(cache, step, tree):
        return entry
    with cache.temporary() as folder:
        facts = make(folder)
        return cache.put("objects", f"{step}-{digest(facts['inputs'])}", folder, facts)
