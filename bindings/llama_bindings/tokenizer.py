"""Text to ids and back, by one libllama."""

import os
from collections.abc import Callable, Iterable
from functools import cached_property, lru_cache
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from llama_bindings.concurrency import Gate
from llama_bindings.decoding import Decoder
from llama_bindings.errors import (
    LlamaError,
    LoadError,
    UnsupportedError,
)
from llama_bindings.library import SPECIAL_TOKENS, open_library
from llama_bindings.loaded import Loaded
from llama_bindings.loading import Overrides, load_vocabulary
from llama_bindings.offsets.aligner import Aligner

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

T = TypeVar("T")

_MAX_LENGTH = 2**31 - 32  # the C API counts in int32_t
_SLACK = 8  # tokens beyond one a byte: BOS, EOS, a prefixed space
_SHORT_PIECE = 64  # bytes; a longer piece takes a second call
_BATCH_CHUNKS = 8  # per thread, so that uneven texts still keep every thread busy
_KEPT_FOR_PICKLES = 4


class _Origin(NamedTuple):
    """What a pickle holds."""

    model: Path
    library: Path
    header: Path
    overrides: tuple[tuple[str, bool | int | float | str], ...]
    stamps: tuple[tuple[int, int], ...]


def _stamps(*paths: Path) -> tuple[tuple[int, int], ...]:
    return tuple((status.st_size, status.st_mtime_ns) for status in map(Path.stat, paths))


@lru_cache(_KEPT_FOR_PICKLES)
def _reopened(origin: _Origin) -> "Tokenizer":
    """A process pool unpickles its function anew for every task."""
    overrides = dict(origin.overrides)
    tokenizer = Tokenizer(origin.model, origin.library, header=origin.header, overrides=overrides)
    if tokenizer._origin != origin:
        raise LoadError(f"{origin.model} or its library has changed since it was first opened")
    return tokenizer


def _as_bytes(text: str | bytes) -> bytes:
    if not isinstance(text, str | bytes):
        raise TypeError(f"expected a str or bytes, not {type(text).__name__}")
    return text.encode() if isinstance(text, str) else text


def _ids_of(ids: Iterable[int]) -> Iterable[int]:
    """numpy's own numbers are ten times slower to look up."""
    if getattr(ids, "ndim", 1) != 1:
        raise TypeError("the ids must be an array of one dimension")
    return ids.tolist() if hasattr(ids, "tolist") else ids


class _Pieces(dict[int, bytes]):
    def __init__(self, read: Callable[[int], bytes]) -> None:
        self._read = read

    def __missing__(self, token: int) -> bytes:
        piece = self[token] = self._read(token)
        return piece


