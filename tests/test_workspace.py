"""A checkout holds its tree and nothing else, and nothing is written outside it."""

import pytest
from hypothesis import given, strategies as st

from llama_build import Host, Tree, Untestable
from llama_build.system.files import HAS_LINKS
from llama_build.tree import EXECUTABLE, LINK, REGULAR, File
from support.files import read_file

pytestmark = pytest.mark.quick


@pytest.mark.parametrize("link", ["link", "./link", "a/../link", "link/", "link/."])
def test_nothing_is_written_through_a_link(host, tmp_path, link):
    (tmp_path / "outside").mkdir()
    for inner in (File.of(b"x"), File.of(b"x", LINK)):
        for _ in range(8):  # files are written in no fixed order
            files = {link: File.of(bytes(tmp_path / "outside"), LINK), "link/x": inner}
            with pytest.raises(Untestable, match="outside"), host.checkout(Tree(files), "test"):
                pass
    assert list((tmp_path / "outside").iterdir()) == []


MODES = [REGULAR, EXECUTABLE, LINK] if HAS_LINKS else [REGULAR]
FILES = st.builds(File.of, st.sampled_from([b"a", b"b"]), st.sampled_from(MODES))
TREES = st.dictionaries(st.sampled_from(["a", "b", "a/a", "a/b", "b/a/a"]), FILES).map(
    lambda files: {p: f for p, f in files.items() if not any(p.startswith(f"{q}/") for q in files)}
)


@pytest.fixture(scope="module")
def lasting_host(tmp_path_factory):
    with Host(tmp_path_factory.mktemp("workspace")) as host:
        yield host


@given(TREES, st.booleans())
def test_a_reused_checkout_is_as_a_new_one_whatever_a_build_did_to_it(lasting_host, files, spoil):
    with lasting_host.checkout(Tree(files), "test") as workspace:
        found = {p.relative_to(workspace.source).as_posix(): p for p in workspace.source.rglob("*")}
        on_disk = Tree({name: file for name, path in found.items() if (file := read_file(path))})
        assert on_disk.key == Tree(files).key
        assert all(any(f"{path}/".startswith(f"{name}/") for path in files) for name in found)
        assert not workspace.build.exists()
        if spoil:
            workspace.build.mkdir()
            (workspace.source / "stray").touch()
            for name in files.keys() - Tree(files).links.keys():
                (workspace.source / name).write_bytes(b"c")
