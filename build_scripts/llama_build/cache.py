"""A folder of entries that appear whole, are checked before use, and are evicted oldest first.

An entry is `entries/KIND/KEY/`. It is made in the run's scratch folder and renamed into place.
Each run holds a lock on `runs/ID/` and lists there the entries that it has touched: no run
evicts those while the lock is held, and the folder of a run that died is swept away.
So are the scratch folders that it lists there as lying outside the cache.

The cache may be put in a folder that holds a user's own files, so only what can be recognised as
ours is ever counted or removed.
"""

import contextlib
import hashlib
import json
import os
import re
import shutil
import tempfile
import threading
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock
import platformdirs

from llama_build.errors import HostError, InputError

DEFAULT_LIMIT = 10 * 10**9
_MANIFEST = ".entry.json"
_MOST_USED = ".llama-bisect.size"  # an upper bound, so that few runs need to measure the cache
_RUN = "llama-bisect-"
_OUTSIDE = "outside"  # a run's list of its scratch folders that are not in the cache
_NAME_OF_A_RUN = re.compile(rf"{_RUN}\w{{8}}")  # as `mkdtemp` makes it
_DECLARATIONS = re.compile(rb"[0-9a-f]{64}\n\[")  # how a file of the bindings' own cache starts
_shared_checksums: dict[tuple[int, ...], int] = {}
"""Of files that several entries hold as hard links, such as conda's 700 MB of MKL."""
_LAYOUT = 3  # part of every key: raise it when an entry's meaning changes


def digest(*parts: object) -> str:
    """A key for plain values: strings, bytes, numbers, and lists, tuples or dicts of them."""
    return hashlib.sha256(repr((_LAYOUT, parts)).encode(errors="backslashreplace")).hexdigest()[:32]


@dataclass(frozen=True)
class Entry:
    path: Path
    facts: Any
    """What the entry's maker returned: JSON data."""


def _files(folder: Path) -> Iterator[Path]:
    for parent, _, names in os.walk(folder):
        yield from (Path(parent, name) for name in names if name != _MANIFEST)


def _is_intact(path: str, checksum: int) -> bool:
    return os.path.isfile(path) and _checksum(path) == checksum


def _checksum(path: str) -> int:
    """It takes no `Path`, which costs more to make than most files do to check."""
    status = os.stat(path)
    identity = (status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns)
    is_shared = status.st_nlink > 1
    if is_shared and identity in _shared_checksums:
        return _shared_checksums[identity]
    total = 0
    with open(path, "rb") as file:
        while chunk := file.read(1 << 20):
            total = zlib.crc32(chunk, total)
    if is_shared:
        _shared_checksums[identity] = total
    return total


def _size(folder: Path) -> int:
    total = 0
    for path in (folder / _MANIFEST, *_files(folder)):
        with contextlib.suppress(FileNotFoundError):
            status = path.lstat()
            total += status.st_size // status.st_nlink  # entries can share a file
    return total


def _remove_run(run: Path) -> None:
    """If a folder outside is still in use, the run's own stays, so that a later sweep finds it."""
    listed = []
    with contextlib.suppress(FileNotFoundError):
        listed = [Path(os.fsdecode(line)) for line in (run / _OUTSIDE).read_bytes().splitlines()]
    outside = [path for path in listed if _NAME_OF_A_RUN.fullmatch(path.name)]
    for folder in outside:
        shutil.rmtree(folder, ignore_errors=True)
    if not any(map(os.path.isdir, outside)):
        shutil.rmtree(run, ignore_errors=True)


