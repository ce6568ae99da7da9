"""Serve a model's tokenizers over standard input and output, as pickles.

This file runs in the converter's environment, so it imports nothing of ours.
"""

from __future__ import annotations

import functools
import json
import os
import pickle
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, PreTrainedTokenizerFast

_PROTOCOL = 4
_SAMPLE = 200
_SENTENCEPIECE_FILES = ("tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "spm.model")
# Byte-level BPE writes each byte as a printable character: these as themselves, the rest after 255.
_PLAIN = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTES = {chr(byte): byte for byte in _PLAIN}
_BYTES.update({chr(256 + i): byte for i, byte in enumerate(sorted(set(range(256)) - set(_PLAIN)))})

Judge = Callable[[str, bool], "list[int] | None"]
"""A text's ids with none added, given whether to parse special tokens. None if it cannot say."""


def _open_sentencepiece(path: Path) -> Any:
    from sentencepiece import SentencePieceProcessor

    return SentencePieceProcessor(model_proto=path.read_bytes())


class _SentencePieceAlone:
    """As much of transformers' interface as is used here. It adds BOS, as a Llama does."""

    def __init__(self, path: Path) -> None:
        self._model = _open_sentencepiece(path)
        self.convert_ids_to_tokens = self._model.id_to_piece

    def __len__(self) -> int:
        return len(self._model)

    def get_added_vocab(self) -> dict[str, int]:
        return {}

    def encode(self, text: str, add_special_tokens: bool, **_: object) -> Any:
        return self._model.encode(text, add_bos=add_special_tokens and self._model.bos_id() >= 0)

    def decode(self, ids: list[int], **_: object) -> Any:
        return self._model.decode(ids)


def _open(folder: Path) -> Any:
    names = [path.name for path in folder.iterdir()]
    if names == ["tokenizer.model"]:
        return _SentencePieceAlone(folder / names[0])
    if names == ["tokenizer.json"]:
        return PreTrainedTokenizerFast(tokenizer_file=str(folder / names[0]))
    return AutoTokenizer.from_pretrained(str(folder), trust_remote_code=True)


def _own_files(folder: Path, tokenizer: Any) -> dict[str, Judge]:
    """transformers rebuilds a tokenizer from these, not always faithfully. The original first."""
    judges: dict[str, Judge] = {}
    backend = getattr(tokenizer, "backend_tokenizer", None)
    added = list(tokenizer.get_added_vocab())
    files = [folder / name for name in _SENTENCEPIECE_FILES if (folder / name).is_file()]
    # The first byte tells SentencePiece's file from tiktoken's, which has that name too.
    if files and backend and files[0].read_bytes().startswith(b"\n"):
        model = _open_sentencepiece(files[0])

        def by_sentencepiece(text: str, _: bool) -> list[int] | None:
            if any(token in text for token in added):
                return None
            return list(tokenizer.convert_tokens_to_ids(model.encode(text, out_type=str)))

        judges[f"SentencePiece on the model's own {files[0].name}"] = by_sentencepiece
    if backend and (folder / "tokenizer.json").is_file():
        original = type(backend).from_file(str(folder / "tokenizer.json"))
        original.no_truncation()
        original.no_padding()

        def by_tokenizers(text: str, parse_special: bool) -> list[int]:
            original.encode_special_tokens = not parse_special
            return list(original.encode(text, add_special_tokens=False).ids)

        judges["the model's own tokenizer.json"] = by_tokenizers
    return judges


class _Reference:
    def __init__(self, folder: Path) -> None:
        tokenizer = self.tokenizer = _open(folder)
        backend = getattr(tokenizer, "backend_tokenizer", None)
        self._decoder = json.dumps(json.loads(backend.to_str())["decoder"]) if backend else ""
        self._is_byte_level = "ByteLevel" in self._decoder or hasattr(tokenizer, "byte_decoder")
        self._added = set(tokenizer.get_added_vocab().values())
        self._judges = _own_files(folder, tokenizer)
        self._piece = functools.cache(self._work_out_piece)

    def text_of(self, token: int) -> str:
        text = self.tokenizer.convert_ids_to_tokens(token) or ""
        return text.decode(errors="replace") if isinstance(text, bytes) else str(text)

    def _work_out_piece(self, token: int) -> bytes:
        text = self.text_of(token)
        if token in self._added:
            return text.encode()
        if self._is_byte_level and set(text) <= _BYTES.keys():
            return bytes(map(_BYTES.__getitem__, text))
        if re.fullmatch("<0x[0-9A-F]{2}>", text):
            return bytes([int(text[3:5], 16)])
        if "WordPiece" in self._decoder:
            return (text[2:] if text.startswith("##") else " " + text).encode()
        return text.replace("\u2581", " ").encode()

    def _encode(self, text: str, add_special: bool, parse_special: bool) -> list[int]:
        options = {"add_special_tokens": add_special, "split_special_tokens": not parse_special}
        return list(self.tokenizer.encode(text, **options))

    def _framed(self, ids: list[int]) -> list[int]:
        """Put the special tokens that transformers adds around these ids."""
        bare, whole = self._encode("a", False, True), self._encode("a", True, True)
        start = next(at for at in range(len(whole)) if whole[at : at + len(bare)] == bare)
        return whole[:start] + ids + whole[start + len(bare) :]

    def observe(self, data: bytes, add_special: bool, parse_special: bool) -> Any:
        """The ids, pieces and decoded text, and each other judge's name, ids and pieces."""
        if (text := data.decode(errors="replace")).encode() != data:
            return "the text is not UTF-8"
        ids = self._encode(text, add_special, parse_special)
        decoded = self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        others = []
        for name, judge in self._judges.items():
            if (its := judge(text, parse_special)) is not None:
                its = self._framed(its) if add_special else its
                others.append((name, its, list(map(self._piece, its))))
        return ids, list(map(self._piece, ids)), decoded.encode(errors="replace"), others

    def render(self, request: dict[str, Any], template: str | None) -> Any:
        # A request has a call's arguments as a string of JSON, and templates expect the object.
        for message in request["messages"]:
            for call in message.get("tool_calls") or ():
                if isinstance(call["function"].get("arguments"), str):
                    call["function"]["arguments"] = json.loads(call["function"]["arguments"])
        prompt = self.tokenizer.apply_chat_template(
            request["messages"],
            tools=request.get("tools") or None,
            chat_template=template,
            add_generation_prompt=request.get("add_generation_prompt", True),
            tokenize=False,
            **(request.get("chat_template_kwargs") or {}),
        )
        return prompt.encode()

    def answer(self, method: str, arguments: tuple[Any, ...]) -> Any:
        """A string says why there is no answer."""
        try:
            return getattr(self, method)(*arguments)
        except MemoryError:
            raise
        except Exception as error:
            return f"{type(error).__name__}: {error}"


def main() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # a tokenizer's own code may print
    reference = _Reference(Path(sys.argv[1]))
    size = len(reference.tokenizer)
    sample = {token: reference.text_of(token) for token in range(0, size, size // _SAMPLE + 1)}
    reply: Any = size, sample
    while True:
        pickle.dump(reply, replies, _PROTOCOL)
        replies.flush()
        method, questions = pickle.load(sys.stdin.buffer)
        reply = [reference.answer(method, question) for question in questions]


if __name__ == "__main__":
    main()
