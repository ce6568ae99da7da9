"""Each library runs on its own ggml, whatever else the process has opened."""

import json
import shutil
import subprocess
import sys

import numpy
import pytest

from llama_bisect import Lab, build
from support import llamas
from test_bindings import SMALLEST_HEADER, SMALLEST_LIBRARY

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it links Linux libraries")

# An id is its byte, plus the number in libggml-base, plus ten times that if the plug-in is loaded.
BASE = "int added; int number(void) { return NUMBER; }"
GGML = """
#include <dlfcn.h>
#include <stdio.h>
extern int added;
int number(void);
int shift(void) { return number() + added; }
int ggml_backend_reg_count(void) { return added; }
void ggml_backend_load_all_from_path(const char * folder) {
    char path[4096];
    sprintf(path, "%s/%s%s.so", folder, "libggml-", "cpu");
    dlopen(path, RTLD_NOW);
}
"""
PLUG_IN = """
extern int added;
__attribute__((constructor)) static void start(void) { added += 10 * NUMBER; }
"""
LLAMA = "int shift(void);" + SMALLEST_LIBRARY.replace("char) text[i]", "char) text[i] + shift()")


def link(folder, name, source, *options):
    folder.mkdir(parents=True, exist_ok=True)
    command = ["cc", "-shared", "-fPIC", "-xc", "-", f"-olib{name}.so", f"-Wl,-soname,lib{name}.so"]
    subprocess.run(
        [*command, "-I.", "-L.", *options], input=source.encode(), cwd=folder, check=True
    )


def write_build(folder, number, ggml=".", search="$ORIGIN"):
    options = [f"-DNUMBER={number}", f"-L{folder / ggml}", f"-Wl,-rpath,{search}"]
    link(folder / ggml, "ggml-base", BASE, *options)
    link(folder / ggml, "ggml", GGML, *options, "-lggml-base", "-ldl")
    link(folder, "ggml-cpu", PLUG_IN, *options, "-lggml-base")
    (folder / "llama.h").write_text(SMALLEST_HEADER)
    link(folder, "llama", LLAMA, *options, "-lggml")
    return folder


def printed(code, *arguments):
    prelude = """
import ctypes, os, sys, llama_bindings
def opened(folder): return llama_bindings.Tokenizer(sys.executable, folder)
def show(*tokenizers): print([tokenizer.encode("\\0")[0] for tokenizer in tokenizers])
"""
    return json.loads(subprocess.check_output([sys.executable, "-c", prelude + code, *arguments]))


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    return write_build(tmp_path_factory.mktemp("first"), 1)


def test_builds_of_every_layout_side_by_side(first, tmp_path):
    beside = write_build(tmp_path / "beside", 2)
    elsewhere = write_build(tmp_path / "elsewhere", 3, "ggml", tmp_path / "elsewhere/ggml")
    folders = first, beside, elsewhere, first, beside
    assert printed("show(*map(opened, sys.argv[1:]))", *folders) == [11, 22, 33, 11, 22]


@pytest.mark.parametrize("search", ["/nowhere", None])
def test_the_ggml_beside_a_library_is_its_own(first, tmp_path, search):
    """A copy of a build folder still points at the original, which may have been rebuilt."""
    copied = write_build(tmp_path, 2, search=search or first)
    assert printed("show(opened(sys.argv[1]))", copied) == [22]


def test_a_ggml_that_another_package_loaded_is_not_used(first, tmp_path):
    code = "ctypes.CDLL(sys.argv[1]); show(opened(sys.argv[2]))"
    assert printed(code, first / "libllama.so", write_build(tmp_path, 2)) == [22]


def test_a_build_that_was_replaced_is_opened_anew(first, tmp_path):
    code = """
place, new = sys.argv[1:]
before = opened(place)
for name in os.listdir(new): os.replace(f"{new}/{name}", f"{place}/{name}")
show(before, opened(place))
"""
    place = shutil.copytree(first, tmp_path / "place")
    assert printed(code, place, write_build(tmp_path / "new", 2)) == [11, 22]


def test_a_system_that_cannot_keep_two_apart_refuses_the_second(first, tmp_path):
    code = """
opened(sys.argv[1])
sys.platform = "darwin"
try: opened(sys.argv[2] + "/libllama.so")
except llama_bindings.LibraryError as error: print(int("a process of its own" in str(error)))
else: print(0)
"""
    assert printed(code, first, write_build(tmp_path, 2)) == 1


def test_a_missing_ggml_is_named(first, tmp_path):
    shutil.copytree(first, tmp_path, dirs_exist_ok=True, ignore=lambda *_: ["libggml-base.so"])
    code = """
try: opened(sys.argv[1])
except llama_bindings.LibraryError as error: print(int("libggml-base.so: cannot" in str(error)))
"""
    assert printed(code, tmp_path) == 1


def test_two_published_builds_give_their_own_logits(tiny_llama):
    code = """
params = {"n_ctx": 128, "n_threads": 1}
models = [llama_bindings.Model(sys.argv[1], folder, params=params) for folder in sys.argv[2:]]
print([model.evaluate(range(100, 200)).tolist() for model in models])
"""
    with Lab(repo="conda-forge") as lab:
        older, newer = (build(lab, name).library for name in ("b7880", "b8224"))
    _, other = printed(code, tiny_llama, older, newer)
    assert [other] == printed(code, tiny_llama, newer)
    assert numpy.allclose(other, llamas.logits(list(range(100, 200))), atol=0.05)
