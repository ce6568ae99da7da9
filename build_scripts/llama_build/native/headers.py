"""The headers that belong beside a built library."""

import re
from pathlib import Path

from llama_build.tree import Tree
from llama_build.upstream import PUBLIC_HEADER


def public_headers(tree: Tree) -> dict[str, str]:
    """The path of each header's text, by the header's name."""
    found = {Path(p).name: tree.follow(p) for p in sorted(filter(PUBLIC_HEADER.match, tree.files))}
    return {name: path for name, path in found.items() if path}


def public_functions(tree: Tree) -> list[str]:
    """Those of `llama.h`."""
    path = public_headers(tree).get("llama.h")
    text = b"".join(data for _, data in tree.read([path] if path else []))
    return sorted(set(re.findall(r"\b(llama_\w+)\s*\((?!\*)", text.decode("latin-1"))))


def write_headers(tree: Tree, folder: Path) -> None:
    folder.mkdir()
    paths = public_headers(tree)
    texts = dict(tree.read(set(paths.values())))
    for name, path in paths.items():
        (folder / name).write_bytes(texts[path])
