"""Windows' Python under Wine, with real DLLs.

LLAMA_TEST_WINDOWS_PYTHON names a python.exe that has our dependencies; see docs/contributing.md.
"""

import os
import pickle
import shutil
import subprocess
import time
import uuid
from pathlib import Path

import psutil
import pytest

from llama_bisect.results import STAGES
from llama_build.cache import digest
from support import mingw
from support.command import FOX_IDS, FOX_WRONG_IDS, Done
from support.mirrors import LAYOUTS, contents
from support.repos import SPACE_FAULT, Repo, before_tokenizing, fingerprint

PYTHON = os.environ.get("LLAMA_TEST_WINDOWS_PYTHON")
ROOT = Path(__file__).parent.parent
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not PYTHON, reason="no Windows Python is named")]

# Debian's Wine has no preloader to reserve Windows' addresses. Where the heap's place is random,
# about one process in 4,000 finds them taken and fails to start, with error 1359.
WINE = ["setarch", "--addr-no-randomize", "wine"]

SERVER_LINE = r"""set X=1 && .\build\bin\llama-server.exe -m models\tiny.gguf ^
  --chat-template chatml -fa on -np 2 -c 512 -t 1 ^
  --log-file logs\run.log --slot-save-path .\logs\ -n 8
"""
CLI_LINE = r"""SET MODE=1
".\build\bin\llama-cli.exe" -m .\models\tiny.gguf -p "it's a fox & a dog" -n 24 -t 1 ^
  -no-cnv --prompt-cache logs\prompt.bin --log-file %CD%\logs\run.log
"""

MISCHIEF = r"""
    if (raw_text == "crash") *(volatile int *) 0 = 0;
    if (raw_text == "hang") for (;;) Sleep(1000);
"""
PROGRAM = r"""
#include "llama.h"
#include <stdio.h>
#include <string.h>
int main(int, char ** argv) {
    llama_model_params params = llama_model_default_params();
    params.vocab_only = true;
    llama_token ids[64];
    llama_model * model = llama_load_model_from_file(argv[1], params);
    int count = llama_tokenize(model, argv[2], strlen(argv[2]), ids, 64, true);
    for (int i = 0; i < count; i++) printf("%d ", ids[i]);
}
"""
TOKENIZING = """
import json, multiprocessing, pathlib, sys
import llama_bindings, llama_bisect

model, text = sys.argv[1], "The quick brown fox \\U0001f999"
tok = llama_bisect.tokenizer(model, "b6", repo="releases")
with llama_bisect.Lab(repo="releases") as lab:
    other = llama_bindings.Tokenizer(model, llama_bisect.build(lab, "b8").prefix)
with multiprocessing.Pool(1) as pool:
    [in_a_pool] = pool.map(tok.encode, [text])
stream = tok.decoder(skip_special=True)
print(json.dumps({
    "ids": [ids[:6] for ids in (tok.encode_to_numpy(text).tolist(), in_a_pool, other.encode(text))],
    "parts": [text[start:end] for start, end in tok.offsets(text)],
    "stream": "".join(map(stream.add, tok.encode(text, add_special=False))),
}))
"""
CHECKING_OUT = """
import os, sys
from llama_build import Host
from llama_build.tree import Tree

with Host() as host, host.checkout(Tree({}), "full") as workspace:
    print(workspace.root, flush=True)
    if sys.argv[1] == "die":
        os._exit(1)
"""
# Where MSBuild logs one of CMake's trial builds for Vulkan's shader generator.
DEEPEST = (
    r"\build\ggml\src\ggml-vulkan\vulkan-shaders-gen-prefix\src\vulkan-shaders-gen-build\CMakeFiles"
    r"\CMakeScratch\TryCompile-123456\cmTC_12345.dir\Debug\cmTC_12345.tlog\link-cvtres.write.1.tlog"
)
TELLING = r"""
#include <stdio.h>
#include <stdlib.h>
int main(int count, char ** words) {
    for (int i = 1; i < count; i++) puts(words[i]);
    printf("CMAKE_PREFIX_PATH=%s\n", getenv("CMAKE_PREFIX_PATH"));
}
"""
CONFIGURING = """
import json, os, pathlib, sys
from llama_build import Host, HostError
from llama_build.native.cmake import CMake
from llama_build.native.toolchain import Toolchain
from llama_build.workspace import Workspace

def told(host, backend, **variables):
    os.environ.update(variables)
    try:
        toolchain = Toolchain(host, {}, backend)
    except HostError as error:
        return str(error)
    toolchain.cmake = root / "cmake.exe"
    return CMake(host, toolchain, {}).configure(Workspace(root), {}).splitlines()

root = pathlib.Path(sys.argv[1])
os.environ["PROGRAMFILES(X86)"] = str(root)
with Host() as host:
    print(json.dumps({
        "cpu": told(host, "cpu"),
        "no ROCm": told(host, "hip"),
        "no oneAPI": told(host, "sycl"),
        "old": told(host, "hip", HIP_PATH=str(root / "old ROCm")),
        "new": told(host, "hip", HIP_PATH=str(root / "new")),
        "sycl": told(host, "sycl", PATH=str(root / "oneAPI")),
    }))
"""
# Like ggml, it loads a plug-in by its path, with no flags.
REGISTRY = r"""
#include <stdio.h>
#include <windows.h>
static HMODULE hip;
int ggml_backend_reg_count(void) { return hip != 0; }
void ggml_backend_load_all_from_path(const char * folder) {
    char path[1000];
    sprintf(path, "%s\\ggml-hip.dll", folder);
    hip = LoadLibraryA(path);
}
int ask(const char * name) { return hip ? GetProcAddress(hip, name)() : -1; }
"""
PLUG_IN = """
#include <windows.h>
int linked(void) { return runtime(); }
int needed(void) { return blas(); }
int late(void) { return GetProcAddress(LoadLibraryA("%s"), "runtime")(); }
"""
LOADING = """
import ctypes, pathlib, sys
from llama_bindings import linking

library = pathlib.Path(sys.argv[1])
linking.load_plug_ins(library)
print([*map(linking.ggml_function(library, "ask"), (b"linked", b"needed", b"late"))])
ctypes.windll.kernel32.GetDllDirectoryW(1000, left := ctypes.create_unicode_buffer(1000))
print(left.value)
"""


