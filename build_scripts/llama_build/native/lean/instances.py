"""Compile one instance of a CUDA template, where upstream's units hold hundreds."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import PurePosixPath

from llama_build import upstream
from llama_build.cache import digest
from llama_build.native.lean.plan import Unit
from llama_build.tree import File, Tree

_INSTANCE = re.compile(r"void (\w+)<.*>\(.*\)")
_HEADER = re.compile(rb'#include "(\.\./[^"]+)"')


def instances(units: Iterable[Unit], tree: Tree, reached: Iterable[str]) -> Mapping[Unit, File]:
    """A unit, and its text, for each symbol that is one. Its readable name is valid C++."""
    wanted = {symbol: found[1] for symbol in reached if (found := _INSTANCE.fullmatch(symbol))}
    by_path = {unit.path: unit for unit in units if upstream.CUDA_INSTANCES in unit.path}
    by_header: dict[str, Unit] = {}
    for path, text in sorted(tree.read(by_path.keys() & tree.files.keys() if wanted else ())):
        if included := _HEADER.search(text):
            by_header.setdefault(included[1].decode(), by_path[path])
    made = {}
    for header, unit in by_header.items():
        folder = PurePosixPath(unit.path).parent
        declared = b"".join(text for _, text in tree.read(_known(tree, folder, header)))
        for symbol, name in sorted(wanted.items()):
            if re.search(rf"template void {name}\b".encode(), declared):
                text = f'#include "{header}"\ntemplate {symbol};\n'.encode()
                made[replace(unit, pruned=f"{folder}/{digest(symbol)}.cu")] = File.of(text)
    return made


def _known(tree: Tree, folder: PurePosixPath, header: str) -> set[str]:
    return tree.files.keys() & {str(folder.parent / header.removeprefix("../"))}
