"""Pack work for a worker. Trees, models and builds go by name, and their contents only if asked."""

import io
import pickle
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from llama_bisect.cluster.messages import Order, Reply
from llama_bisect.inputs.model import ModelFile
from llama_bisect.providers.base import Outbox
from llama_build import Build, Host, Tree
from llama_build.cache import digest
from llama_build.tree import Store

_PARCEL = 8 << 20  # bytes; it passes through the scheduler, which does nothing else meanwhile


@dataclass(frozen=True, kw_only=True)
class RemoteBuild(Build):
    """One that lies on a worker, so that its files cannot be opened here."""

    order: Order
    worker: str
    read: set[str] | None

    @property
    def key(self) -> str:
        return digest(self.prefix.name, self.worker)

    @property
    def sources(self) -> set[str] | None:
        return self.read


def _read_piece(
    model: ModelFile, path: Path, offset: int, ids: Collection[str]
) -> list[tuple[str, bytes]]:
    with path.open("rb") as file:
        file.seek(offset)
        data = file.read(_PARCEL)
    model.require_unchanged()
    return [(blob, data) for blob in ids]


class Package(pickle.Pickler):
    """`data` is the pickled work. A worker's `Unpacker` has a method for each name given here."""

    def __init__(self, work: object) -> None:
        self._stores: dict[str, Store] = {}
        self._models: dict[str, ModelFile] = {}
        self._outbox: Outbox | None = None
        buffer = io.BytesIO()
        super().__init__(buffer)
        self.dump(work)
        self.data = buffer.getvalue()

    def persistent_id(self, obj: Any) -> tuple[Any, ...] | None:
        if isinstance(obj, Host):
            return ("host",)
        if isinstance(obj, RemoteBuild):
            return "build", obj.order
        if isinstance(obj, Outbox):
            self._outbox = obj
            return ("outbox",)
        if isinstance(obj, Tree):
            self._stores |= {file.id: file.store for file in obj.files.values()}
            return "tree", {path: (file.id, file.mode) for path, file in obj.files.items()}
        if isinstance(obj, ModelFile):
            self._models[obj.key] = obj
            return "model", obj.key, obj.architecture, obj.is_gguf, self._pieces(obj)
        return None

    def _pieces(self, model: ModelFile) -> dict[str, list[str]]:
        """The ids of each file's pieces."""
        pieces: dict[str, list[str]] = {}
        for path in (model.path, *model.files[1:]):
            status, pieces[path.name] = path.stat(), []
            for offset in range(0, status.st_size, _PARCEL):
                blob = digest(model.key, len(pieces), offset)
                self._stores[blob] = partial(_read_piece, model, path, offset)
                pieces[path.name].append(blob)
        return pieces

    def parcels(self, ids: Collection[str]) -> Iterator[dict[str, bytes]]:
        """The contents of these blobs, a few megabytes at a time."""
        wanted = defaultdict(list)
        for blob in ids:
            wanted[self._stores[blob]].append(blob)
        parcel, size = {}, 0
        for store, its_ids in wanted.items():
            for blob, data in store(its_ids):
                parcel[blob], size = data, size + len(data)
                if size >= _PARCEL:
                    yield parcel
                    parcel, size = {}, 0
        if parcel:
            yield parcel

    def open_reply(self, data: bytes) -> Reply:
        """A model in it is ours again, and its files are put into our outbox."""
        models = self._models

        class Reader(pickle.Unpickler):
            def persistent_load(self, key: str) -> ModelFile:
                return models[key]

        reply: Reply = Reader(io.BytesIO(data)).load()
        for name, contents in reply.files.items():
            assert self._outbox
            path = self._outbox.path / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(contents)
        return reply