def start(*arguments, cwd=ROOT, **env):
    packages = (f"Z:{ROOT / name}" for name in ("bindings", "build_scripts", "bisect"))
    return subprocess.Popen(
        [*WINE, PYTHON, *map(str, arguments)],
        cwd=cwd,
        env={
            **os.environ,
            "WINEDEBUG": "-all",
            "WINEDLLOVERRIDES": "mscoree,mshtml=;ucrtbase=n,b;winedbg.exe=d",
            "PYTHONPATH": ";".join(packages),
            **env,
        },
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        errors="replace",
    )


def python(*arguments, **env):
    process = start(*arguments, **env)
    out, err = process.communicate()
    print(err, out)
    return Done(process.returncode, out, err)


def cli(*arguments, **env):
    return python("-m", "llama_bisect", *arguments, **env)


@pytest.fixture(scope="module")
def dlls(cache, tmp_path_factory):
    """A right build of a real tree, and one with other ids, a crash and a hang."""
    kept = cache / f"dlls-{digest(MISCHIEF, PROGRAM)}"
    if kept.exists():
        return pickle.loads(kept.read_bytes())
    repo = Repo(tmp_path_factory.mktemp("windows") / "llama.cpp", "0.2.11")
    (repo.path / "tokenize.cpp").write_text(PROGRAM)

    def compile(tool, *arguments):
        command = [f"x86_64-w64-mingw32-{tool}-posix", "-w", "-static", "-s", *arguments]
        subprocess.run(command, cwd=repo.path, check=True)

    def build():
        out = tmp_path_factory.mktemp("build")
        (out / "bin").mkdir()
        shared = (
            "-shared",
            "-DLLAMA_SHARED",
            "-DLLAMA_BUILD",
            "llama.cpp",
            "ggml.o",
            "ggml-alloc.o",
        )
        compile("g++", *shared, "-o", out / "bin/llama.dll")
        compile("g++", "tokenize.cpp", out / "bin/llama.dll", "-o", out / "bin/tokenize.exe")
        return contents(out)[0], {n: (repo.path / n).read_bytes() for n in ("llama.h", "ggml.h")}

    compile("gcc", "-c", "ggml.c", "ggml-alloc.c")
    right = build()
    repo.commit("Faults", SPACE_FAULT, before_tokenizing(MISCHIEF))
    kept.write_bytes(pickle.dumps((right, build())))
    return pickle.loads(kept.read_bytes())


@pytest.fixture
def bisect(dlls, mirror, tmp_path, monkeypatch):
    right, wrong = dlls
    for number in (1, 3, 4, 6, 8, 9):
        layout = LAYOUTS["2024" if number < 5 else "2026"][1]
        path = mirror.publish(number, right if number < 7 else wrong, layout)
        if number == 4:
            mirror.files[path] = mirror.files[path][:5000]
    monkeypatch.setenv("LLAMA_BISECT_CACHE", f"Z:{tmp_path}/the caché")
    return "run", "--repo", "releases", "--good", "b1", "--bad", "b9", "--json"


