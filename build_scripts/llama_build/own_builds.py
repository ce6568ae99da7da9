"""A build or an installation of the user's own. It is copied into the cache, and only read."""

import mmap
import re
import shutil
from collections.abc import Collection
from pathlib import Path

from llama_bindings import HeaderError, LibraryError, linking
from llama_bindings.header import find_header
from llama_build import upstream
from llama_build.backends import BACKENDS
from llama_build.cache import digest
from llama_build.errors import HostError, InputError
from llama_build.host import Host
from llama_build.native.options import Build, Level
from llama_build.repos import open_source

_LIBRARY = re.compile(r"(lib)?(llama|ggml|mtmd)[\w.-]*\.(so[.\d]*|dylib|dll|metal)|.*\.metallib")
_CMAKE_CACHE, _CONFIGURATION = "CMakeCache.txt", "llama-config.cmake"


def _headers_in(*folders: Path) -> dict[str, bytes]:
    files = (path for folder in folders for path in folder.glob("*.h"))
    return {it.name: it.read_bytes() for it in files if it.name.startswith(("llama", "gg"))}


def _setting(file: Path, pattern: str) -> str:
    text = file.read_text(encoding="utf-8", errors="replace") if file.is_file() else ""
    found = re.search(pattern, text, re.MULTILINE)
    return found[1] if found else ""


def _headers_of_a_build_tree(host: Host, tree: Path, library: Path) -> dict[str, bytes]:
    """The sources may have moved on since the build, and another era's structs give garbage."""
    sources = Path(_setting(tree / _CMAKE_CACHE, r"^llama\.cpp_SOURCE_DIR:\w+=(.+)$") or tree)
    folders = sources, sources / "include", sources / "ggml" / "include"
    changed = [path.stat().st_mtime_ns for folder in folders for path in folder.glob("*.h")]
    are_older = bool(changed) and max(changed) <= library.stat().st_mtime_ns
    commit = _setting(tree / _CONFIGURATION, r"LLAMA_BUILD_COMMIT +([0-9a-f]{7,40})\b")
    if not commit or not (sources / ".git").exists():
        if are_older:
            return _headers_in(*folders)
        raise InputError(
            f"the llama.h that {tree} was built from is gone, or has changed since:"
            " build it again, or name an installation (cmake --install)"
        )
    source = open_source(host, sources)
    commit = source.resolve(commit)
    # CMake notes the commit when it configures, and a later build need not do that again.
    if are_older and (
        commit == source.resolve("HEAD")
        or max(changed) > (tree / _CONFIGURATION).stat().st_mtime_ns
    ):
        return _headers_in(*folders)
    headers = source.tree(commit).only(lambda path: bool(upstream.PUBLIC_HEADER.match(path)))
    return {Path(path).name: text for path, text in headers.read(headers.files)}


def _headers(host: Host, folder: Path, library: Path) -> dict[str, bytes]:
    for tree in library.parents[:3]:
        if (tree / _CMAKE_CACHE).is_file():
            return _headers_of_a_build_tree(host, tree, library)
    try:
        header = find_header(library)
    except HeaderError:
        header = None
    if not header or not header.is_relative_to(folder):
        raise InputError(
            f"{folder} has no llama.h: copy the headers of its version into {folder / 'include'},"
            " or give its build number with --repo releases"
        )
    return _headers_in(header.parent)


def _backend_in(files: list[Path]) -> str:
    for path in filter(lambda it: it.stat().st_size, files):
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            for name, backend in BACKENDS.items():
                if data.find(backend.mark) >= 0:
                    return name
    return "cpu"


def _stamps(files: dict[str, Path]) -> list[tuple[object, ...]]:
    statuses = ((name, path, path.stat()) for name, path in sorted(files.items()))
    return [
        (name, str(path), it.st_size, it.st_mtime_ns, it.st_ctime_ns) for name, path, it in statuses
    ]


def open_folder(host: Host, name: str, backend: str | None, programs: Collection[str]) -> Build:
    """Without a `backend`, it runs on the GPU that it was built for, if any."""
    folder = Path(name).expanduser().resolve()
    try:
        library = linking.find_library(folder)
    except LibraryError as error:
        raise InputError(str(error)) from None
    beside = [library.parent, library.parent.parent / "bin"]
    found = [path for place in beside if place.is_dir() for path in sorted(place.iterdir())]
    libraries = {it.name: it for it in found if _LIBRARY.fullmatch(it.name) and it.is_file()}
    libraries |= linking.own_ggml(library)
    wanted = {"llama-server", "llama-completion", *programs}
    if "llama-completion" in programs:
        wanted.add("llama-cli")  # which it once was
    files = libraries | {it.name: it for it in found if upstream.file_stem(it.name) in wanted}
    headers, stamps = _headers(host, folder, library), _stamps(files)

    def copy(entry: Path) -> str:
        for part in ("bin", "include"):
            (entry / part).mkdir()
        for header, text in headers.items():
            (entry / "include" / header).write_bytes(text)
        copies: dict[Path, Path] = {}  # a library has several names, and is loaded only once
        for file, path in files.items():
            if first := copies.get(path.resolve()):
                (entry / "bin" / file).hardlink_to(first)
            else:
                copies[path.resolve()] = Path(shutil.copy(path, entry / "bin" / file))
        if _stamps(files) != stamps:
            raise HostError(f"{folder} changed while it was read: let its build finish")
        (entry / "build.log").write_text(f"Copied from {folder}\n", encoding="utf-8")
        return _backend_in(list(libraries.values()))

    entry = host.cache.ensure("builds", digest(stamps, sorted(headers.items())), copy)
    search_path = [entry.path / "bin", library.parent]
    return Build(entry.path, Level.OWN, backend or entry.facts, search_path, name)
