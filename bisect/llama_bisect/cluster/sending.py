"""Send work to a worker, and its reply back.

Trees, models, attachments and builds go by name. If the worker lacks their contents, those follow.
"""

import io
import pickle
import zipfile
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from llama_bisect.inputs.model import ModelFile
from llama_bisect.observations import Job, Needs
from llama_bisect.providers.base import Attachment, Outbox
from llama_build import Build, Cache, Host, Tree
from llama_build.cache import digest
from llama_build.tree import REGULAR, File

_PARCEL = 8 << 20  # bytes; it passes through the scheduler, which does nothing else meanwhile
Blob = tuple[str, bytes]  # its id and its contents
Pieces = dict[str, list[str]]  # the name of each file of a model, and the ids of its blobs


@dataclass(frozen=True)
class Reply:
    value: Any = None
    error: Exception | None = None
    counts: Counter[str] = field(default_factory=Counter)
    files: dict[str, bytes] = field(default_factory=dict)
    """The files that the work left in its `Outbox`."""


class Lacking(Exception):
    """The worker must first be sent the blobs whose ids are the one argument."""


@dataclass(frozen=True, kw_only=True)
class RemoteBuild(Build):
    """A build that lies on a worker, so that its files cannot be opened here."""

    job: Job
    needs: Needs
    hints: tuple[str, ...]
    """Names by which to find a worker that has this build, or one much like it."""
    worker: str = ""
    read: set[str] | None = None

    @property
    def key(self) -> str:
        return digest(self.prefix.name, self.worker)

    @property
    def sources(self) -> set[str] | None:
        return self.read


def _read_piece(
    check: Callable[[], None] | None, path: Path, at: int, ids: Collection[str]
) -> Iterator[Blob]:
    with path.open("rb") as file:
        file.seek(at)
        data = file.read(_PARCEL)
    if check:
        check()
    return ((blob, data) for blob in ids)


class Package(pickle.Pickler):
    """`data` is the pickled work. A worker's `Unpacker` has a method for each name given here."""

    def __init__(self, work: object) -> None:
        self._blobs: dict[str, File] = {}
        self._outbox: Outbox | None = None
        buffer = io.BytesIO()
        super().__init__(buffer)
        self.dump(work)
        self.data = buffer.getvalue()

    def persistent_id(self, obj: Any) -> tuple[Any, ...] | None:
        if isinstance(obj, Host):
            return ("host",)
        if isinstance(obj, RemoteBuild):
            return "build", obj.job, obj.needs, obj.level, obj.hints, obj.variables
        if isinstance(obj, Outbox):
            self._outbox = obj
            return ("outbox",)
        if isinstance(obj, Tree):
            self._blobs |= {file.id: file for file in obj.files.values()}
            return "tree", {path: (file.id, file.mode) for path, file in obj.files.items()}
        if isinstance(obj, ModelFile):
            pieces = self._pieces(obj.key, [obj.path, *obj.files[1:]], obj.require_unchanged)
            return "model", obj.key, obj.architecture, obj.is_gguf, pieces
        if isinstance(obj, Attachment):
            return "attachment", obj.key, self._pieces(obj.key, obj.files)
        return None

    def _pieces(
        self, key: str, files: Sequence[Path], check: Callable[[], None] | None = None
    ) -> Pieces:
        """`check` raises an error if the files have changed since the key was made."""
        pieces: Pieces = {}
        for path in files:
            pieces[path.name] = []
            for offset in range(0, path.stat().st_size, _PARCEL):
                blob = digest(key, len(pieces), offset)
                self._blobs[blob] = File(blob, REGULAR, partial(_read_piece, check, path, offset))
                pieces[path.name].append(blob)
        return pieces

    def parcels(self, ids: Collection[str]) -> Iterator[dict[str, bytes]]:
        """The contents of these blobs, a few megabytes at a time."""
        parcel, size = {}, 0
        for blob, data in Tree(self._blobs).read(ids):
            parcel[blob], size = data, size + len(data)
            if size >= _PARCEL:
                yield parcel
                parcel, size = {}, 0
        if parcel:
            yield parcel

    def open_reply(self, data: bytes) -> Reply:
        """The files of the reply go into our outbox."""
        reply: Reply = pickle.loads(data)
        for name, contents in reply.files.items():
            assert self._outbox
            path = self._outbox.path / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(contents)
        return reply


