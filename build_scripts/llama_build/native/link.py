"""Link a part of llama.cpp so that touching any part left out stops the process by name.

Each missing symbol, function or data, gets a slot in memory that cannot be read or run.
A fault there is reported with `LEFT_OUT_MARK`, so it never passes for a crash of the revision.
"""

import re
from collections.abc import Sequence
from pathlib import Path

from llama_build.cache import digest
from llama_build.errors import LeftOut, blame_host, first_error
from llama_build.host import Host
from llama_build.native.toolchain import Toolchain

LEFT_OUT_MARK = "llama-bisect: left out of this build: "

# Some eras register their backends even to load a vocabulary. Null means "not available".
_REGISTRATION = re.compile(r"ggml_backend_\w+_reg")

_TRAP = r"""
#include <signal.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>
enum { SLOT = 65536 };
static const char *const names[] = { NAMES "" };
__attribute__((used, aligned(SLOT))) static char trap[sizeof names / sizeof *names * SLOT];
static void on_fault(int number, siginfo_t *info, void *context) {
    size_t offset = (size_t) info->si_addr - (size_t) trap;
    if (info->si_code > 0 && offset < sizeof trap) {
        dprintf(2, "\nMARK%s\n", names[offset / SLOT]);
        _exit(1);
    }
    raise(number);
}
__attribute__((constructor)) static void arm(void) {
    struct sigaction action = { .sa_sigaction = on_fault, .sa_flags = SA_SIGINFO | SA_RESETHAND };
    if (mprotect(trap, sizeof trap, PROT_NONE) || sigaction(SIGSEGV, &action, 0)) {
        dprintf(2, "\nMARKthe trap itself\n");
        _exit(1);
    }
}
"""


def _stubs(symbols: Sequence[str]) -> str:
    trapped = [symbol for symbol in symbols if not _REGISTRATION.fullmatch(symbol)]
    source = _TRAP.replace("MARK", LEFT_OUT_MARK).replace(
        "NAMES", "".join(f'"{s}",' for s in trapped)
    )
    for slot, symbol in enumerate(trapped):
        source += f'__asm__(".globl {symbol}\\n.set {symbol}, trap + {slot} * 65536");\n'
    for symbol in filter(_REGISTRATION.fullmatch, symbols):
        source += f"void *{symbol}(void) {{ return 0; }}\n"
    return source


def link(
    host: Host, toolchain: Toolchain, objects: Sequence[Path], openmp: bool, folder: Path
) -> None:
    """Write `libllama.so`, and a library of traps for all that it lacks, into `folder`."""
    # The loader shares libraries of one name, and a process may open several builds.
    name = f"leftout-{digest([path.parent.name for path in objects])[:12]}"

    def run(*command: str | Path, stdin: str = "") -> str:
        done = host.runner.run(command, cwd=folder, stdin=stdin.encode(), env={"LC_ALL": "C"})
        blame_host("the linker", done.status, done.log)
        if done.status:
            raise LeftOut(f"it does not link on its own: {first_error(done.log)}")
        return done.log

    def write_stubs(symbols: Sequence[str]) -> None:
        run(*toolchain.cc, "-shared", "-fPIC", "-xc", "-", f"-olib{name}.so", stdin=_stubs(symbols))

    write_stubs([])
    system = ["-pthread", "-ldl"]
    if openmp:
        system.append("-fopenmp")
    stubs = ["-L.", "-Wl,--no-as-needed,-Bsymbolic,-rpath,$ORIGIN", f"-l{name}"]
    run(*toolchain.cxx, "-shared", "-s", "-olibllama.so", *objects, *system, *stubs)
    # Whatever the system's libraries provide has a version after an "@".
    write_stubs(re.findall(r" U ([^@\s]+)$", run("nm", "-Du", "libllama.so"), re.MULTILINE))
