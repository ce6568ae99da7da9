"""`build --prefix` replaces only what it installed."""

import subprocess

from support.command import cli
from support.standins import FAULT

HEADER = "include/llama.h"
NEW_HEADER = (HEADER, "llama_token;", "llama_token; // new")


def install(standin, revision, prefix):
    options = ("--repo", standin, "--target", "llama-tokenize", "--prefix", prefix)
    return cli("build", revision, *options)


def snapshot(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and ".git" not in path.parts)
    return {path: path.read_bytes() for path in files}


def test_a_clones_own_header_is_never_replaced(standin):
    standin.commit("Comment", NEW_HEADER)
    header = standin.path / HEADER
    original = header.read_bytes()
    header.write_bytes(original + b"// my edit\n")
    before = snapshot(standin.path)
    assert install(standin, "master", standin.path).refused(2, "llama.h")
    assert snapshot(standin.path) == before

    header.write_bytes(original)  # being equal to ours does not make it ours
    assert install(standin, "master", standin.path).status == 0
    assert install(standin, standin.base, standin.path).refused(2, "llama.h")
    assert header.read_bytes() == original


def test_an_install_is_replaced_unless_it_was_changed(standin, tmp_path):
    standin.commit("Fault", FAULT)
    prefix = tmp_path / "prefix"
    program = prefix / "bin/llama-tokenize"
    for revision, ids in ((standin.base, b"97\n"), ("master", b"98\n")):
        assert install(standin, revision, prefix).status == 0
        env = {"LD_LIBRARY_PATH": prefix / "lib", "DYLD_LIBRARY_PATH": prefix / "lib"}
        assert subprocess.check_output([program, "a"], env=env) == ids
    program.write_text("my own script")
    before = snapshot(prefix)
    assert install(standin, standin.base, prefix).refused(2, "llama-tokenize")
    assert snapshot(prefix) == before


def test_a_file_in_the_place_of_the_log_or_of_a_folder_stays(standin, tmp_path):
    for name in ("build.log", "lib"):
        prefix = tmp_path / f"with {name}"
        prefix.mkdir()
        (prefix / name).write_text("mine")
        assert install(standin, "master", prefix).refused(2, str(prefix / name))
        assert snapshot(prefix) == {prefix / name: b"mine"}
