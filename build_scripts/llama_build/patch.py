"""Apply a patch as people paste it: whole, or not at all."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from llama_build.errors import InputError, Untestable, blame_host, first_error
from llama_build.host import Host
from llama_build.tree import Tree, is_relevant
from llama_build.workspace import Workspace, read_file

_HUNK = re.compile(r"@@ -(\d+)(?:,(\d+))? \+(\d+)(?:,(\d+))? @@")
_BLIND_INSERTION = re.compile(r"^@@ -[1-9]\d*,0 ", re.M)
_PATH = re.compile(r"^(?:--- (?:a/)?|\+\+\+ (?:b/)?|(?:rename|copy) (?:from|to) )([^\t\n]+)", re.M)


def _starts_file(lines: list[str], at: int) -> bool:
    return lines[at].startswith("diff ") or (
        lines[at].startswith("--- ") and "".join(lines[at + 1 : at + 2]).startswith("+++ ")
    )


def _mend_hunk(lines: list[str], at: int, name: str, whole: bool) -> tuple[list[str], int, bool]:
    """Return the hunk at `at`, where it ends, and whether its end was cut off.

    `whole` says that the last of the lines had its newline.
    """
    header = _HUNK.match(lines[at])
    assert header
    old, new = promised = int(header[2] or 1), int(header[4] or 1)
    hunk: list[str] = []
    end = at + 1
    while end < len(lines) and not _starts_file(lines, end):
        line = lines[end] or " "  # editors strip the space of an empty context line
        if line[0] not in " +-\\" or (old <= 0 and new <= 0 and line[0] != "\\"):
            break
        old, new = old - (line[0] in " -"), new - (line[0] in " +")
        hunk.append(line)
        end += 1
    following = lines[end] if end < len(lines) else ""
    overflow = following.startswith(("+", "-")) and following.strip() != "--"
    # Missing context is harmless, but missing changes would make half a patch.
    if old != new or (overflow and not _starts_file(lines, end)):
        raise InputError(f"{name}, line {at + 1}: this hunk has lost or gained changed lines")
    if (
        old
        and following
        and not following.startswith(("@@", "```"))
        and not _starts_file(lines, end)
    ):
        raise InputError(f"{name}, line {end + 1}: this line of a hunk has lost its first column")
    changes = [line for line in hunk if line[0] in "+-"]
    if not changes or (old and end == len(lines) and hunk[-1] == changes[-1] and not whole):
        raise InputError(f"{name}, line {at + 1}: this hunk is cut off before its changes end")
    recounted = f"@@ -{header[1]},{promised[0] - old} +{header[3]},{promised[1] - new} @@"
    return [recounted, *hunk], end, old > 0


@dataclass(frozen=True)
class Patch:
    name: str
    text: str
    """Mended for `git apply`."""
    cut_off: bool = False
    unanchored: bool = False
    """Some hunk lacks context, which git would take to mean the start or end of the file."""

    @classmethod
    def parse(cls, text: str, name: str = "patch") -> "Patch":
        lines = text.replace("\r\n", "\n").rstrip("\n").split("\n")
        mended, at, hunks, cut_off, bare = [], 0, 0, False, False
        while at < len(lines):
            if _HUNK.match(lines[at]):
                hunk, at, short = _mend_hunk(lines, at, name, text.endswith("\n"))
                mended += hunk
                hunks, cut_off = hunks + 1, cut_off or short
                bare |= {line[0] for line in hunk[1:]} - {"+", "\\"} == {"-"}
            else:
                if lines[at].strip() and (mended or _starts_file(lines, at)):
                    mended.append(lines[at])
                at += 1
        if not hunks and not any(line.startswith("rename from ") for line in mended):
            raise InputError(f"{name} holds no unified diff")
        if not _starts_file(mended, 0):
            raise InputError(f"{name} does not say which file it changes")
        return cls(name, "\n".join(mended) + "\n", cut_off, cut_off or bare)

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> "Patch":
        try:
            text = Path(path).read_bytes().decode("utf-8-sig", errors="surrogateescape")
        except OSError as error:
            raise InputError(f"cannot read the patch {path}: {error.strerror}") from error
        return cls.parse(text, os.fspath(path))

    def apply(self, host: Host, tree: Tree) -> Tree:
        """Return the patched tree, or raise `Untestable`."""
        if _BLIND_INSERTION.search(self.text):
            raise Untestable(
                f"{self.name} does not apply: it adds lines with no context to place them by"
            )
        paths = set(_PATH.findall(self.text)) - {"/dev/null"}
        options = ["--whitespace=nowarn", *["--unidiff-zero"] * self.unanchored]
        options += [f"--exclude={path}" for path in paths if not is_relevant(path)]
        if not re.search(r"^(--- a/|\+\+\+ b/|diff --git a/)", self.text, re.MULTILINE):
            options.append("-p0")
        with host.cache.temporary() as folder:
            workspace = Workspace(folder)
            before = tree.only(lambda path: path in paths)
            workspace.sync(before)
            done = host.runner.run(
                ["git", "apply", *options],
                cwd=workspace.source,
                env={"GIT_CEILING_DIRECTORIES": str(folder), "LC_ALL": "C"},
                stdin=self.text.encode(errors="surrogateescape"),
            )
            blame_host("git apply", done.status, done.log)
            if done.status:
                raise Untestable(f"{self.name} does not apply: {first_error(done.log)}", done.log)
            found = [
                str(path.relative_to(workspace.source)) for path in workspace.source.rglob("*")
            ]
            return tree.changed(
                {p: read_file(workspace.source / p) for p in {*before.files, *found}}
            )
