"""Apply a patch as people paste it: whole, or not at all."""

import codecs
import os
import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from llama_build.diffs import FileChange, read_diff
from llama_build.errors import InputError, Untestable, blame_host, first_error
from llama_build.host import Host
from llama_build.tree import EXECUTABLE, LINK, REGULAR, File, Tree, is_relevant

_BLIND_INSERTION = re.compile(r"@@ -[1-9]\d*,0 ")
_MODEL_FILE = re.compile(r"models/.*\.gguf")
_SCRATCH_NAME = "patched-file"


def _needs_content(change: FileChange) -> bool:
    """Whether a build or a conversion could read the file that this change leaves."""
    if change.new is None or not is_relevant(change.new):
        return False
    return not (change.lacks_data and _MODEL_FILE.fullmatch(change.new))


@dataclass(frozen=True)
class Patch:
    name: str
    text: str
    """The patch's text, mended for `git apply`."""
    cut_off: bool = False
    unanchored: bool = False
    """Some hunk lacks context, which git would take to mean the start or end of the file."""

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> "Patch":
        try:
            data = Path(path).read_bytes()
        except OSError as error:
            raise InputError(f"cannot read the patch {path}: {error.strerror}") from error
        if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            raise InputError(f"{path} is UTF-16: save it as UTF-8, or use git diff --output")
        name = os.fspath(path)
        diff = read_diff(data.decode("utf-8-sig", errors="surrogateescape"), name)
        for change in (change for commit in diff.commits for change in commit):
            if change.lacks_data and _needs_content(change):
                raise InputError(
                    f"{name} changes the binary file {change.new} but does not hold its"
                    " bytes: use git diff --binary, or a pull request's .patch"
                )
        return cls(name, diff.text, diff.cut_off, diff.unanchored)

    def apply(self, host: Host, tree: Tree) -> Tree:
        """Return the patched tree, or raise `Untestable`."""
        commits = read_diff(self.text, self.name).commits
        # One request for all that is read, since a partial clone fetches once a request.
        edited = {change.old for commit in commits for change in commit if change.body}
        contents = tree.read(path for path in tree.files if path in edited)
        tree = tree.changed({path: File.of(data, tree.files[path].mode) for path, data in contents})
        for commit in commits:
            tree = self._apply_commit(host, tree, commit)
        return tree

    def _misfit(self, cause: str, log: str = "") -> Untestable:
        return Untestable(f"{self.name} does not apply: {cause}", log)

    def _apply_commit(self, host: Host, parent: Tree, changes: list[FileChange]) -> Tree:
        tree = parent
        added = []
        for change in changes:
            # git describes a copy by its source as it was before the commit's other changes.
            source = parent if change.is_copy and change.old in parent.files else tree
            file = self._changed_file(host, source, change)
            if change.old and change.old != change.new and not change.is_copy:
                tree = tree.changed({change.old: None})
            if change.new and file:
                if change.new not in tree.files:
                    added.append(change.new)
                elif change.new != change.old:
                    raise self._misfit(f"{change.new} already exists")
                tree = tree.changed({change.new: file})
        for path in added:
            self._check_place(tree, path)
        return tree

    def _check_place(self, tree: Tree, path: str) -> None:
        name = PurePosixPath(path)
        if name.is_absolute() or ".." in name.parts or str(name) != path:
            raise self._misfit(f"{path} is not a path inside the tree")
        below_a_file = any(str(folder) in tree.files for folder in name.parents)
        if below_a_file or any(other.startswith(f"{path}/") for other in tree.files):
            raise self._misfit(f"{path} needs a file and a folder to have one name")

    def _changed_file(self, host: Host, tree: Tree, change: FileChange) -> File | None:
        """What a change makes of its file; None if the tree is to hold none."""
        if change.new is None:
            self._check_removal(host, tree, change)
            return None
        if not _needs_content(change):
            return None
        if change.old in tree.files:
            file = tree.files[change.old]
        elif change.old is None or (change.body and change.body[0].startswith("@@ -0,0 ")):
            file = File.of(b"")
        else:
            raise self._misfit(f"there is no {change.old}")
        mode = change.mode or file.mode
        if mode not in (REGULAR, EXECUTABLE, LINK):
            raise self._misfit(f"{change.new} gets the mode {mode}, which is not a file's")
        if not change.body:
            return file._replace(mode=mode)
        return File.of(self._edit(host, file, change), mode)

    def _check_removal(self, host: Host, tree: Tree, change: FileChange) -> None:
        if change.old is None or not is_relevant(change.old):
            return
        if change.old not in tree.files:
            raise self._misfit(f"there is no {change.old}")
        file = tree.files[change.old]
        if change.body:
            fits = self._edit(host, file, change) == b""
        else:
            fits = file.id.startswith(change.blobs.partition("..")[0])
        if not fits:
            raise self._misfit(f"{change.old} is not the file that it removes")

    def _edit(self, host: Host, file: File, change: FileChange) -> bytes:
        """Have git apply one file's hunks, under a name that needs no quoting and no prefix."""
        if any(map(_BLIND_INSERTION.match, change.body)):
            raise self._misfit("it adds lines with no context to place them by")
        header = [f"diff --git a/{_SCRATCH_NAME} b/{_SCRATCH_NAME}"]
        if change.body[0].startswith("@@"):
            header += [f"--- a/{_SCRATCH_NAME}", f"+++ b/{_SCRATCH_NAME}"]
        else:  # git checks a binary file's id before and after
            header.append(f"index {file.id}..{change.blobs.partition('..')[2]}")
            if change.old and not change.blobs.startswith(file.id):
                raise self._misfit(f"{change.old} is not the binary file that it changes")
        command = ["git", "-c", "core.autocrlf=false", "apply", "--whitespace=nowarn"]
        if self.unanchored:
            command.append("--unidiff-zero")
        with host.cache.temporary() as folder:
            scratch = folder / _SCRATCH_NAME
            scratch.write_bytes(dict(file.store([file.id]))[file.id])
            done = host.runner.run(
                command,
                cwd=folder,
                env={"GIT_CEILING_DIRECTORIES": str(folder.parent), "LC_ALL": "C"},
                stdin="\n".join([*header, *change.body, ""]).encode(errors="surrogateescape"),
            )
            blame_host("git apply", done.status, done.log)
            if done.status:
                log = done.log.replace(_SCRATCH_NAME, change.old or change.new or "")
                raise self._misfit(first_error(log), log)
            return scratch.read_bytes()