class Blobs:
    """The contents that a worker has been sent. Each parcel of them is an entry of its cache."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._parcel_of = {
            blob: key for key in cache.keys("parcels") for blob in cache.peek("parcels", key) or ()
        }

    def add(self, parcel: Mapping[str, bytes]) -> None:
        def write(folder: Path) -> list[str]:
            with zipfile.ZipFile(folder / "blobs.zip", "w") as archive:
                for blob, data in parcel.items():
                    archive.writestr(blob, data)
            return list(parcel)

        key = digest(sorted(parcel))
        self._cache.ensure("parcels", key, write)
        self._parcel_of |= dict.fromkeys(parcel, key)

    def require(self, ids: Collection[str]) -> None:
        """Raise `Lacking` unless all are here. From then on they cannot be evicted."""
        keys = {self._parcel_of[blob] for blob in ids if blob in self._parcel_of}
        sound = {key for key in keys if self._cache.get("parcels", key)}
        if lacking := [blob for blob in ids if self._parcel_of.get(blob) not in sound]:
            raise Lacking(list(dict.fromkeys(lacking)))

    def read(self, ids: Collection[str]) -> Iterator[Blob]:
        by_parcel = defaultdict(list)
        for blob in ids:
            by_parcel[self._parcel_of[blob]].append(blob)
        for key, blobs in by_parcel.items():
            with zipfile.ZipFile(self._cache.folder_of("parcels") / key / "blobs.zip") as archive:
                yield from ((blob, archive.read(blob)) for blob in blobs)

    def take(self, blob: str) -> bytes:
        """Read a blob and drop its parcel, so that a model never takes twice its size on disk."""
        [(_, data)] = self.read([blob])
        entry = self._cache.get("parcels", self._parcel_of[blob])
        if entry and entry.facts[-1] == blob:
            self._cache.discard(entry)
        return data


class Unpacker(pickle.Unpickler):
    """Opens a `Package` on a worker. It may raise `Lacking`, or whatever getting a build does."""

    def __init__(
        self, data: bytes, host: Host, blobs: Blobs, build: Callable[..., Build], outbox: Path
    ) -> None:
        super().__init__(io.BytesIO(data))
        self._host, self._blobs = host, blobs
        self._makers: dict[str, Callable[..., object]] = {
            "host": lambda: host,
            "build": lambda *what: replace(build(*what[:-1]), variables=what[-1]),
            "outbox": lambda: Outbox(outbox),
            "tree": self._tree,
            "model": self._model,
            "attachment": lambda key, pieces: Attachment(key, tuple(self._join(pieces))),
        }

    def persistent_load(self, reference: tuple[Any, ...]) -> object:
        name, *details = reference
        return self._makers[name](*details)

    def _tree(self, files: Mapping[str, tuple[str, str]]) -> Tree:
        self._blobs.require([blob for blob, _ in files.values()])
        return Tree({path: File(*file, self._blobs.read) for path, file in files.items()})

    def _model(self, key: str, architecture: str, is_gguf: bool, pieces: Pieces) -> ModelFile:
        paths = self._join(pieces)
        return ModelFile(paths[0], key, architecture, is_gguf).watching(paths)

    def _join(self, pieces: Pieces) -> list[Path]:
        def join(folder: Path) -> None:
            self._blobs.require([blob for blobs in pieces.values() for blob in blobs])
            for name, blobs in pieces.items():
                with (folder / name).open("wb") as file:
                    file.writelines(map(self._blobs.take, blobs))

        folder = self._host.cache.ensure("models", digest(pieces), join).path
        return [folder / name for name in pieces]
