"""A work tree holds what a compiler would see, and not what merely lies in the clone."""

import os

import pytest

from llama_build import open_source
from support.repos import Repo, fingerprint

pytestmark = [pytest.mark.quick, pytest.mark.git]


@pytest.fixture
def clone(tmp_path):
    repo = Repo(tmp_path / "llama.cpp")
    write(repo.path, "include/llama.h", "src/llama.cpp", "scripts/make.sh", "models/README.md")
    (repo.path / "src/llama.h").symlink_to("../include/llama.h")
    repo.commit("Add files", (".gitignore", None, "/build*\n*.ignored.h\n/generated\n"))
    return repo


def write(folder, *paths, data=b"committed\n"):
    for path in paths:
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(data)


def changes(host, clone):
    """The contents that the work tree has in place of HEAD's; None for a file that is gone."""
    source = open_source(host, clone.path)
    tree = source.work_tree()
    paths = source.tree(source.resolve("HEAD")).differences(tree)
    return dict.fromkeys(paths) | dict(tree.read(tree.files.keys() & set(paths)))


def test_a_clean_work_tree_is_its_commit_and_is_not_touched(host, clone):
    before = fingerprint(clone.path)
    source = open_source(host, clone.path / "src")
    assert source.work_tree().key == source.tree(source.resolve("HEAD")).key
    assert fingerprint(clone.path) == before


@pytest.mark.parametrize("flag", ["--assume-unchanged", "--skip-worktree"])
def test_index_flags_hide_nothing(host, clone, flag):
    clone.git("update-index", flag, "include/llama.h", "src/llama.cpp")
    write(clone.path, "include/llama.h", data=b"edited")
    (clone.path / "src/llama.cpp").unlink()
    assert changes(host, clone) == {"include/llama.h": b"edited", "src/llama.cpp": None}


def test_ignore_rules_and_extensions_hide_nothing(host, clone, tmp_path):
    write(tmp_path, "ignore", data=b"global.h\n")
    clone.git("config", "core.excludesFile", tmp_path / "ignore")
    write(clone.path, ".git/info/exclude", data=b"excluded.h\n")
    paths = ["src/a.ignored.h", "src/global.h", "src/excluded.h", "generated/deep/table.h"]
    paths += ["src/table.def", "src/vector", "src/data.bin", "src/build/x.h", "VERSION"]
    write(clone.path, *paths, data=b"new")
    assert changes(host, clone) == dict.fromkeys(paths, b"new")


def test_a_mode_counts_though_git_is_told_to_ignore_it(host, clone):
    clone.git("config", "core.fileMode", "false")
    (clone.path / "scripts/make.sh").chmod(0o755)
    assert open_source(host, clone.path).work_tree().files["scripts/make.sh"].mode == "100755"


def test_a_filter_hides_nothing(host, clone):
    clone.git("config", "filter.local.clean", "grep -v LOCAL")
    write(clone.path, ".git/info/attributes", data=b"*.h filter=local\n")
    write(clone.path, "include/llama.h", data=b"committed\n#define LOCAL\n")
    clone.git("add", "include/llama.h")
    assert changes(host, clone) == {"include/llama.h": b"committed\n#define LOCAL\n"}


def test_links_that_leave_the_commit_are_followed(host, clone, tmp_path):
    write(tmp_path, "outside/x.h", data=b"outside")
    (clone.path / "src/linked.h").symlink_to("../../outside/x.h")
    (clone.path / "vendor").symlink_to(tmp_path / "outside")
    (tmp_path / "outside/loop").symlink_to(".")
    (clone.path / "up").symlink_to("..")
    assert changes(host, clone) == {"src/linked.h": b"outside", "vendor/x.h": b"outside"}


def test_builds_environments_and_models_stay_out(host, clone):
    write(
        clone.path,
        *("build/x.h", "build-cuda/x.h", "out/CMakeCache.txt", "out/x.h", "src/llama.o"),
        *(".venv/x.py", "python/pyvenv.cfg", "python/include/x.h", "src/__pycache__/x.pyc"),
        *("models/m.gguf", "models/m.bin", "models/hf/tokenizer.json", "models/hf/model.py"),
        *("other/.git", "other/include/llama.h", "src/CMakeFiles/id.c", "bisect.log"),
    )
    write(clone.path, "llama-cli", data=b"\x7fELF program")
    write(clone.path, "sha256-0123", data=b"GGUF model")
    write(clone.path, "weights.raw")
    os.truncate(clone.path / "weights.raw", 1 << 30)
    os.mkfifo(clone.path / "pipe")
    assert changes(host, clone) == {}


def test_a_very_large_folder_stays_out_with_a_warning(host, clone, caplog):
    for number in range(20):
        write(clone.path, f"corpus/{number}.txt")
        os.truncate(clone.path / f"corpus/{number}.txt", 10 << 20)
    assert changes(host, clone) == {}
    assert "Leaving out corpus/" in caplog.text
