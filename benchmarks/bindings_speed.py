"""`llama_bindings` against a bare C call, llama-cpp-python, `tokenizers` and tiktoken."""

import ctypes
import json
import os
import subprocess
import sys
import timeit
from collections.abc import Callable
from pathlib import Path

from bisect_speed import vocabulary
from llama_bindings import Tokenizer
from llama_bisect import Lab, build
from support import labs
from support.models import llama3_folder
from support.repos import write_llama_cpp_python

VERSION, SIZE, ROUNDS = "0.3.38", 600_000, 11

# Everything that opening costs besides llama.cpp's own load, in a new process.
OPEN = """
import sys, time, pathlib, llama_bindings.loading as model
from llama_bindings import Tokenizer
load, spent = model._load, []
def timed(*arguments):
    start = time.perf_counter()
    load(*arguments)
    spent.append(time.perf_counter() - start)
model._load = timed
start = time.perf_counter()
Tokenizer(*sys.argv[1:])
print(time.perf_counter() - start - spent[0])
"""


def best(calls: dict[str, Callable[[], object]]) -> dict[str, float]:
    """The least milliseconds of each. They take turns, so that a slow spell hits all alike."""
    rounds = [
        {name: timeit.timeit(call, number=1) for name, call in calls.items()} for _ in range(ROUNDS)
    ]
    return {name: 1000 * min(times[name] for times in rounds) for name in calls}


def markdown(lab: Lab, size: int) -> bytes:
    """The release's own Markdown files."""
    tree = labs.tree_of(lab, VERSION)
    files = sorted(tree.read(path for path in tree.files if path.endswith(".md")))
    text = b"".join(data for _, data in files)
    return (text * (size // len(text) + 1))[:size].decode(errors="ignore").encode()


def as_tiktoken(ours: Tokenizer, tokenizer_json: Path):
    """The same vocabulary and the same pattern. Llama 3's ids are tiktoken's ranks."""
    import tiktoken

    split = json.loads(tokenizer_json.read_bytes())["pre_tokenizer"]["pretokenizers"][0]
    tokens = range(ours.vocab_size)
    special = {token for token in tokens if "control" in ours.token_attributes(token)}
    return tiktoken.Encoding(
        "llama3",
        pat_str=split["pattern"]["Regex"],
        mergeable_ranks={ours.piece(token): token for token in tokens if token not in special},
        special_tokens={ours.piece(token).decode(): token for token in special},
    )


def measure(work: Path) -> dict[str, float]:
    import tokenizers

    with Lab(repo="pypi") as lab:
        library, text = build(lab, VERSION).library, markdown(lab, SIZE)
    if not (work / "llama_cpp").exists():
        write_llama_cpp_python(VERSION, work)
    os.environ["LLAMA_CPP_LIB_PATH"] = str(library.parent)
    sys.path.append(str(work))
    import llama_cpp

    model, lines = vocabulary("llama-bpe"), text.splitlines()
    theirs, ours = (
        llama_cpp.Llama(str(model), vocab_only=True, verbose=False),
        Tokenizer(model, library),
    )
    tokenizer_json = llama3_folder(work / "llama3", model) / "tokenizer.json"
    reference = tokenizers.Tokenizer.from_file(str(tokenizer_json))
    tiktoken = as_tiktoken(ours, tokenizer_json)
    ids, string, buffer = ours.encode(text), text.decode(), (ctypes.c_int32 * len(text))()
    assert ids == theirs.tokenize(text, special=True)
    assert ids[1:] == tiktoken.encode(string, allowed_special="all")

    unused = [Tokenizer(model, library) for _ in range(ROUNDS)]
    waiting, vocab, size = iter(unused), theirs._model.vocab, len(text)
    command = [Path(sys.executable).with_name("llama-bisect"), "--help"]
    ms = best(
        {
            "bare C call": lambda: llama_cpp.llama_tokenize(
                vocab, text, size, buffer, size, True, True
            ),
            "encode": lambda: ours.encode(text),
            "count": lambda: ours.count(text),
            "array": lambda: ours.encode_to_numpy(text),
            "offsets": lambda: ours.offsets(string),
            "stream": lambda: list(map(ours.decoder().add, ids)),
            "lines": lambda: ours.encode_batch(lines),
            "decode": lambda: ours.decode(ids),
            "first decode": lambda: next(waiting).decode(ids),
            "llama-cpp-python encode": lambda: theirs.tokenize(text, special=True),
            "llama-cpp-python lines": lambda: [
                theirs.tokenize(line, special=True) for line in lines
            ],
            "llama-cpp-python decode": lambda: theirs.detokenize(ids, special=True),
            "tokenizers encode": lambda: reference.encode(string),
            "tokenizers lines": lambda: reference.encode_batch(string.splitlines()),
            "tokenizers decode": lambda: reference.decode(ids),
            "tiktoken encode": lambda: tiktoken.encode(string, allowed_special="all"),
            "tiktoken lines": lambda: tiktoken.encode_batch(
                string.splitlines(), allowed_special="all"
            ),
            "tiktoken decode": lambda: tiktoken.decode_bytes(ids),
            "llama-bisect --help": lambda: subprocess.check_output(command),
        }
    )
    opening = [sys.executable, "-c", OPEN, model, library]
    ms["a second open beyond the C load"] = 1000 * min(
        float(subprocess.check_output(opening)) for _ in range(5)
    )
    figures = {f"{name}, ms": value for name, value in ms.items()}
    for name in ("encode", "lines", "decode", "first decode"):
        figures[f"{name}: times faster than llama-cpp-python"] = (
            ms[f"llama-cpp-python {name.split()[-1]}"] / ms[name]
        )
    return figures | {"encode: time relative to a bare C call": ms["encode"] / ms["bare C call"]}
