"""Stand before the compiler in a full build, and reuse an object if its source is the same.

Usage: python -I -S launcher.py ROOT KEPT FRESH KEY COMPILER ARGUMENT...

A revision's build starts in an empty folder, so what is reused is decided here alone, and by what
the preprocessor makes of the unit now. No header, link or generated file can escape that. An
object is looked for in the folder KEPT, and a new one is left in FRESH for the cache to take.
Builds that run side by side share FRESH, so a unit that they have in common is compiled once.
This file runs once a unit, so it imports nothing of ours.
"""

import contextlib
import hashlib
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

UNSEEN_BY_FLAG = re.compile(
    r"@|-Wa,|-specs|--coverage|-gsplit-dwarf|-f(profile|auto-profile|plugin|modules|sanitize-\w+list)"
)
"""Flags that make a compiler read or write files which its preprocessor knows nothing of."""
UNSEEN_IN_SOURCE = re.compile(rb"\.incbin\b|\.include\s+\\\"")
"""The assembler reads files too."""


def _checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def _source(command: list[str], root: str) -> bytes | None:
    """All that decides the object besides the command, or None if that cannot be known."""
    at = command.index("-o")
    words = [word for word in command[:at] + command[at + 2 :] if word != "-c"]
    done = subprocess.run([*words, "-E"], capture_output=True)
    if done.returncode or UNSEEN_IN_SOURCE.search(done.stdout):
        return None
    if not _is_cuda(command):
        line_marker = rb'(\n# \d+ ")' + re.escape(os.fsencode(root))
        return re.sub(line_marker, rb"\1", b"\n" + done.stdout)
    # nvcc preprocesses once for the host and once for each GPU, and -E shows only one of those.
    depfile = command[command.index("-MF") + 1]
    if subprocess.run([*(word for word in words if word != "-MD"), "-M"]).returncode:
        return None
    read = [Path(name) for name in dependencies(Path(depfile))]
    return done.stdout + "".join(_checksum(path.read_bytes()) for path in read).encode()


def dependencies(depfile: Path) -> list[str]:
    """The files that a compiler's `-MF` output lists."""
    rule = os.fsdecode(depfile.read_bytes()).partition(":")[2]
    return [re.sub(r"\\(.)", r"\1", word) for word in re.findall(r"(?:\\.|[^\s\\])+", rule)]


def _is_cuda(command: list[str]) -> bool:
    return command[command.index("-c") + 1].endswith(".cu")


def _reuse(entry: Path, target: Path) -> bool:
    """An object is named by its checksum. It may be damaged, or be evicted as we read."""
    with contextlib.suppress(OSError):
        for path in entry.glob("*.o"):
            data = path.read_bytes()
            if _checksum(data) == path.stem:
                target.write_bytes(data)
                os.utime(entry)
                return True
    return False


def _keep(target: Path, entry: Path) -> None:
    data = target.read_bytes()
    folder = Path(tempfile.mkdtemp(prefix=".", dir=entry.parent))
    (folder / f"{_checksum(data)}.o").write_bytes(data)
    folder.rename(entry)


def _compile(command: list[str]) -> int:
    status = subprocess.run(command).returncode
    if status < 0:
        print(f"{command[0]} terminated with signal {-status}", file=sys.stderr)
        return 128 - status
    return status


def main(root: str, kept: str, fresh: str, toolchain: str, *arguments: str) -> int:
    command = list(arguments)
    target = Path(command[command.index("-o") + 1])
    if target.suffix != ".o" or any(map(UNSEEN_BY_FLAG.match, command)):
        return _compile(command)
    if not _is_cuda(command):  # so that __FILE__ does not differ from one build to the next
        command.append(f"-ffile-prefix-map={root}=.")
    source = _source(command, root)
    if source is None:
        return _compile(command)
    compiler = os.stat(command[0])  # a toolchain file can choose another than ours
    words = [word.replace(root, "") for word in command]
    key = _checksum(
        repr((toolchain, compiler.st_size, compiler.st_mtime_ns, words)).encode() + source
    )
    with Path(fresh, f".{key}.lock").open("w") as lock:
        if sys.platform != "win32":
            import fcntl

            fcntl.flock(lock, fcntl.LOCK_EX)
        # The cache may take an object at any moment, so it is asked last.
        if _reuse(Path(fresh, key), target) or _reuse(Path(kept, key), target):
            return 0
        status = _compile(command)
        if not status:
            _keep(target, Path(fresh, key))
        return status


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
