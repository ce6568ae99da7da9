"""Cases, and the files that hold them."""

import codecs
import enum
import hashlib
import json
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from llama_bisect.inputs.files import StrPath, parse_json, read_bytes, read_stdin, read_text
from llama_bisect.inputs.ids import parse_ids
from llama_bisect.inputs.model import ModelFile
from llama_build import InputError

CASE_LIMIT = 64 << 20
_FILE_LIMIT = 512 << 20
_MARK = "__ggml_vocab_test__"  # the line between the texts of upstream's .inp files
_SEPARATOR = f"\n{_MARK}\n".encode()
_FLAGS = ("add_special", "parse_special")
_ESCAPES = {b"n": b"\n", b"r": b"\r", b"t": b"\t", b"'": b"'", b'"': b'"', b"\\": b"\\"}
_KEYS = {"text", "text_hex", "ids", *_FLAGS}


class Kind(enum.StrEnum):
    TEXT = "text"
    CHAT = "chat"
    """The text is a request in JSON, which each revision renders."""
    REQUEST = "request"
    """The text holds, in JSON, fields for the requests that an oracle makes."""
    VOCABULARY = "vocabulary"
    """There is no text: the vocabulary itself is looked at."""


@dataclass(frozen=True, slots=True)
class Case:
    text: bytes
    ids: tuple[int, ...] | None = None
    """The right answer, if it is known."""
    add_special: bool | None = None
    parse_special: bool | None = None
    """None leaves a flag to the `Lab`."""
    origin: tuple[str, ...] = ()
    """The option that gave this case, such as `("--file", "prompt.txt")`."""
    kind: Kind = Kind.TEXT
    name: str = field(default="", compare=False)
    """What an audit calls it."""
    watch: str = ""
    """The oracle that observes it. By default that is the first of those in use."""
    workload: str = ""
    """What is done with the model, where its output is watched. Only `short` takes the text."""
    model: ModelFile | None = field(default=None, repr=False)
    """A model of random weights that was made for this case."""

    @property
    def is_optional(self) -> bool:
        """It is ours and not the user's, so it is passed over where it cannot be judged."""
        return self.workload not in ("", "short") or bool(self.model)

    def __post_init__(self) -> None:
        if not isinstance(self.text, bytes):
            raise InputError("a Case holds bytes: encode the text")
        if len(self.text) > CASE_LIMIT:
            raise InputError(f"a case is larger than the limit of {CASE_LIMIT >> 20} MiB")
        if self.ids is not None:
            object.__setattr__(self, "ids", tuple(self.ids))


VOCABULARY = Case(b"", None, True, True, kind=Kind.VOCABULARY, name="the vocabulary")
NO_INPUT = Case(b"", add_special=True, parse_special=True)
"""The one case of an oracle that takes none."""


def cases_key(cases: Sequence[Case]) -> str:
    total = hashlib.sha256()
    for case in cases:
        total.update(b"%d %r %r " % (len(case.text), case.add_special, case.parse_special))
        total.update(case.kind.encode() + b" " + case.text)
    return total.hexdigest()


def read_prompt(path: StrPath) -> Case:
    """One case: every byte of a file, or for `-` of standard input."""
    data = read_stdin(CASE_LIMIT) if path == "-" else read_bytes(path, CASE_LIMIT)
    return Case(data, origin=("--file", os.fspath(path)))


def process_escapes(case: Case) -> Case:
    """Read backslashes as `llama-tokenize` does. One that starts no escape stays."""

    def meaning(escape: re.Match[bytes]) -> bytes:
        return _ESCAPES.get(escape[1]) or bytes([int(escape[1][1:], 16)])

    text = re.sub(rb"""\\([nrt'"\\]|x[0-9a-fA-F]{2})""", meaning, case.text)
    return replace(case, text=text, origin=(*case.origin, "--escape") if case.origin else ())


def _from_record(record: Any, origin: tuple[str, ...]) -> Case:
    if not isinstance(record, dict):
        raise ValueError('expected an object such as {"text": "Hello"}')
    for key in record.keys() - _KEYS:
        if (meant := key.strip().lower().replace("-", "_")) in _KEYS:
            raise ValueError(f'write the key {key!r} as "{meant}"')
    if "text_hex" in record:
        text = bytes.fromhex(record["text_hex"])
    elif isinstance(record.get("text"), str):
        text = record["text"].encode()
    else:
        raise ValueError('"text" must be there, and be a string')
    ids, name = record.get("ids"), record.get("name")
    if not isinstance(ids, list | None) or any(type(i) is not int or i < 0 for i in ids or ()):
        raise ValueError('"ids" must be a list of whole numbers')
    add, parse = map(record.get, _FLAGS)
    if not (isinstance(add, bool | None) and isinstance(parse, bool | None)):
        raise ValueError('"add_special" and "parse_special" must be true or false')
    ids = None if ids is None else tuple(ids)
    return Case(text, ids, add, parse, origin, name=name if isinstance(name, str) else "")