def test_a_change_of_ids_and_its_printed_command(bisect, spm, tmp_path):
    text = 'The quick brown fox "&" ^ $PATH ~* Việt \\'
    done = cli(*bisect, "--model", f"Z:{spm}", "--text", text)
    [change] = done.json["changes"]
    assert (change["previous"], change["revision"], change["case"]["text"]) == ("b6", "b8", text)
    assert (change["before"]["ids"][:6], change["after"]["ids"][:6]) == (FOX_IDS, FOX_WRONG_IDS)
    assert not list((tmp_path / "the caché/runs").iterdir())
    line = done.json["command"].replace(
        "llama-bisect", f"Z:{PYTHON} -m llama_bisect".replace("/", "\\"), 1
    )
    again = python("-c", "import os; os.system(os.environ['LINE'])", LINE=f"{line} --json")
    assert again.json["changes"][0]["case"]["text"] == text


def test_a_crash_has_its_windows_name_and_loses_no_other_case(bisect, spm):
    [change] = cli(*bisect, "--model", f"Z:{spm}", "--text", "crash").json["changes"]
    assert (change["revision"], change["after"]["signal"]) == ("b8", "STATUS_ACCESS_VIOLATION")
    texts = [word for text in ("crash", "a", "hang", "b") for word in ("--text", text)]
    done = cli(
        "tokenize",
        "b9",
        "--repo",
        "releases",
        "--model",
        f"Z:{spm}",
        *texts,
        "--timeout",
        1,
        "--json",
    )
    assert [seen["outcome"] for seen in done.json["results"]] == ["crash", "ok", "timeout", "ok"]


def test_a_command_runs_in_cmd_and_leaves_nothing(bisect, spm):
    line = f"llama-tokenize Z:{spm}"
    assert cli(*bisect, "--exec", f'{line} "The fox"').named == ["b8"]
    done = cli(*bisect, "--exec", f"{line} crash")
    assert done.json["changes"][0]["after"]["signal"] == "STATUS_ACCESS_VIOLATION"

    def is_ours(process):
        return process["name"] == "tokenize.exe" and process["status"] != psutil.STATUS_ZOMBIE

    def wait_until(is_running):
        deadline = time.monotonic() + 60
        while any(is_ours(p.info) for p in psutil.process_iter(["name", "status"])) != is_running:
            assert time.monotonic() < deadline
            time.sleep(0.1)

    hanging = ("--good", "b8", "--exec", f"{line} hang")
    with start("-m", "llama_bisect", *bisect, *hanging) as process:
        wait_until(True)
        process.kill()
        wait_until(False)


@pytest.fixture(scope="module")
def servers(cache, tmp_path_factory):
    return mingw.servers(cache, tmp_path_factory.mktemp("servers"))


@pytest.fixture
def diagnose(servers, mirror, tiny_llama, tmp_path, monkeypatch):
    """It runs in a user's folder, where the line's own programs are broken, and must not change it.

    Builds up to b5001 are right, and the later ones are `bad`.
    """
    work = tmp_path / "my wörk"
    for name in ("build/bin/llama-server.exe", "build/bin/llama-cli.exe", "logs/run.log"):
        (work / name).parent.mkdir(parents=True, exist_ok=True)
        (work / name).write_text("mine")
    (work / "models").mkdir()
    shutil.copy(tiny_llama, work / "models/tiny.gguf")
    monkeypatch.setenv("LLAMA_BISECT_CACHE", f"Z:{tmp_path}/the caché")

    def run(bad, *arguments):
        for number, name in enumerate(("right", "right", bad, bad), 5000):
            mirror.publish(number, servers[name], LAYOUTS["2026"][1])
        before = fingerprint(work)
        ends = "--repo", "releases", "--good", "b5000", "--bad", "b5003"
        done = cli("diagnose", *ends, *arguments, "--workload", "short", "--json", cwd=work)
        assert fingerprint(work) == before
        assert not list((tmp_path / "the caché/runs").iterdir())
        return done.json

    run.folder = work
    return run


def standings(found):
    return {stage["name"]: stage["standing"] for stage in found["stages"]}


def culprit(found):
    change = found["changes"][found["culprit"]]
    return found["status"], change["previous"], change["revision"], change["stage"]


@pytest.mark.parametrize("stage", mingw.FAULTS)
def test_diagnose_finds_a_fault_from_a_line_for_cmd(diagnose, stage):
    assert culprit(diagnose(stage, SERVER_LINE)) == ("found", "b5001", "b5002", stage)


def test_diagnose_finds_no_culprit_between_equal_builds(diagnose):
    found = diagnose("right", SERVER_LINE)
    stages = standings(found)
    assert stages.pop("speed") in ("same", "better")  # a gain is told after only two pairs of runs
    assert stages == {name: "same" for name in STAGES if name != "speed"}
    assert (found["status"], found["changes"]) == ("no-change", [])


