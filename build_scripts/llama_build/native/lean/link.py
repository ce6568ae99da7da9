"""Link a part of llama.cpp so that touching any part left out stops the process by name.

Each missing symbol, function or data, gets a slot in memory that cannot be read or run.
A fault there is reported with `LEFT_OUT_MARK`, so it never passes for a crash of the revision.
"""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from llama_build.cache import digest
from llama_build.errors import LeftOut, blame_host, first_error
from llama_build.host import Host
from llama_build.native.toolchain import Toolchain

LEFT_OUT_MARK = "llama-bisect: left out of this build: "
LEFT_OUT_FILE = "LLAMA_BISECT_LEFT_OUT"
"""The variable that names a file for that report too, since a command may hide standard error."""

_ABSENT = "llama_bisect_absent_"
# Some eras register their backends even to load a vocabulary. Null means "not available".
_REGISTRATION = re.compile(r"ggml_backend_\w+_reg")

_TRAP = r"""
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>
enum { SLOT = 65536 };
static const char *const names[] = { $NAMES "" };
__attribute__((used, aligned(SLOT))) static char trap[sizeof names / sizeof *names * SLOT];
static void stop(const char *name) {
    const char *path = getenv("$FILE");
    if (path) dprintf(open(path, O_WRONLY | O_CREAT | O_APPEND, 0666), "\n$MARK%s\n", name);
    dprintf(2, "\n$MARK%s\n", name);
    _exit(1);
}
static void on_fault(int number, siginfo_t *info, void *context) {
    size_t offset = (size_t) info->si_addr - (size_t) trap;
    if (info->si_code > 0 && offset < sizeof trap) stop(names[offset / SLOT]);
    signal(number, SIG_DFL); /* not sooner: several threads may meet a trap at once */
    raise(number);
}
__attribute__((constructor)) static void arm(void) {
    struct sigaction action = { .sa_sigaction = on_fault, .sa_flags = SA_SIGINFO };
    if (mprotect(trap, sizeof trap, PROT_NONE) || sigaction(SIGSEGV, &action, 0)) {
        stop("the trap itself");
    }
}
"""


def require_nothing_left_out(output: str) -> None:
    """Raise `LeftOut` if a process says that it met a trap."""
    if LEFT_OUT_MARK in output:
        symbol = output.rpartition(LEFT_OUT_MARK)[2].partition("\n")[0].strip()
        raise LeftOut.lacking(symbol, f"it reaches {symbol}")


def touching(name: str) -> str:
    """Statements, in C and C++ alike, that stop the process as if `name` were left out."""
    absent = _ABSENT + name
    return f'extern volatile char {absent} __asm__("{absent}"); {absent} = 0; __builtin_trap();'


def _traps(symbols: Mapping[str, str], without_backends: bool) -> str:
    """`symbols` gives the readable name of each."""
    nulls = list(filter(_REGISTRATION.fullmatch, symbols)) if without_backends else []
    trapped = [symbol for symbol in symbols if symbol not in nulls]
    names = "".join(json.dumps(symbols[symbol].removeprefix(_ABSENT)) + "," for symbol in trapped)
    source = _TRAP.replace("$MARK", LEFT_OUT_MARK).replace("$FILE", LEFT_OUT_FILE)
    source = source.replace("$NAMES", names)
    for slot, symbol in enumerate(trapped):
        source += f'__asm__(".globl {symbol}\\n.set {symbol}, trap + {slot} * 65536");\n'
    for symbol in nulls:
        source += f"void *{symbol}(void) {{ return 0; }}\n"
    return source


@dataclass(frozen=True)
class Parts:
    library: Sequence[Path]
    openmp: bool
    programs: Mapping[str, Sequence[Path]] = field(default_factory=dict)
    exports: Collection[str] = ()
    """Functions that the library is to have whatever was left out, for a command to link to."""
    libraries: Sequence[str] = ()
    """The paths of others' shared libraries. One in a folder of stubs is found by the system."""


def link(host: Host, toolchain: Toolchain, parts: Parts, prefix: Path) -> None:
    """Write `lib/libllama.so`, the programs in `bin/`, and a library of traps for all they lack."""
    folder = prefix / "lib"
    folder.mkdir()
    # The loader shares libraries of one name, and a process may open several builds.
    traps = f"leftout-{digest([path.parent.name for path in parts.library])[:12]}"
    system = ["-pthread", "-ldl", *(["-fopenmp"] if parts.openmp else [])]
    places = {Path(path).parent for path in parts.libraries}
    system += [*parts.libraries, *(f"-Wl,-rpath,{it}" for it in places if it.name != "stubs")]
    search = ["-L.", "-Wl,--no-as-needed,-Bsymbolic,-rpath,$ORIGIN/../lib"]

    def run(*command: str | Path, stdin: str = "") -> str:
        done = host.runner.run(command, cwd=folder, stdin=stdin.encode(), env={"LC_ALL": "C"})
        blame_host("the linker", done.status, done.log)
        if done.status:
            raise LeftOut(f"it does not link on its own: {first_error(done.log)}")
        return done.log

    def write_traps(source: str) -> None:
        run(*toolchain.cc, "-shared", "-fPIC", "-xc", "-", f"-olib{traps}.so", stdin=source)

    def write_library(name: str, *inputs: str | Path) -> dict[str, str]:
        """Returns what it lacks. Whatever the system provides has a version after an "@"."""
        file = f"lib{name}.so"
        run(*toolchain.cxx, "-shared", "-s", f"-o{file}", *search, *inputs, *system, f"-l{traps}")
        listings = (run("nm", options, file).splitlines() for options in ("-Dup", "-DupC"))
        return {
            plain.partition(" U ")[2]: readable.partition(" U ")[2]
            for plain, readable in zip(*listings, strict=True)
            if " U " in plain and "@" not in plain
        }

    write_traps("")
    objects = list(parts.library)
    if parts.exports:
        weak = "".join(
            f"__attribute__((weak)) void {name}(void) {{ {touching(name)} }}\n"
            for name in parts.exports
        )
        run(*toolchain.cc, "-c", "-fPIC", "-xc", "-", "-oexports.o", stdin=weak)
        objects.append(folder / "exports.o")
    lacking = write_library("llama", *objects)
    for name, its_objects in parts.programs.items():
        # Only a library may lack symbols, so `main` goes into one.
        lacking |= write_library(f"{name}-main", *its_objects, "-lllama")
        (prefix / "bin").mkdir(exist_ok=True)
        program = f"-o../bin/{name}"
        run(*toolchain.cc, program, *search, "-Wl,--allow-shlib-undefined", f"-l{name}-main")
    (folder / "exports.o").unlink(missing_ok=True)
    write_traps(_traps(lacking, without_backends=not parts.exports))
