"""The headers that belong beside a built library."""

import re
from pathlib import Path

from llama_build.tree import Tree

_PUBLIC = re.compile(r"((ggml/)?include/[\w-]+|llama|ggml(-alloc|-backend)?)\.h")


def public_headers(tree: Tree) -> list[str]:
    return sorted(filter(_PUBLIC.fullmatch, tree.files))


def write_headers(tree: Tree, folder: Path) -> None:
    folder.mkdir()
    for path, data in tree.read(public_headers(tree)):
        (folder / Path(path).name).write_bytes(data)