def test_diagnose_finds_a_fault_from_a_line_of_llama_cli(diagnose):
    found = diagnose("sampling", CLI_LINE)
    assert culprit(found) == ("found", "b5001", "b5002", "sampling")
    assert (standings(found)["computation"], standings(found)["sampling"]) == ("same", "differs")


def test_the_tokenizer_in_python(bisect, spm):
    found = python("-c", TOKENIZING, f"Z:{spm}").json
    assert found["ids"] == [FOX_IDS, FOX_IDS, FOX_WRONG_IDS]
    assert found["parts"] == ["", "The", " quick", " brown", " fo", "x", " ", *"🦙" * 4]
    assert found["stream"] == " The quick brown fox 🦙"


def test_compiling_without_a_compiler_names_the_way_that_needs_none(standin):
    given = ("--model", f"Z:{standin.model}", "--text", "a")
    assert cli("tokenize", "master", "--repo", f"Z:{standin}", *given).refused(3, "--repo releases")


def test_a_build_has_a_short_folder_whatever_the_cache_and_leaves_none(tmp_path):
    def exists(path):
        return python("-c", "import os, sys; print(os.path.exists(sys.argv[1]))", path).out.strip()

    cache = {"LLAMA_BISECT_CACHE": f"Z:{tmp_path / ('long' * 20)}"}
    ended, killed = (python("-c", CHECKING_OUT, how, **cache).out.strip() for how in ("end", "die"))
    assert 0 < len(ended) < 260 - len(DEEPEST)
    assert (exists(ended), exists(killed)) == ("False", "True")
    assert cli("cache", "clear", **cache).status == 0
    assert exists(killed) == "False"


def test_hip_and_sycl_get_upstreams_compilers_although_there_is_a_visual_studio(tmp_path):
    """Every tool here is a program that prints its arguments."""
    cmake = mingw.compile_c(tmp_path / "cmake.exe", TELLING)
    meant = {
        "old": ("old ROCm/bin/clang.exe", "old ROCm/bin/clang++.exe"),
        "new": ("new/lib/llvm/bin/clang.exe", "new/lib/llvm/bin/clang++.exe"),
        "sycl": ("oneAPI/cl.exe", "oneAPI/icx.exe"),
    }
    for name in sum(meant.values(), ("Microsoft Visual Studio/Installer/vswhere.exe",)):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(cmake, tmp_path / name)
    told = python("-c", CONFIGURING, f"Z:{tmp_path}", LLAMA_BISECT_CACHE=f"Z:{tmp_path}/cache").json
    assert "-Ssource" in told["cpu"] and "-GNinja" not in told["cpu"]
    assert "ROCm" in told["no ROCm"] and "oneAPI" in told["no oneAPI"]
    for name, (cc, cxx) in meant.items():
        assert {word.replace(".EXE", ".exe") for word in told[name]} >= {
            "-GNinja",
            f"-DCMAKE_C_COMPILER=Z:{tmp_path / cc}",
            f"-DCMAKE_CXX_COMPILER=Z:{tmp_path / cxx}",
        }
    assert told["new"][-1] == f"CMAKE_PREFIX_PATH=Z:{tmp_path}/new".replace("/", "\\")


def test_a_plug_in_gets_the_dlls_beside_it_and_not_those_of_system32(tmp_path):
    system = Path(os.environ.get("WINEPREFIX", Path.home() / ".wine"), "drive_c/windows/system32")
    linked, late = (f"{name}_{uuid.uuid4().hex}.dll" for name in ("amdhip64", "amd_comgr"))
    for name in (linked, late):
        mingw.compile_c(tmp_path / name, "int runtime(void) { return 7; }")
    blas = mingw.compile_c(tmp_path / "hipblas.dll", "int blas(void) { return 8; }")
    mingw.compile_c(tmp_path / "ggml-hip.dll", PLUG_IN % late, tmp_path / linked, blas)
    mingw.compile_c(tmp_path / "ggml.dll", REGISTRY)
    for name in ("llama.dll", "ggml-cpu.dll"):
        shutil.copy(blas, tmp_path / name)
    try:
        for name in (linked, late):
            mingw.compile_c(system / name, "int runtime(void) { return 32; }")
        for variables in ({"WINEPATH": f"Z:{tmp_path}"}, {}):  # as in a child, and as in a script
            done = python("-c", LOADING, f"Z:{tmp_path}/llama.dll", **variables)
            assert done.out.strip() == "[7, 8, 7]"
    finally:
        for name in (linked, late):
            (system / name).unlink(missing_ok=True)


def test_the_quick_tests(tmp_path):
    """They get a cache of their own, since Linux does not see the locks that Wine holds."""
    options = "-q", "-n0", "--tb=short", "-m", "quick", "-p", "no:cacheprovider"
    assert python("-m", "pytest", *options, LLAMA_BISECT_TEST_CACHE=f"Z:{tmp_path}").status == 0
