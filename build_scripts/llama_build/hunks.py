"""The difference between two trees, in parts that can be applied in any combination."""

import difflib
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from llama_build.tree import File, Tree


@dataclass(frozen=True)
class Hunk:
    path: str
    start: int | None
    """The index of the first old line. None if the file is taken whole, as a binary one is."""
    old: tuple[bytes, ...] = ()
    new: tuple[bytes, ...] = ()

    @property
    def diff(self) -> bytes:
        lines = [*(b"-" + line for line in self.old), *(b"+" + line for line in self.new)]
        return b"".join(line.removesuffix(b"\n") + b"\n" for line in lines)


class Difference:
    def __init__(self, old: Tree, new: Tree) -> None:
        self._old, self._new = old, new
        paths = old.differences(new)
        both = [
            path
            for path in paths
            if path in old.files
            and path in new.files
            and old.files[path].mode == new.files[path].mode
        ]
        self._lines = {path: data.splitlines(keepends=True) for path, data in old.read(both)}
        after = dict(new.read(both))
        self.hunks: list[Hunk] = []
        for path in paths:
            if path not in after or b"\0" in after[path]:
                self.hunks.append(Hunk(path, None))
                continue
            a, b = self._lines[path], after[path].splitlines(keepends=True)
            edits = difflib.SequenceMatcher(None, a, b).get_opcodes()
            self.hunks += [
                Hunk(path, i, tuple(a[i:j]), tuple(b[k:m]))
                for tag, i, j, k, m in edits
                if tag != "equal"
            ]

    def removes(self, hunk: Hunk) -> bool:
        return hunk.path not in self._new.files

    def apply(self, hunks: Iterable[Hunk]) -> Tree:
        """The old tree with only these hunks."""
        changes: dict[str, File | None] = {}
        edits = defaultdict(list)
        for hunk in hunks:
            if hunk.start is None:
                changes[hunk.path] = self._new.files.get(hunk.path)
            else:
                edits[hunk.path].append((hunk.start, hunk))
        for path, its_hunks in edits.items():
            lines = list(self._lines[path])
            for start, hunk in sorted(its_hunks, key=lambda edit: -edit[0]):
                lines[start : start + len(hunk.old)] = hunk.new
            changes[path] = File.of(b"".join(lines), self._old.files[path].mode)
        return self._old.changed(changes)
