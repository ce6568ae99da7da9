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

STEP = """
cmake -B ../build -G Ninja -DCMAKE_BUILD_TYPE=Release >/dev/null || exit 125
cmake --build ../build --target llama >/dev/null || exit 125
cc ../probe.c -Iinclude -Iggml/include -L../build/bin -lllama -Wl,-rpath,"$PWD/../build/bin" \
    -o ../probe || exit 125
echo >> ../steps
test "$(../probe "$1" "$2" 2>/dev/null)" = "$3"
"""


def kept_folder(repo: Path, model: Path, text: str, ids: str) -> dict[str, float]:
    """A whole `git bisect run` with a kept build folder, Ninja, ccache and libllama only."""
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        git(work, "clone", "-q", str(repo), "clone")
        (work / "probe.c").write_text(PROBE)
        (work / "step.sh").write_text(STEP)
        step = shlex.join(["sh", "../step.sh", str(model), text, ids])
        script = f"git bisect start bad good && git bisect run {step}"
        env = {**os.environ, "CCACHE_DIR": str(work / "ccache")}
        start = time.perf_counter()
        subprocess.run(
            script, shell=True, cwd=work / "clone", env=env, check=True, capture_output=True
        )
        seconds = time.perf_counter() - start
        assert (work / "ccache").is_dir(), "this baseline needs ccache"
        assert git(work / "clone", "rev-parse", "refs/bisect/bad") == git(
            repo, "rev-parse", "fault-spm"
        )
        return {"seconds": seconds, "steps": len((work / "steps").read_text())}


def fresh_build(repo: Path) -> dict[str, float]:
    """One step of upstream's script: Release `llama-tokenize` in an empty folder, no ccache."""
    with tempfile.TemporaryDirectory() as build:
        start = time.perf_counter()
        for command in (
            ["-S", str(repo), "-B", build, "-DCMAKE_BUILD_TYPE=Release", "-DGGML_CCACHE=OFF"],
            ["--build", build, "--target", "llama-tokenize", "-j", str(os.cpu_count())],
        ):
            subprocess.run(["cmake", *command], check=True, capture_output=True)
        return {"seconds": time.perf_counter() - start}
