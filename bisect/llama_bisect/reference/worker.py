"""Serve a Hugging Face tokenizer over standard input and output, as pickles.

This file runs in the converter's environment, so it imports nothing of ours.
"""

from __future__ import annotations

import functools
import json
import os
import pickle
import re
import sys
from typing import Any

from transformers import AutoTokenizer

_PROTOCOL = 4
_SAMPLE = 200
# Byte-level BPE writes each byte as a printable character: these as themselves, the rest after 255.
_PLAIN = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTES = {chr(byte): byte for byte in _PLAIN}
_BYTES.update({chr(256 + i): byte for i, byte in enumerate(sorted(set(range(256)) - set(_PLAIN)))})


def main() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # a tokenizer's own code may print
    tokenizer = AutoTokenizer.from_pretrained(sys.argv[1], trust_remote_code=True)
    backend = getattr(tokenizer, "backend_tokenizer", None)
    decoder = json.dumps(json.loads(backend.to_str())["decoder"]) if backend else ""
    byte_level = "ByteLevel" in decoder or hasattr(tokenizer, "byte_decoder")
    added = set(tokenizer.get_added_vocab().values())

    # transformers rebuilds some tokenizers from parts of this file, and not always faithfully.
    file = os.path.join(sys.argv[1], "tokenizer.json")
    original = type(backend).from_file(file) if backend and os.path.exists(file) else None
    if original:
        original.no_truncation()
        original.no_padding()

    def doubt(text: str, parse_special: bool) -> str:
        if not original:
            return ""
        original.encode_special_tokens = not parse_special
        ids = original.encode(text, add_special_tokens=False).ids
        same = ids == tokenizer.encode(
            text, add_special_tokens=False, split_special_tokens=not parse_special
        )
        return "" if same else f"but the model's own tokenizer.json gives {str(ids)[:200]}"

    def text_of(token: int) -> str:
        text = tokenizer.convert_ids_to_tokens(token) or ""
        return text.decode(errors="replace") if isinstance(text, bytes) else str(text)

    @functools.cache
    def piece(token: int) -> bytes:
        text = text_of(token)
        if token in added:
            return text.encode()
        if byte_level and set(text) <= _BYTES.keys():
            return bytes(map(_BYTES.__getitem__, text))
        if re.fullmatch("<0x[0-9A-F]{2}>", text):
            return bytes([int(text[3:5], 16)])
        if "WordPiece" in decoder:
            return (text[2:] if text.startswith("##") else " " + text).encode()
        return text.replace("\u2581", " ").encode()

    def observe(text: str, add_special: bool, parse_special: bool) -> Any:
        try:
            ids = tokenizer.encode(
                text, add_special_tokens=add_special, split_special_tokens=not parse_special
            )
            decoded = tokenizer.decode(ids, clean_up_tokenization_spaces=False)
            return (
                list(ids),
                list(map(piece, ids)),
                decoded.encode(errors="replace"),
                doubt(text, parse_special),
            )
        except MemoryError:
            raise
        except Exception as error:  # the reference has no answer for this text
            return f"{type(error).__name__}: {error}"

    size = len(tokenizer)
    reply: Any = size, {token: text_of(token) for token in range(0, size, size // _SAMPLE + 1)}
    while True:
        pickle.dump(reply, replies, _PROTOCOL)
        replies.flush()
        reply = [observe(*case) for case in pickle.load(sys.stdin.buffer)]


if __name__ == "__main__":
    main()