class Cache:
    """Thread-safe, and safe to share between processes. `close` applies the size limit."""

    def __init__(self, root: Path | None = None) -> None:
        default = os.environ.get("LLAMA_BISECT_CACHE") or platformdirs.user_cache_dir(
            "llama-bisect"
        )
        self.root = Path(root or default).expanduser().resolve()
        self._entries = self.root / "entries"
        (self.root / "runs").mkdir(parents=True, exist_ok=True)
        self._lock = filelock.FileLock(self.root / ".llama-bisect.lock")
        self._making: dict[Path, threading.Lock] = defaultdict(threading.Lock)
        self._held: dict[Path, Entry] = {}
        self._grew = False
        self._may_be_larger: set[Path] = set()
        with self._lock:
            self._run = Path(tempfile.mkdtemp(prefix=_RUN, dir=self.root / "runs"))
            self._alive = filelock.FileLock(self._run / "alive", thread_local=False)
            self._alive.acquire()

    def scratch(self) -> Path:
        """A new folder that lasts until `close` at most."""
        return Path(tempfile.mkdtemp(dir=self._run))

    def short_scratch(self, longest: int, places: Sequence[Path]) -> Path:
        """A scratch folder whose path has at most `longest` characters, if need be in `places`."""
        if len(str(folder := self.scratch())) <= longest:
            return folder
        folder.rmdir()
        for place in places:
            with contextlib.suppress(OSError):
                # Tools see through links, and through Windows' short names such as RUNNER~1.
                folder = Path(tempfile.mkdtemp(prefix=_RUN, dir=place.resolve()))
                if len(str(folder)) <= longest:
                    with self._lock, (self._run / _OUTSIDE).open("ab") as file:
                        file.write(os.fsencode(folder) + b"\n")
                    return folder
                folder.rmdir()
        raise HostError(
            f"a build needs a folder whose path has at most {longest} characters, and none can be"
            f" made in the cache or in {', '.join(map(str, places))}: set TEMP to a short path"
            " that you can write to"
        )

    def shared_scratch(self, name: str) -> Path:
        """A folder that lasts until `close`, and is the same for all who ask by this name."""
        (self._run / name).mkdir(exist_ok=True)
        return self._run / name

    @contextlib.contextmanager
    def temporary(self) -> Iterator[Path]:
        folder = self.scratch()
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def folder_of(self, kind: str) -> Path:
        """Where a child process can look for entries. It has to check their files itself."""
        return self._entries / kind

    def keys(self, kind: str, prefix: str = "") -> list[str]:
        folder = self._entries / kind
        return [
            key for key in (os.listdir(folder) if folder.is_dir() else ()) if key.startswith(prefix)
        ]

    def peek(self, kind: str, key: str) -> Any:
        """An entry's facts, or None, without checking or holding its files."""
        manifest = self._manifest(self._entries / kind / key)
        return manifest and manifest["facts"]

    def get(self, kind: str, key: str) -> Entry | None:
        """Return an entry and hold it until `close`. One that is damaged is removed."""
        path = self._entries / kind / key
        if path in self._held:
            return self._held[path]
        with self._lock:
            if not path.exists():
                return None
            self._hold(path)
            manifest = self._manifest(path)
            if not manifest or not all(
                _is_intact(os.path.join(path, name), checksum)
                for name, checksum in manifest["files"].items()
            ):
                self._remove(path)
                return None
            if not manifest["files"]:  # it may be a growing one
                self._may_be_larger.add(path)
        return self._held.setdefault(path, Entry(path, manifest["facts"]))

    def put(self, kind: str, key: str, folder: Path, facts: Any, *, growing: bool = False) -> Entry:
        """Move a scratch folder into the cache. The files of a `growing` entry are not checked."""
        # Python writes its bytecode anew whenever that is stale, as some packages ship it.
        checked = () if growing else (it for it in _files(folder) if it.suffix != ".pyc")
        files = {str(path.relative_to(folder)): _checksum(str(path)) for path in checked}
        body = json.dumps({"files": files, "facts": facts}).encode()
        (folder / _MANIFEST).write_bytes(b"%d\n%s" % (zlib.crc32(body), body))
        path = self._entries / kind / key
        with self._lock:
            if existing := self.get(kind, key):  # another run was faster
                return existing
            path.parent.mkdir(parents=True, exist_ok=True)
            folder.rename(path)
            self._hold(path)
            self._may_be_larger.add(path)
        self._grew = True
        return self._held.setdefault(path, Entry(path, json.loads(body)["facts"]))

    def making(self, kind: str, key: str) -> threading.Lock:
        """The lock that keeps two threads from making the same entry."""
        return self._making[self._entries / kind / key]

    def ensure(
        self, kind: str, key: str, make: Callable[[Path], Any], *, growing: bool = False
    ) -> Entry:
        """Return an entry; if there is none, `make` fills a folder and returns the facts."""
        with self.making(kind, key):
            if entry := self.get(kind, key):
                return entry
            with self.temporary() as folder:
                return self.put(kind, key, folder, make(folder), growing=growing)

    def replace(self, kind: str, key: str, facts: Any) -> None:
        """Put an entry of facts alone in the place of any that is there."""
        if stale := self.get(kind, key):
            self.discard(stale)
        self.ensure(kind, key, lambda _: facts)

    def discard(self, entry: Entry) -> None:
        with self._lock:
            self._remove(entry.path)

    @property
    def limit(self) -> int:
        """The size in bytes to which the cache is pruned after a run that added to it."""
        with contextlib.suppress(FileNotFoundError, ValueError):
            return int((self.root / "limit").read_text())
        return DEFAULT_LIMIT

    @limit.setter
    def limit(self, size: int) -> None:
        path = self.root / "limit"
        if path.exists() and not path.read_bytes().strip().isdigit():
            raise InputError(f"{path} is not ours, so the limit cannot be kept there: move it")
        path.write_text(str(size))

    def usage(self) -> dict[str, tuple[int, int]]:
        """The number of entries and their bytes, by kind."""
        sizes = defaultdict(list)
        for path in sorted(self._all_entries()):
            sizes[path.parent.name].append(_size(path))
        return {kind: (len(each), sum(each)) for kind, each in sizes.items()}

    def prune(self, limit: int) -> int:
        """Evict the least recently used entries that no run holds. Return the bytes freed."""
        with self._lock:
            held = self._sweep_runs()
            paths = sorted(self._all_entries(), key=lambda path: path.stat().st_mtime_ns)
            sizes = {path: _size(path) for path in paths}
            total = start = sum(sizes.values())
            for path in paths:
                if total > limit and f"{path.parent.name}/{path.name}" not in held:
                    with contextlib.suppress(PermissionError):  # on Windows: a program uses it
                        self._remove(path)
                        total -= sizes[path]
            if not limit:
                self._remove_declarations()
            (self.root / _MOST_USED).write_text(str(total))
        return start - total

    def close(self) -> None:
        # What this run used is kept, so that a path that it printed is still there.
        try:
            if self._grew:
                self._grew = False
                self._keep_to_the_limit()
        finally:
            self._alive.release()
            _remove_run(self._run)

    def _keep_to_the_limit(self) -> None:
        """A run that was killed has added nothing to the bound, so then all is measured."""
        added, bound = sum(map(_size, self._may_be_larger)), self.root / _MOST_USED
        with self._lock:
            runs = os.listdir(self.root / "runs")
            self._sweep_runs()
            if len(runs) == len(os.listdir(self.root / "runs")):
                with contextlib.suppress(FileNotFoundError, ValueError):
                    if (most := int(bound.read_text()) + added) <= self.limit:
                        bound.write_text(str(most))
                        return
            self.prune(self.limit)

    def _hold(self, path: Path) -> None:
        with (self._run / "held").open("a") as file:
            file.write(f"{path.parent.name}/{path.name}\n")
        os.utime(path)

    def _all_entries(self) -> list[Path]:
        return [manifest.parent for manifest in self._entries.glob(f"*/*/{_MANIFEST}")]

    def _remove(self, path: Path) -> None:
        self._held.pop(path, None)
        trash = self.scratch() / "trash"
        with contextlib.suppress(FileNotFoundError):
            path.rename(trash)  # in one step, so that no half of an entry is ever left
        shutil.rmtree(trash.parent, ignore_errors=True)

    def _remove_declarations(self) -> None:
        for path in self.root.glob("declarations/*"):
            with contextlib.suppress(FileNotFoundError, IsADirectoryError):
                with path.open("rb") as file:
                    start = file.read(100)
                if _DECLARATIONS.match(start):
                    path.unlink()

    def _sweep_runs(self) -> set[str]:
        """Remove what dead runs left, and return the entries that live ones hold."""
        held: set[str] = set()
        for run in (self.root / "runs").glob(f"{_RUN}*"):
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                try:
                    with filelock.FileLock(run / "alive", timeout=0):
                        pass
                except filelock.Timeout:
                    held.update((run / "held").read_text().split())
                else:  # only now, since Windows cannot remove a file that is open
                    _remove_run(run)
        return held

    @staticmethod
    def _manifest(path: Path) -> Any:
        try:
            checksum, _, body = (path / _MANIFEST).read_bytes().partition(b"\n")
        except (FileNotFoundError, NotADirectoryError):
            return None
        return json.loads(body) if checksum == b"%d" % zlib.crc32(body) else None
