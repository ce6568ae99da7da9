"""A worker's side of `sending`: keep the blobs that arrive, and make trees and models of them."""

import io
import pickle
import zipfile
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from llama_bisect.cluster.messages import Lacking, Order, Reply
from llama_bisect.inputs.model import ModelFile
from llama_bisect.providers.base import Outbox
from llama_build import Build, Cache, Host, Tree
from llama_build.cache import digest
from llama_build.tree import File


class Blobs:
    """Each parcel is one entry of the cache."""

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
        if lacking := [
            blob for blob in dict.fromkeys(ids) if self._parcel_of.get(blob) not in sound
        ]:
            raise Lacking(lacking)

    def read(self, ids: Collection[str]) -> Iterator[tuple[str, bytes]]:
        by_parcel = defaultdict(list)
        for blob in ids:
            by_parcel[self._parcel_of[blob]].append(blob)
        for key, blobs in by_parcel.items():
            with zipfile.ZipFile(self._cache.folder_of("parcels") / key / "blobs.zip") as archive:
                yield from ((blob, archive.read(blob)) for blob in blobs)

    def take(self, blob: str) -> bytes:
        """Read it and drop its parcel, so that a model never takes twice its size on disk."""
        [(_, data)] = self.read([blob])
        entry = self._cache.get("parcels", self._parcel_of[blob])
        if entry and entry.facts[-1] == blob:
            self._cache.discard(entry)
        return data


class Unpacker(pickle.Unpickler):
    """Loading may raise `Lacking`, and whatever getting a build does."""

    def __init__(
        self, data: bytes, host: Host, blobs: Blobs, build: Callable[[Order], Build], outbox: Path
    ) -> None:
        super().__init__(io.BytesIO(data))
        self._host, self._blobs = host, blobs
        self._makers: dict[str, Callable[..., object]] = {
            "host": lambda: host,
            "build": build,
            "outbox": lambda: Outbox(outbox),
            "tree": self._tree,
            "model": self._model,
        }

    def persistent_load(self, reference: tuple[Any, ...]) -> object:
        name, *details = reference
        return self._makers[name](*details)

    def _tree(self, files: Mapping[str, tuple[str, str]]) -> Tree:
        self._blobs.require([blob for blob, _ in files.values()])
        return Tree({path: File(*file, self._blobs.read) for path, file in files.items()})

    def _model(
        self, key: str, architecture: str, is_gguf: bool, pieces: Mapping[str, list[str]]
    ) -> ModelFile:
        def join(folder: Path) -> None:
            self._blobs.require([blob for blobs in pieces.values() for blob in blobs])
            for name, blobs in pieces.items():
                with (folder / name).open("wb") as file:
                    file.writelines(map(self._blobs.take, blobs))

        folder = self._host.cache.ensure("models", digest(pieces), join).path
        paths = [folder / name for name in pieces]
        return ModelFile(paths[0], key, architecture, is_gguf).watching(paths)


def pack_reply(reply: Reply) -> bytes:
    class Packer(pickle.Pickler):
        def persistent_id(self, obj: Any) -> str | None:
            return obj.key if isinstance(obj, ModelFile) else None

    buffer = io.BytesIO()
    Packer(buffer).dump(reply)
    return buffer.getvalue()