def _read_json_lines(path: StrPath, origin: tuple[str, ...]) -> Iterator[Case]:
    for line, value in parse_json(read_text(path, _FILE_LIMIT), path):
        try:
            for record in value if isinstance(value, list) else [value]:
                yield _from_record(record, origin)
        except (ValueError, TypeError, InputError) as error:
            raise InputError(f"{path}, line {line}: {error}") from error


def is_pair(path: StrPath) -> bool:
    """Whether this names one half of upstream's `.inp`/`.out` pair."""
    return Path(path).suffix.lower() in (".inp", ".out")


def _read_pair(path: StrPath, origin: tuple[str, ...]) -> Iterator[Case]:
    suffixes = (".INP", ".OUT") if Path(path).suffix.isupper() else (".inp", ".out")
    source, answers = map(Path(path).with_suffix, suffixes)
    data = read_bytes(source, _FILE_LIMIT)
    if _MARK.encode() + b"\r" in data or data.startswith(codecs.BOM_UTF8):
        raise InputError(f"{source} was saved with a BOM or CRLF, so its texts' bytes are unknown")
    if re.search(_SEPARATOR[:-1] + rb"[ \t]+(\n|\Z)", data):
        raise InputError(f"{source} has spaces after a {_MARK}: remove them")
    if _SEPARATOR not in data + b"\n":
        raise InputError(f"{source} has no {_MARK} line, or is not UTF-8")
    if data.endswith(_SEPARATOR[:-1]):
        data += b"\n"
    texts = data.split(_SEPARATOR)
    if not texts[-1].strip():
        texts.pop()
    if not answers.exists():
        yield from (Case(text, None, False, False, origin) for text in texts)
        return
    lines = read_text(answers, _FILE_LIMIT).splitlines()
    if len(lines) < len(texts) or "".join(lines[len(texts) :]).strip():
        raise InputError(f"{source} has {len(texts)} texts, but {answers} has {len(lines)} lines")
    for number, (text, line) in enumerate(zip(texts, lines, strict=False), 1):
        try:
            ids = parse_ids(line) if line.strip() else ()
        except InputError as error:
            raise InputError(f"{answers}, line {number}: {error}") from error
        yield Case(text, ids, False, False, origin)


def read_cases(path: StrPath) -> list[Case]:
    """Read JSON Lines, or upstream's pair when given its `.inp` or `.out` file."""
    read = _read_pair if is_pair(path) else _read_json_lines
    if not (cases := list(read(path, ("--cases", os.fspath(path))))):
        raise InputError(f"{path} holds no cases")
    return cases


def text_fields(text: bytes) -> dict[str, str]:
    """`text` for JSON. Bytes that are not UTF-8 are escaped there, and exact in `text_hex`."""
    shown = text.decode(errors="backslashreplace")
    return {"text": shown} if shown.encode() == text else {"text": shown, "text_hex": text.hex()}


def _json_line(case: Case) -> str:
    given = {name: value for name in ("ids", *_FLAGS) if (value := getattr(case, name)) is not None}
    return json.dumps(text_fields(case.text) | given) + "\n"


def write_cases(path: StrPath, cases: Sequence[Case]) -> None:
    """Write what `read_cases` reads. A pair needs ids, with no special tokens added or parsed."""
    path = Path(path)
    if any(case.kind != Kind.TEXT for case in cases):
        raise InputError(f"only texts can be saved in {path}")
    if not is_pair(path):
        path.write_text("".join(map(_json_line, cases)))
        return
    for case in cases:
        holds_mark = _SEPARATOR[:-1] in case.text
        if case.ids is None or case.add_special or case.parse_special or holds_mark:
            raise InputError(f"these cases do not fit the format of {path}: save them as .jsonl")
    if cases and cases[0].text.startswith(codecs.BOM_UTF8):  # would pass for the file's own BOM
        cases = [Case(b"", ()), *cases]
    path.with_suffix(".inp").write_bytes(b"".join(case.text + _SEPARATOR for case in cases))
    lines = ("".join(f" {token}" for token in case.ids or ()) + "\n" for case in cases)
    path.with_suffix(".out").write_text("".join(lines), newline="")
