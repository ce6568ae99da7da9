"""Patches as people paste them, and hunks."""

import contextlib
import difflib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llama_build import InputError, Patch, Tree, Untestable
from llama_build.hunks import Difference
from llama_build.tree import File

pytestmark = pytest.mark.quick

OLD = "".join(f"line {n}\n" if n % 7 else "\n" for n in range(40))
NEW = OLD.replace("line 6\n", "six\n").replace("line 30\n", "thirty\n")
DIFF = "".join(difflib.unified_diff(OLD.splitlines(True), NEW.splitlines(True), "a/f.c", "b/f.c"))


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
        DIFF[: DIFF.index(" line 32")].rstrip(),
        DIFF[: DIFF.index(" line 31")],
        "".join(
            difflib.unified_diff(OLD.splitlines(True), NEW.splitlines(True), "f.c", "f.c", n=0)
        ),
    ],
)
def test_pasted_forms_give_the_same_tree(host, text):
    assert Patch.parse(text).apply(host, tree(f_c=OLD)).key == tree(f_c=NEW).key


@pytest.mark.parametrize(
    "text",
    [
        "no diff here",
        DIFF[: DIFF.index("+thirty")],
        DIFF[: DIFF.index("-line 30")],
        DIFF[: DIFF.index("+thirty") + 4],
        DIFF.replace("\n line 29", "\nline 29"),
        DIFF.partition("b/f.c\n")[2],
    ],
)
def test_a_patch_that_lost_changes_is_refused(text):
    with pytest.raises(InputError):
        Patch.parse(text)


def test_a_patch_is_never_half_applied(host):
    with pytest.raises(Untestable, match="does not apply"):
        Patch.parse(DIFF).apply(host, tree(f_c=OLD.replace("line 30", "other")))


def test_added_lines_are_never_placed_by_number_alone(host):
    with pytest.raises(Untestable, match="no context"):
        Patch.parse("--- f.c\n+++ f.c\n@@ -3,0 +4 @@\n+new\n").apply(host, tree(f_c=OLD))


def test_files_are_added_and_removed(host):
    text = "--- /dev/null\n+++ b/new.c\n@@ -0,0 +1 @@\n+new\n"
    text += "--- a/old.c\n+++ /dev/null\n@@ -1 +0,0 @@\n-old\n"
    assert Patch.parse(text).apply(host, tree(old_c="old\n")).key == tree(new_c="new\n").key


@given(
    st.lists(
        st.sampled_from([*DIFF.splitlines(), "", "\\", "@@ -1 +1 @@", "diff x", "rename from a"])
    )
)
def test_fuzzed_patches_parse_or_are_refused(lines):
    with contextlib.suppress(InputError):
        assert Patch.parse("\n".join(lines)).text.endswith("\n")


@given(*[st.dictionaries(st.sampled_from("xyz"), st.text("ab\n\0"))] * 2)
def test_all_hunks_make_the_new_tree_and_none_the_old(old, new):
    difference = Difference(tree(**old), tree(**new))
    assert difference.apply(difference.hunks).key == tree(**new).key
    assert difference.apply([]).key == tree(**old).key
