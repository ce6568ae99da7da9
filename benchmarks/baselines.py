"""Bisecting by hand: what llama-bisect is measured against."""

import os
import shlex
import subprocess
import tempfile
import time
from pathlib import Path

from history import git

PROBE = r"""
#include <stdio.h>
#include <string.h>
#include "llama.h"
int main(int argc, char **argv) {
    struct llama_model_params params = llama_model_default_params();
    params.vocab_only = true;
    struct llama_model *model = llama_model_load_from_file(argv[1], params);
    llama_token ids[64];
    int n = llama_tokenize(llama_model_get_vocab(model), argv[2], strlen(argv[2]), ids, 64, 1, 1);
    for (int i = 0; i < n; i++) printf(i ? ",%d" : "%d", ids[i]);
}
"""

_STEP = """
cmake -B ../build -G Ninja -DCMAKE_BUILD_TYPE=Release >/dev/null || exit 125
cmake --build ../build --target llama >/dev/null || exit 125
echo >> ../steps
"""


def script(work: Path, flags: str, model: Path, text: str, ids: str) -> str:
    """A reporter's test: compile a program with these flags, and see if it prints these ids."""
    source, program = work / "probe.c", work / "probe"
    source.write_text(PROBE)
    run = shlex.join([str(program), str(model), text])
    build = f"cc {shlex.join([str(source), '-o', str(program)])} {flags} -lllama"
    return f'{build} || exit 125; test "$({run} 2>/dev/null)" = {ids}'


def kept_folder(repo: Path, model: Path, text: str, ids: str) -> dict[str, float]:
    """A whole `git bisect run` with a kept build folder, Ninja, ccache and libllama only."""
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        git(work, "clone", "-q", str(repo), "clone")
        flags = '-Iinclude -Iggml/include -L../build/bin -Wl,-rpath,"$PWD/../build/bin"'
        (work / "step.sh").write_text(_STEP + script(work, flags, model, text, ids))
        bisect = "git bisect start bad good && git bisect run sh ../step.sh"
        env = {**os.environ, "CCACHE_DIR": str(work / "ccache")}
        start = time.perf_counter()
        subprocess.run(
            bisect, shell=True, cwd=work / "clone", env=env, check=True, capture_output=True
        )
        seconds = time.perf_counter() - start
        assert (work / "ccache").is_dir(), "this baseline needs ccache"
        assert git(work / "clone", "rev-parse", "refs/bisect/bad") == git(
            repo, "rev-parse", "fault-spm"
        )
        return {"seconds": seconds, "steps": len((work / "steps").read_text())}


def fresh_build(repo: Path, program: str) -> dict[str, float]:
    """One step of upstream's script: a Release program in an empty folder, with no ccache."""
    with tempfile.TemporaryDirectory() as build:
        start = time.perf_counter()
        for command in (
            ["-S", str(repo), "-B", build, "-DCMAKE_BUILD_TYPE=Release", "-DGGML_CCACHE=OFF"],
            ["--build", build, "--target", program, "-j", str(os.cpu_count())],
        ):
            subprocess.run(["cmake", *command], check=True, capture_output=True)
        return {"seconds": time.perf_counter() - start}
