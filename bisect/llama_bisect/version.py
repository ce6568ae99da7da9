"""Tell one installation of this tool from another."""

import hashlib
from functools import cache
from importlib import import_module
from pathlib import Path


@cache
def version() -> str:
    """A digest of our own code: two installations from git can differ under one number."""
    checksum = hashlib.sha256()
    for package in map(import_module, ("llama_bindings", "llama_build", "llama_bisect")):
        for path in sorted(Path(package.__path__[0]).rglob("*.py"), key=Path.as_posix):
            checksum.update(path.read_bytes().replace(b"\r\n", b"\n"))
    return checksum.hexdigest()[:12]