class Tokenizer(Loaded):
    """A model's vocabulary, loaded by one libllama. Safe to share between threads.

    `library` is a libllama, or a folder that holds a build or an installation of one.
    `header` is the library's own `llama.h`, and is looked for near the library if not given.
    `overrides` replaces metadata for this load; the file is not changed.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        library: str | os.PathLike[str],
        *,
        header: str | os.PathLike[str] | None = None,
        overrides: Overrides | None = None,
    ) -> None:
        lib = open_library(Path(library), Path(header) if header else None)
        super().__init__(lib, load_vocabulary(lib, Path(model), overrides or {}), "tokenizer")
        file, given = Path(model).absolute(), tuple((overrides or {}).items())
        self._origin = _Origin(file, lib.path, lib.header, given, _stamps(file, lib.path))
        self._allocate = lib.ffi.new_allocator(should_clear_after_alloc=False)
        self._as_list: Callable[[Any, int], list[int]] = lib.ffi.unpack
        self._calls: dict[str, Callable[..., Any]] = {}
        try:
            if self.vocab_type == "none":  # llama.cpp would abort on the first call
                raise LoadError(f"{model} has no vocabulary")
            self._tokenize = self._bind(
                "tokenize",
                *("text", "text_len", "tokens", "n_tokens_max|n_max_tokens"),
                *("add_special|add_bos", "parse_special|special"),
            )
            self._piece = self._bind("piece", "token", "buf", "length", "lstrip", "special")
            self.vocab_size = self._bind("size")()
        except LlamaError:
            self.close()
            raise
        self._pieces = _Pieces(self._read_piece)
        self._short_piece = lib.ffi.typeof(f"char[{_SHORT_PIECE}]")
        self._takes_buffer = lib.takes("piece", "buf")
        self._takes_length = lib.takes("tokenize", "text_len")
        self._may_add = lib.takes("tokenize", "add_special") or self.adds_bos
        self.can_parse_special = any(lib.takes("tokenize", p) for p in ("parse_special", "special"))
        self.can_render_special = lib.takes("piece", "special")
        self.can_detokenize = lib.has("detokenize")

    def encode(
        self, text: str | bytes, *, add_special: bool = True, parse_special: bool | None = None
    ) -> list[int]:
        """Tokenize exactly these bytes (a `str` as UTF-8).

        `parse_special=None` parses special tokens where the library can; `True` insists.
        """
        return self._encode_one(text, add_special, parse_special, self._as_list)

    def encode_to_numpy(
        self, text: str | bytes, *, add_special: bool = True, parse_special: bool | None = None
    ) -> "NDArray[np.int32]":
        """`encode`, with no Python list in between."""
        import numpy as np

        def as_array(buffer: Any, count: int) -> "NDArray[np.int32]":
            return np.frombuffer(self._library.ffi.buffer(buffer), np.int32, count).copy()

        return self._encode_one(text, add_special, parse_special, as_array)

    def count(
        self, text: str | bytes, *, add_special: bool = True, parse_special: bool | None = None
    ) -> int:
        """How many ids `encode` gives."""
        return self._encode_one(text, add_special, parse_special, lambda _, count: count)

    def offsets(
        self, text: str | bytes, *, add_special: bool = True, parse_special: bool | None = None
    ) -> list[tuple[int, int]]:
        """For each id of `encode`, its start and end in the `str` or `bytes` given.

        Raises `UnsupportedError` if the tokens do not account for the text.
        """
        with self._gate:
            ids = self.encode(text, add_special=add_special, parse_special=parse_special)
            parsed = parse_special is None or bool(parse_special)
            return self._aligner.spans(text, ids, bool(add_special), parsed)

    def encode_batch(
        self,
        texts: Iterable[str | bytes],
        *,
        add_special: bool = True,
        parse_special: bool | None = None,
        threads: int | None = None,
    ) -> list[list[int]]:
        """`encode` each text, on `threads` threads (default: one a core)."""
        from concurrent.futures import ThreadPoolExecutor

        if isinstance(texts, str | bytes):
            raise TypeError("encode_batch takes several texts; use encode for one")
        given = list(texts)
        for index, text in enumerate(given):
            if not isinstance(text, (str, bytes)):
                raise TypeError(f"text {index} is no str or bytes, but {type(text).__name__}")
        items = list(dict.fromkeys(given))  # lines repeat, blank ones most of all
        threads = threads or os.cpu_count() or 1
        size = len(items) // (threads * _BATCH_CHUNKS) + 1
        with self._gate, ThreadPoolExecutor(threads) as pool:
            chunks = pool.map(
                lambda chunk: self._encode_all(chunk, add_special, parse_special, self._as_list),
                (items[start : start + size] for start in range(0, len(items), size)),
            )
            encoded = dict(zip(items, chain.from_iterable(chunks), strict=True))
        return [encoded[text].copy() for text in given]

    def piece(self, token: int) -> bytes:
        """The bytes that one token stands for. They need not be whole UTF-8 characters."""
        with self._gate:
            return self._pieces[token]

    def pieces(self, ids: Iterable[int]) -> list[bytes]:
        with self._gate:
            return list(map(self._pieces.__getitem__, _ids_of(ids)))

    def decode(self, ids: Iterable[int]) -> bytes:
        """The pieces' bytes, joined, none dropped."""
        return b"".join(self.pieces(ids))

    def decode_text(
        self, ids: Iterable[int], *, errors: str = "replace", skip_special: bool = False
    ) -> str:
        """`decode` as UTF-8. `skip_special` leaves out control tokens, such as BOS."""
        if isinstance(ids, str | bytes):
            raise TypeError(f"decode_text takes ids, not {type(ids).__name__}")
        if skip_special:
            ids = [token for token in _ids_of(ids) if token not in self._control_ids]
        return self.decode(ids).decode(errors=errors)

    def decoder(self, *, errors: str = "replace", skip_special: bool = False) -> Decoder:
        """For ids that arrive one by one. All that it gives, joined, is their `decode_text`."""
        skipped = self._control_ids if skip_special else frozenset()
        return Decoder(lambda token: b"" if token in skipped else self.piece(token), errors)

    def detokenize(
        self, ids: Iterable[int], *, remove_special: bool = False, unparse_special: bool = True
    ) -> bytes:
        """llama.cpp's own `llama_detokenize`, which also tidies spaces."""
        tokens = list(ids)
        with self._gate:
            call = self._bind(
                "detokenize",
                *(
                    "tokens",
                    "n_tokens",
                    "text",
                    "text_len_max",
                    "remove_special",
                    "unparse_special",
                ),
            )
            array = self._library.ffi.new("llama_token[]", list(map(self._checked, tokens)))
            return self._fill(
                lambda buffer, size: call(
                    array, len(tokens), buffer, size, bool(remove_special), bool(unparse_special)
                ),
                8 * len(tokens) + _SLACK,
            )

    @property
    def vocab_type(self) -> str:
        """`spm`, `bpe`, `wpm`, `ugm` and so on, as the header names them."""
        if not self._library.has("type"):
            return "spm"  # the only kind before GGUF
        value = self._ask("type")
        return self._library.result_names("type").get(value, str(value))

    @property
    def adds_bos(self) -> bool:
        """Whether the model wants a BOS token, decided as its era's programs did."""
        wanted = self._ask("wants_bos") if self._library.has("wants_bos") else -1
        return self.vocab_type == "spm" if wanted < 0 else bool(wanted)

    @property
    def adds_eos(self) -> bool:
        return bool(self._ask("wants_eos") > 0)  # -1 once meant that the model does not say

    @property
    def stop_ids(self) -> frozenset[int]:
        """The tokens that end a generation. From April 2024 on."""
        with self._gate:
            return frozenset(filter(self._bind("is_stop", "token"), range(self.vocab_size)))

    def special_id(self, name: str) -> int | None:
        """One of `special_ids`, or None. Raises `UnsupportedError` if the library cannot say."""
        if name not in SPECIAL_TOKENS:
            raise ValueError(f"{name!r} is none of {', '.join(SPECIAL_TOKENS)}")
        token = int(self._ask(name))
        return token if 0 <= token < self.vocab_size else None

    @property
    def special_ids(self) -> dict[str, int]:
        """Those of `bos`, `eos`, `eot`, `sep`, `nl`, `pad` and `mask` that the model has."""
        ids = {name: self.special_id(name) for name in SPECIAL_TOKENS if self._library.has(name)}
        return {name: token for name, token in ids.items() if token is not None}

    def token_text(self, token: int) -> bytes:
        """The token as the vocabulary spells it, such as `▁the`."""
        with self._gate:
            return bytes(self._library.ffi.string(self._ask("text", token)))

    def token_id(self, spelling: str | bytes) -> int | None:
        """The id whose `token_text` this is, or None."""
        with self._gate:
            return self._ids_by_spelling.get(_as_bytes(spelling))

    def piece_id(self, piece: str | bytes) -> int | None:
        """The id whose `piece` this is, such as that of ` the`, or None."""
        with self._gate:
            return self._ids_by_piece.get(_as_bytes(piece))

    def token_score(self, token: int) -> float:
        return float(self._ask("score", token))

    def token_attributes(self, token: int) -> frozenset[str]:
        """Such as `{"control"}` or `{"user_defined", "lstrip"}`."""
        value = self._ask("attributes", token)
        names = self._library.result_names("attributes")
        if "lstrip" not in names.values():  # a token had one type before it had flags
            return frozenset([names[value]])
        return frozenset(name for bit, name in names.items() if bit & value)

    def __getstate__(self) -> _Origin:
        with self._gate:
            return self._origin

    def __setstate__(self, origin: _Origin) -> None:
        """Copies in one process share a vocabulary, but each is closed by itself."""
        self._shared = _reopened(origin)
        vars(self).update(vars(self._shared))
        self._gate = Gate(lambda: None, "tokenizer")

    @cached_property
    def _aligner(self) -> Aligner:
        return Aligner(self)

    @cached_property
    def _control_ids(self) -> frozenset[int]:
        return self._ids_with("control")

    @cached_property
    def _ids_by_spelling(self) -> dict[bytes, int]:
        """Of several tokens that are spelt alike, llama.cpp too takes the last."""
        return {self.token_text(token): token for token in range(self.vocab_size)}

    @cached_property
    def _ids_by_piece(self) -> dict[bytes, int]:
        """A byte's own token comes before the others, so it yields to any that has its piece."""
        tokens = range(self.vocab_size)
        in_order = sorted(tokens, key=self._ids_with("byte").__contains__, reverse=True)
        pairs = zip(self.pieces(in_order), in_order, strict=True)
        return {piece: token for piece, token in pairs if piece}

    def _ids_with(self, attribute: str) -> frozenset[int]:
        tokens = range(self.vocab_size)
        return frozenset(token for token in tokens if attribute in self.token_attributes(token))

    def _ask(self, job: str, *tokens: int) -> Any:
        with self._gate:
            if job not in self._calls:
                self._calls[job] = self._bind(job, "token") if tokens else self._bind(job)
            return self._calls[job](*map(self._checked, tokens))

    def _encode_one(
        self,
        text: str | bytes,
        add_special: bool,
        parse_special: bool | None,
        read: Callable[[Any, int], T],
    ) -> T:
        if isinstance(text, list | tuple):
            raise TypeError("this takes one str or bytes; use encode_batch for several")
        with self._gate:
            return self._encode_all([_as_bytes(text)], add_special, parse_special, read)[0]

    def _encode_all(
        self,
        texts: list[str | bytes],
        add_special: bool,
        parse_special: bool | None,
        read: Callable[[Any, int], T],
    ) -> list[T]:
        """`read` makes a result of the buffer and the number of ids in it."""
        if parse_special and not self.can_parse_special:
            raise UnsupportedError("this version of llama.cpp cannot parse special tokens")
        add = self._may_add if add_special else False
        parse = parse_special is None or bool(parse_special)
        tokenize = self._tokenize
        buffer, room, results = None, 0, []
        for text in texts:
            data = text.encode() if isinstance(text, str) else text
            if len(data) > _MAX_LENGTH:
                raise UnsupportedError("llama.cpp cannot tokenize 2 GiB or more at once")
            if not self._takes_length and b"\0" in data:
                raise UnsupportedError("this version of llama.cpp stops reading at a NUL byte")
            count = -len(data) - _SLACK
            while count < 0:  # a negative count is the room that is needed
                if room < -count:
                    if -count > _MAX_LENGTH + _SLACK:
                        raise UnsupportedError("the text has too many tokens for llama.cpp")
                    buffer, room = self._allocate("llama_token[]", -count), -count
                count = tokenize(data, len(data), buffer, room, add, parse)
                if -room <= count < 0:
                    raise LlamaError(f"llama_tokenize failed with {count}")
            results.append(read(buffer, count))
        return results

    def _fill(self, write: Callable[[Any, int], int], size: int) -> bytes:
        """Call a function that fills a buffer, or returns minus the size that it needs."""
        while True:
            buffer = self._allocate("char[]", size)
            length = write(buffer, size)
            if length >= 0:
                return bytes(self._library.ffi.unpack(buffer, length))
            if -length <= size:
                raise LlamaError(f"llama.cpp failed to decode, with {length}")
            size = -length

    def _read_piece(self, token: int) -> bytes:
        self._checked(token)
        if self._takes_buffer:
            buffer = self._library.ffi.new(self._short_piece)
            if (length := self._piece(token, buffer, _SHORT_PIECE, 0, True)) >= 0:
                return bytes(self._library.ffi.unpack(buffer, length))
            return self._fill(lambda room, size: self._piece(token, room, size, 0, True), -length)
        # Before GGUF a piece was a C string, in which the NUL byte's token (3) reads as empty.
        piece = bytes(self._library.ffi.string(self._piece(token, None, 0, 0, True)))
        return b"\0" if token == 3 and not piece else piece
