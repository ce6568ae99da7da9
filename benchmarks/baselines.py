"""Bisecting by hand: what llama-bisect is measured against."""

import os
import shlex
import subprocess
import tempfile
import time
from pathlib import Path

from history import git
from llama_build import upstream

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
cmake -B ../build -G Ninja -DCMAKE_BUILD_TYPE=Release {settings} >/dev/null || exit 125
cmake --build ../build --target {target} >/dev/null || exit 125
echo >> ../steps
"""
_NO_WEB_PAGE = [f"-D{name}=OFF" for name in upstream.WEB_UI_DOWNLOADS]
_PORT = 18_080


def script(work: Path, flags: str, model: Path, text: str, ids: str) -> str:
    """A reporter's test: compile a program with these flags, and see if it prints these ids."""
    source, program = work / "probe.c", work / "probe"
    source.write_text(PROBE)
    run = shlex.join([str(program), str(model), text])
    build = f"cc {shlex.join([str(source), '-o', str(program)])} {flags} -lllama"
    return f'{build} || exit 125; test "$({run} 2>/dev/null)" = {ids}'


def tokens(repo: Path, model: Path, text: str, ids: str) -> dict[str, float]:
    flags = '-Iinclude -Iggml/include -L../build/bin -Wl,-rpath,"$PWD/../build/bin"'
    return _kept_folder(repo, "spm", "llama", script(repo.parent, flags, model, text, ids))


def reply(repo: Path, model: Path, request: Path) -> dict[str, float]:
    """The reporter knows which finish reason is right."""
    url = f"http://127.0.0.1:{_PORT}"
    test = f"""
    ../build/bin/llama-server -m {model} --port {_PORT} >/dev/null 2>&1 &
    until curl -fs {url}/health; do sleep 0.1; done
    reply=$(curl -s {url}/v1/chat/completions -d @{request}); kill $!; wait
    echo "$reply" | grep '"finish_reason":"length"'
    """
    return _kept_folder(repo, "reply", "llama-server", test)


def vulkan(repo: Path, model: Path, text: str) -> dict[str, float]:
    """As in upstream's script, the good revision first writes the results to check against."""
    test = (
        f"../build/bin/llama-results -m {model} -ngl 99 -p {shlex.quote(text)} -o ../results.gguf"
    )
    test += " $(test -e ../results.gguf && echo --check)"
    first = "git checkout -q good && sh ../step.sh && "
    return _kept_folder(repo, "shader", "llama-results", test, "-DGGML_VULKAN=ON", first=first)


def _kept_folder(
    repo: Path, fault: str, target: str, test: str, *settings: str, first: str = ""
) -> dict[str, float]:
    """A whole `git bisect run` with a kept build folder, Ninja, ccache and one target."""
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        git(work, "clone", "-q", str(repo), "clone")
        build = _STEP.format(settings=shlex.join([*_NO_WEB_PAGE, *settings]), target=target)
        (work / "step.sh").write_text(build + test)
        bisect = f"{first}git bisect start bad good && git bisect run sh ../step.sh"
        env = {**os.environ, "CCACHE_DIR": str(work / "ccache")}
        start = time.perf_counter()
        done = subprocess.run(bisect, shell=True, cwd=work / "clone", env=env, capture_output=True)
        seconds = time.perf_counter() - start
        assert not done.returncode, done.stderr[-2000:]
        assert (work / "ccache").is_dir(), "this baseline needs ccache"
        assert git(work / "clone", "rev-parse", "refs/bisect/bad") == git(
            repo, "rev-parse", f"fault-{fault}"
        )
        return {"seconds": seconds, "steps": len((work / "steps").read_text())}


def fresh_build(repo: Path, target: str, *settings: str) -> dict[str, float]:
    """One step of upstream's script: a Release build in an empty folder, with no ccache."""
    settings = "-DCMAKE_BUILD_TYPE=Release", "-DGGML_CCACHE=OFF", *_NO_WEB_PAGE, *settings
    with tempfile.TemporaryDirectory() as build:
        start = time.perf_counter()
        for command in (
            ["-S", str(repo), "-B", build, *settings],
            ["--build", build, "--target", target, "-j", str(os.cpu_count())],
        ):
            subprocess.run(["cmake", *command], check=True, capture_output=True)
        return {"seconds": time.perf_counter() - start}
