"""Programs and DLLs for Windows, made by MinGW."""

import pickle
import subprocess
from pathlib import Path

from llama_build.cache import digest
from support import stages
from support.mirrors import contents
from support.repos import Repo

CC, CXX = (f"x86_64-w64-mingw32-{tool}-posix" for tool in ("gcc", "g++"))
_DECODE = "    const int ret = llama_decode_impl(*ctx, batch);\n"
FAULTS = {  # All lie in DLLs, since MinGW takes minutes to link a program.
    "sampling": stages.FAULTS["sampling"],
    "start": ("src/llama.cpp", _DECODE, f"    *(volatile int *) 0 = 0;\n{_DECODE}"),
    "computation": stages.FAULTS["computation"],
}
_RUNTIME = ("libstdc++-6.dll", "libgcc_s_seh-1.dll", "libwinpthread-1.dll")
_SETTINGS = {
    "CMAKE_SYSTEM_NAME": "Windows",
    "CMAKE_SYSTEM_PROCESSOR": "AMD64",
    "CMAKE_C_COMPILER": CC,
    "CMAKE_CXX_COMPILER": CXX,
    "CMAKE_BUILD_TYPE": "Release",
    "CMAKE_C_FLAGS_RELEASE": "-O0 -w -s",
    "CMAKE_CXX_FLAGS_RELEASE": "-O0 -w -s -Wa,-mbig-obj",
    "BUILD_SHARED_LIBS": "ON",
    "GGML_BACKEND_DL": "ON",  # the CPU's backend is a plug-in, as in upstream's archives
    "GGML_NATIVE": "OFF",
    "GGML_OPENMP": "OFF",
    "GGML_CCACHE": "OFF",
    # MinGW does not align the stack for AVX's registers, which code spills at -O0.
    **dict.fromkeys(("GGML_AVX", "GGML_AVX2", "GGML_FMA", "GGML_F16C"), "OFF"),
}


def compile_c(path, code, *needs):
    """A DLL or a program, by its suffix, that is linked to the DLLs in `needs`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    kind = ["-shared"] * (path.suffix == ".dll")
    command = [CC, "-w", "-s", *kind, "-xc", "-", "-xnone", *needs, "-o", path]
    subprocess.run(command, input=code, text=True, check=True)
    return path


def servers(cache, folder):
    """llama-server and llama-cli of a real tree, for `Mirror.publish`: `right`, and each fault."""
    kept = cache / f"windows-servers-{digest(stages.ERA, FAULTS, _SETTINGS)}"
    if not kept.exists():
        kept.write_bytes(pickle.dumps(_compile(folder)))
    return pickle.loads(kept.read_bytes())


def _compile(folder):
    repo, out = Repo(folder / "llama.cpp", stages.ERA), folder / "build"
    settings = (f"-D{name}={value}" for name, value in _SETTINGS.items())
    subprocess.run(["cmake", "-GNinja", "-S", repo.path, "-B", out, *settings], check=True)
    headers = [repo.path / "include/llama.h", *repo.path.glob("ggml/include/*.h")]
    runtime = (
        Path(subprocess.check_output([CXX, f"-print-file-name={name}"], text=True).strip())
        for name in _RUNTIME
    )
    (out / "bin").mkdir(exist_ok=True)
    for path in runtime:
        subprocess.run(
            ["x86_64-w64-mingw32-strip", path, "-o", out / "bin" / path.name], check=True
        )

    def build(*programs):
        targets = "--target", "llama", "ggml-cpu", *programs
        subprocess.run(["cmake", "--build", out, "-j2", *targets], check=True)
        return contents(out)[0], {path.name: path.read_bytes() for path in headers}

    builds = {"right": build("llama-server", "llama-cli")}
    for name, (path, old, new) in FAULTS.items():
        repo.edit(path, old, new)
        builds[name] = build()
        repo.git("checkout", path)
    return builds
