"""Git histories on real llama.cpp trees."""

import difflib
import hashlib
import shutil
import subprocess
import tarfile

from llama_bisect import Lab
from llama_build import Host
from llama_build.sources.pypi.index import download, list_releases
from llama_build.workspace import Workspace
from support import labs

# Edits to the tree of 0.2.11, which is small enough to build in seconds.
SPACE_FAULT = ("llama.cpp", 'raw_text = " " + raw_text;', 'raw_text = "" + raw_text;')
BOS_FAULT = (
    "ggml.c",
    "return ctx->kv[key_id].value.uint32;",
    "return ctx->kv[key_id].value.uint32 == 1 ? 2 : ctx->kv[key_id].value.uint32;",
)
BREAK = ("llama.cpp", '#include "llama.h"', '#include "misspelt.h"')  # the compiler stops at once


def undo(edit):
    path, old, new = edit
    return path, new, old


def before_tokenizing(code):
    """An edit that runs `code` whenever `raw_text` is about to be tokenized."""
    line = "    if (raw_text.empty()) {\n"
    return "llama.cpp", line, f"    {code}\n{line}"


def patch_of(version, edits, folder):
    """A file that makes one edit, or a list of them, to a release's tree."""
    edits = edits if isinstance(edits, list) else [edits]
    with Lab(repo="pypi") as lab:
        files = labs.tree_of(lab, version).read({path for path, _, _ in edits})
        before = {path: data.decode() for path, data in files}
    after, lines = dict(before), []
    for path, old, new in edits:
        assert old in after[path], old
        after[path] = after[path].replace(old, new, 1)
    for path in sorted(before):
        sides = (texts[path].splitlines(keepends=True) for texts in (before, after))
        lines += difflib.unified_diff(*sides, f"a/{path}", f"b/{path}")
    patch = folder / "edit.diff"
    patch.write_text("".join(lines))
    return patch


def write_release(version, folder):
    with Lab(repo="pypi") as lab, lab.resources.host.cache.temporary() as scratch:
        workspace = Workspace(scratch)
        workspace.sync(labs.tree_of(lab, version))
        shutil.copytree(workspace.source, folder, symlinks=True, dirs_exist_ok=True)


def write_llama_cpp_python(version, folder):
    """The Python half of a release, which needs no build when it is given a library."""
    with Host() as host, host.cache.temporary() as scratch:
        download(host, list_releases(host)[version], scratch / "release.tar.gz")
        with tarfile.open(scratch / "release.tar.gz") as archive:
            archive.extractall(
                scratch, [m for m in archive if "/llama_cpp/" in m.name], filter="data"
            )
        shutil.copytree(scratch / f"llama_cpp_python-{version}/llama_cpp", folder / "llama_cpp")


def fingerprint(folder):
    """Changes if any file below `folder` does, those of git included."""
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return {str(p): (hashlib.sha1(p.read_bytes()).digest(), p.stat().st_mtime_ns) for p in files}


class Repo:
    def __init__(self, path, version=None):
        self.path = path
        path.mkdir(parents=True, exist_ok=True)
        self.git("init", "-q", "-b", "master")
        self._notes = 0
        self.base = self.release(version) if version else self.commit(f"Start {path}")

    def __str__(self):
        return str(self.path)

    def git(self, *arguments):
        settings = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
        settings += ["-c", "gc.auto=0", "-c", "maintenance.auto=false"]
        command = ["git", *settings, *map(str, arguments)]
        return subprocess.run(
            command, cwd=self.path, check=True, capture_output=True, text=True
        ).stdout.strip()

    def release(self, version):
        self.git("rm", "-rqf", "--ignore-unmatch", ".")
        write_release(version, self.path)
        return self.commit(f"Take the tree of {version}")

    def edit(self, path, old, new):
        """Replace `old`, or with None append."""
        file = self.path / path
        text = file.read_text() if file.exists() else ""
        assert old is None or old in text, (path, old)
        file.write_text(text + new if old is None else text.replace(old, new, 1))

    def commit(self, subject, *edits):
        for edit in edits:
            self.edit(*edit)
        self.git("add", "-Af")
        self.git("commit", "-q", "--allow-empty", "-m", subject)
        return self.git("rev-parse", "HEAD")

    def notes(self, count):
        """Commits that change nothing that is built. Returns the last."""
        for _ in range(count):
            self._notes += 1
            last = self.commit(f"Note {self._notes}", (f"note-{self._notes}.md", None, "A note.\n"))
        return last
