"""Patches as people paste them, and hunks."""

import contextlib
import difflib
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, strategies as st

from llama_build import InputError, Patch, Tree, Untestable
from llama_build.hunks import Difference
from llama_build.tree import File
from support.files import read_file
from support.repos import Repo

pytestmark = [pytest.mark.quick, pytest.mark.git]

OLD = "".join(f"line {n}\n" if n % 7 else "\n" for n in range(40))
NEW = OLD.replace("line 6\n", "six\n").replace("line 30\n", "thirty\n")
DIFF = "".join(difflib.unified_diff(OLD.splitlines(True), NEW.splitlines(True), "a/f.c", "b/f.c"))


def pasted(text):
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "fix.diff")).write_bytes(text.encode())
        return Patch.read(path)


def tree(**files):
    return Tree({name.replace("_", "."): File.of(text.encode()) for name, text in files.items()})


@pytest.mark.parametrize(
    "text",
    [
        DIFF,
        f"My patch\n\n{DIFF}",
        f"Try this:\n```diff\n{DIFF}```\nThanks!\n",
        DIFF.replace("\n", "\r\n"),
        DIFF.replace("\n \n", "\n\n"),
        DIFF.replace("a/f.c", "f.c").replace("b/f.c", "f.c"),
        f"Subject: [PATCH] x\n---\n f.c | 2 +-\n\n{DIFF}-- \n2.39.5\n",
        f"{DIFF}\n- Tested on Linux\n",
        DIFF.replace("a/f.c", "old/f.c\t2026-01-02 03:04:05").replace("b/f.c", "new/f.c"),
        DIFF.replace("a/f.c", "f.c.orig").replace("b/f.c", "./f.c"),
        DIFF[: DIFF.index(" line 32")].rstrip(),
        DIFF[: DIFF.index(" line 31")],
        "".join(
            difflib.unified_diff(OLD.splitlines(True), NEW.splitlines(True), "f.c", "f.c", n=0)
        ),
    ],
)
def test_pasted_forms_give_the_same_tree(host, text):
    assert pasted(text).apply(host, tree(f_c=OLD)).key == tree(f_c=NEW).key


@pytest.mark.parametrize(
    "text",
    [
        "no diff here",
        DIFF[: DIFF.index("+thirty")],
        DIFF[: DIFF.index("-line 30")],
        DIFF[: DIFF.index("+thirty") + 4],
        DIFF.replace("\n line 29", "\nline 29"),
        DIFF.partition("b/f.c\n")[2],
        DIFF + " line 34\n+beyond the count\n",
        DIFF.replace("@@ -28,7 +28,7 @@", "@@ ... @@"),
        DIFF + "".join(f"  {line}" for line in DIFF.splitlines(True)),
        DIFF + "diff --git a/g.c b/g.c\n",
        DIFF + "diff --git a/g.c b/g.c\nnew file mode 100644\nindex 0000000..1234567\n",
        DIFF + "diff --git a/g.c b/h.c\nsimilarity index 90%\nrename from g.c\nrename to h.c\n",
        DIFF + "--- a/g.c\n+++ b/g.c\n",
        DIFF + "Binary files a/table.bin and b/table.bin differ\n",
    ],
)
def test_a_patch_that_lost_changes_is_refused(text):
    with pytest.raises(InputError):
        pasted(text)


def test_a_patch_is_never_half_applied(host):
    with pytest.raises(Untestable, match="does not apply"):
        pasted(DIFF).apply(host, tree(f_c=OLD.replace("line 30", "other")))


def test_added_lines_are_never_placed_by_number_alone(host):
    with pytest.raises(Untestable, match="no context"):
        pasted("--- f.c\n+++ f.c\n@@ -3,0 +4 @@\n+new\n").apply(host, tree(f_c=OLD))


def test_files_are_added_and_removed(host):
    text = "--- /dev/null\n+++ b/new.c\n@@ -0,0 +1 @@\n+new\n"
    text += "--- a/old.c\n+++ /dev/null\n@@ -1 +0,0 @@\n-old\n"
    assert pasted(text).apply(host, tree(old_c="old\n")).key == tree(new_c="new\n").key


@pytest.mark.parametrize("path", ["../new.c", "/new.c", "f.c/new.c", "f.c"])
def test_a_file_is_added_only_where_there_is_room(host, path):
    with pytest.raises(Untestable, match="does not apply"):
        pasted(f"--- /dev/null\n+++ {path}\n@@ -0,0 +1 @@\n+new\n").apply(host, tree(f_c=OLD))


def test_a_utf16_patch_gets_its_cause(tmp_path):
    (tmp_path / "fix.diff").write_text(DIFF, "utf-16")
    with pytest.raises(InputError, match="UTF-16"):
        Patch.read(tmp_path / "fix.diff")


ODD_NAME = 'a/naïve "x" [1].c'
FILES = {
    "f.c": OLD.encode(),
    ODD_NAME: b"odd\n",
    "b/with space.c": b"one\ntwo\nthree\n",
    "run.sh": b"true\n",
    "dos.bat": b"one\r\ntwo\r\n",
    "empty": b"",
    "table.bin": bytes(range(256)) * 9,
    "docs/a.md": b"words\n",
}


