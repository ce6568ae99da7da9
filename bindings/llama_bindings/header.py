"""Find a library's own `llama.h`, and keep what was learnt from it."""

import contextlib
import hashlib
import json
import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from llama_bindings.errors import HeaderError

_INCLUDE = re.compile(rb'^\s*#\s*include\s*[<"]([^>"]+)', re.MULTILINE)
_LAYOUT = 1  # of the cached file; part of its key


class Declarations(NamedTuple):
    ffi: Any
    parameters: dict[str, list[str]]
    """The parameter names of each wanted function that the header declares."""


def find_header(library: Path) -> Path:
    """Look where an install (`lib/`, `lib/TRIPLE/`) or a build (`build/bin/`) leaves it.

    Visual Studio puts a build one folder deeper.
    """
    for folder in library.parents[: 4 if library.parent.name == "Release" else 3]:
        for header in (folder / "llama.h", folder / "include" / "llama.h"):
            if header.is_file():
                return header
    raise HeaderError(
        f"no llama.h found near {library}: pass header= with the one it was built from"
    )


def _stand_in(name: str) -> bytes:
    """One of llama.cpp's own is missed only if the preprocessor gets as far as including it."""
    if name.startswith(("ggml", "gguf", "llama")):
        return os.fsencode(f"#error {name} is missing\n")
    return b""


def _read_headers(header: Path) -> dict[str, bytes]:
    """`llama.h` and all that it includes, by include name. System headers are left empty."""
    folders = [header.parent, header.parent.parent / "ggml" / "include"]
    texts = {"llama.h": header.read_bytes()}
    if b"\0" in texts["llama.h"]:
        raise HeaderError(f"{header} is not a C header: it is binary, or UTF-16")
    pending = ["llama.h"]
    while pending:
        for name in map(os.fsdecode, _INCLUDE.findall(texts[pending.pop()])):
            if name not in texts:
                found = [folder / name for folder in folders if (folder / name).is_file()]
                texts[name] = found[0].read_bytes() if found else _stand_in(name)
                pending.append(name)
    return texts


def _checksum(data: bytes) -> bytes:
    return hashlib.sha256(data).hexdigest().encode()


def load_declarations(header: Path, wanted: Collection[str]) -> Declarations:
    """Declare functions and types as `header` does. Parsing is slow, so it is kept on disk."""
    try:
        texts = _read_headers(header)
    except OSError as error:
        raise HeaderError(f"cannot read {header}: {error.strerror}") from error
    if not (root := os.environ.get("LLAMA_BISECT_CACHE")):
        import platformdirs

        root = platformdirs.user_cache_dir("llama-bisect")
    key = _checksum(repr((_LAYOUT, sorted(wanted), texts)).encode())
    cached = Path(root, "declarations", key.decode())
    checksum, _, data = (cached.read_bytes() if cached.is_file() else b"").partition(b"\n")
    if checksum != _checksum(data):
        import tempfile

        from llama_bindings.declarations import translate

        data = json.dumps(translate(texts, wanted)).encode()
        with contextlib.suppress(OSError):  # a read-only cache only costs time
            cached.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=cached.parent, delete=False) as file:
                file.write(_checksum(data) + b"\n" + data)
            os.replace(file.name, cached)
    module, parameters = json.loads(data)
    namespace: dict[str, Any] = {}
    exec(module, namespace)  # cffi's out-of-line module: a table of types
    return Declarations(namespace["ffi"], parameters)
