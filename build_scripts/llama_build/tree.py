"""A source tree as a table of paths and git blob ids, whose contents are read on demand."""

import hashlib
import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import cached_property
from typing import NamedTuple

from llama_build.cache import digest

Store = Callable[[Collection[str]], Iterable[tuple[str, bytes]]]
"""Yields the contents of the blobs with the given ids."""

REGULAR, EXECUTABLE, LINK = "100644", "100755", "120000"

# Two thirds of a tree's bytes, and nothing that a build or a conversion reads.
_IRRELEVANT = re.compile(r"(docs|media|benches)/|models/ggml-vocab|\.git(/|$)")


def is_relevant(path: str) -> bool:
    return not _IRRELEVANT.match(path)


def blob_id(data: bytes) -> str:
    return hashlib.sha1(b"blob %d\0" % len(data) + data, usedforsecurity=False).hexdigest()


class File(NamedTuple):
    id: str
    mode: str
    store: Store

    @classmethod
    def of(cls, data: bytes, mode: str = REGULAR) -> "File":
        return cls(blob_id(data), mode, lambda ids: [(blob, data) for blob in ids])


class Tree:
    """Immutable. Equal `key`s mean equal paths, modes and contents."""

    def __init__(self, files: Mapping[str, File]) -> None:
        self.files = {path: file for path, file in files.items() if is_relevant(path)}

    @cached_property
    def key(self) -> str:
        return digest(sorted((path, file.id, file.mode) for path, file in self.files.items()))

    @cached_property
    def by_name(self) -> dict[str, list[str]]:
        """The paths, by their last component."""
        paths = defaultdict(list)
        for path in sorted(self.files):
            paths[path.rpartition("/")[2]].append(path)
        return dict(paths)

    @cached_property
    def links(self) -> dict[str, str]:
        """The blob ids of the symbolic links, by path."""
        return {path: file.id for path, file in sorted(self.files.items()) if file.mode == LINK}

    def follow(self, path: str) -> str | None:
        """The path of the file that `path` is or leads to, if that is in the tree."""
        met = set()
        while path in self.links and path not in met:
            met.add(path)
            [(_, target)] = self.read([path])
            path = posixpath.normpath(posixpath.join(posixpath.dirname(path), os.fsdecode(target)))
        return path if path in self.files and path not in met else None

    @property
    def is_llama_cpp(self) -> bool:
        return "llama.h" in self.by_name or "ggml.c" in self.by_name

    def id_of(self, path: str) -> str | None:
        return self.files[path].id if path in self.files else None

    def read(self, paths: Iterable[str]) -> Iterator[tuple[str, bytes]]:
        """Yield contents in any order, asking each store once."""
        wanted: dict[Store, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
        for path in paths:
            wanted[self.files[path].store][self.files[path].id].append(path)
        for store, blobs in wanted.items():
            for blob, data in store(blobs):
                for path in blobs[blob]:
                    yield path, data

    def only(self, keep: Callable[[str], object]) -> "Tree":
        return Tree({path: file for path, file in self.files.items() if keep(path)})

    def changed(self, changes: Mapping[str, File | None]) -> "Tree":
        """This tree with some files replaced, added or (for None) removed."""
        return Tree({path: file for path, file in {**self.files, **changes}.items() if file})

    def differences(self, other: "Tree") -> list[str]:
        """The paths whose contents or modes differ."""
        ours, theirs = (
            {(path, file.id, file.mode) for path, file in tree.files.items()}
            for tree in (self, other)
        )
        return sorted({path for path, _, _ in ours ^ theirs})