def write(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)


def remove(folder, *names):
    for name in names:
        (folder / name).unlink()


def add_vocabulary(folder):
    write(folder, {"f.c": NEW.encode(), "models/ggml-vocab-new.gguf": b"GGUF\0\0\1"})


def replace_file_by_link(folder):
    remove(folder, "run.sh")
    (folder / "run.sh").symlink_to("f.c")


EDITS = {
    "vocabulary": add_vocabulary,
    "mode": lambda folder: (folder / "run.sh").chmod(0o755),
    "names": lambda folder: write(folder, {ODD_NAME: b"even", "b/with space.c": b"one\n"}),
    "empty file": lambda folder: write(folder, {"pkg/__init__.py": b""}),
    "rename": lambda folder: (folder / "f.c").rename(folder / "ö b.c"),
    "rename to docs": lambda folder: (folder / "f.c").rename(folder / "docs/f.c"),
    "copy": lambda folder: write(folder, {"f.c": NEW.encode(), "g.c": OLD.encode()}),
    "removals": lambda folder: remove(folder, "empty", "table.bin", "f.c", "docs/a.md"),
    "carriage returns": lambda folder: write(folder, {"dos.bat": b"one\r\n2\r\n"}),
    "link": replace_file_by_link,
}


@pytest.fixture
def clone(tmp_path):
    clone = Repo(tmp_path / "clone")
    write(clone.path, FILES)
    clone.commit("Add files")
    return clone


def snapshot(clone):
    found = {p.relative_to(clone.path).as_posix(): read_file(p) for p in clone.path.rglob("*")}
    return Tree({path: file for path, file in found.items() if file})


def patch_of(clone, *command):
    file = clone.path.parent / "change.patch"
    clone.git(*command, f"--output={file}")
    return Patch.read(file)


@pytest.mark.parametrize("edit", EDITS)
def test_whatever_git_writes_gives_gits_tree(host, clone, edit):
    before = snapshot(clone)
    EDITS[edit](clone.path)
    clone.git("add", "-A")
    for setting in ("core.quotePath=false", "diff.mnemonicPrefix=true", "diff.noprefix=true"):
        for option in ("--binary", "--find-copies-harder", "--no-renames"):
            patch = patch_of(clone, "-c", setting, "diff", "--cached", option)
            assert patch.apply(host, before).key == snapshot(clone).key, patch.text


def test_a_series_is_applied_commit_by_commit(host, clone):
    before = snapshot(clone)
    clone.commit("Edit\n\n- a list\n+ of points\n\n    @@ -1 +1 @@", ("f.c", "line 6\n", "six\n"))
    write(clone.path, {"copy.c": (clone.path / "f.c").read_bytes()})
    clone.commit("Copy what was edited")
    for edit in ("rename", "mode", "names"):
        EDITS[edit](clone.path)
        clone.commit(edit)
    clone.commit("Edit what was moved", ("ö b.c", "line 30", "thirty"), ("run.sh", None, "false\n"))
    patch = patch_of(clone, "format-patch", "-6", "--find-copies-harder")
    assert patch.apply(host, before).key == snapshot(clone).key


@pytest.mark.parametrize("path", ["table.bin", "src/new.gguf"])
def test_a_binary_file_that_a_build_may_read_needs_its_bytes(host, clone, path):
    before = snapshot(clone)
    write(clone.path, {path: FILES["table.bin"] + b"more", "f.c": NEW.encode()})
    clone.git("add", "-A")
    patch = patch_of(clone, "diff", "--cached", "--binary")
    assert patch.apply(host, before).key == snapshot(clone).key
    with pytest.raises(Untestable, match=path):
        patch.apply(host, before.changed({path: File.of(b"\0other")}))
    with pytest.raises(InputError, match=f"{path} .* --binary"):
        patch_of(clone, "diff", "--cached")


def test_a_file_that_has_changed_is_not_removed(host, clone):
    before = snapshot(clone)
    EDITS["removals"](clone.path)
    patch = patch_of(clone, "diff")
    for path in ("empty", "table.bin", "f.c"):
        with pytest.raises(Untestable, match=path):
            patch.apply(host, before.changed({path: File.of(OLD.encode() + b"more\n")}))


GIT_LINES = ["diff --git a/f b/f", 'diff --git "\\', '--- "\\u"', "new mode 1", "GIT binary patch"]


@given(
    st.lists(
        st.sampled_from([*DIFF.splitlines(), "", "\\", "@@ -1 +1 @@", "rename from a", *GIT_LINES])
    )
)
def test_fuzzed_patches_parse_or_are_refused(lines):
    with contextlib.suppress(InputError):
        assert pasted("\n".join(lines)).text.endswith("\n")


@given(*[st.dictionaries(st.sampled_from("xyz"), st.text("ab\n\0"))] * 2)
def test_all_hunks_make_the_new_tree_and_none_the_old(old, new):
    difference = Difference(tree(**old), tree(**new))
    assert difference.apply(difference.hunks).key == tree(**new).key
    assert difference.apply([]).key == tree(**old).key
