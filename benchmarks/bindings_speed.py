"""`llama_bindings` against llama-cpp-python and a bare C call, on one optimised library."""

import ctypes
import os
import subprocess
import sys
import timeit
from collections.abc import Callable
from pathlib import Path

from bisect_speed import vocabulary
from llama_bindings import Tokenizer
from llama_bisect import Lab, build
from support.models import llama3_folder
from support.repos import write_llama_cpp_python

VERSION, SIZE = "0.3.38", 600_000

# Everything that opening costs besides llama.cpp's own load, in a new process.
OPEN = """
import sys, time, pathlib, llama_bindings.model as model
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


def best(call: Callable[[], object]) -> float:
    return min(timeit.repeat(call, number=1, repeat=7))


def markdown(lab: Lab, size: int) -> bytes:
    """The release's own Markdown files."""
    tree = lab.tree(VERSION)
    files = sorted(tree.read(path for path in tree.files if path.endswith(".md")))
    text = b"".join(data for _, data in files)
    return (text * (size // len(text) + 1))[:size].decode(errors="ignore").encode()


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
    reference = tokenizers.Tokenizer.from_file(
        str(llama3_folder(work / "llama3", model) / "tokenizer.json")
    )
    ids, string, buffer = ours.encode(text), text.decode(), (ctypes.c_int32 * len(text))()
    assert ids == theirs.tokenize(text, special=True)

    bare = best(
        lambda: llama_cpp.llama_tokenize(
            theirs._model.vocab, text, len(text), buffer, len(text), True, True
        )
    )
    encode, batch, decode = (
        best(lambda: ours.encode(text)),
        best(lambda: ours.encode_batch(lines)),
        best(lambda: ours.decode(ids)),
    )
    with Tokenizer(model, library) as fresh:
        first_decode = timeit.timeit(lambda: fresh.decode(ids), number=1)
    their_decode = best(lambda: theirs.detokenize(ids, special=True))
    opening = [
        float(subprocess.check_output([sys.executable, "-c", OPEN, model, library]))
        for _ in range(5)
    ]
    command = [Path(sys.executable).with_name("llama-bisect"), "--help"]
    return {
        "encode, ms": encode * 1000,
        "encode: times faster than llama-cpp-python": best(
            lambda: theirs.tokenize(text, special=True)
        )
        / encode,
        "encode: time relative to a bare C call": encode / bare,
        "encode_batch over lines, ms": batch * 1000,
        "encode_batch: times faster than llama-cpp-python": best(
            lambda: [theirs.tokenize(line, special=True) for line in lines]
        )
        / batch,
        "decode, ms": decode * 1000,
        "decode: times faster than llama-cpp-python": their_decode / decode,
        "decode: the same on a tokenizer's first call": their_decode / first_decode,
        "a second open beyond the C load, ms": min(opening) * 1000,
        "tokenizers: encode, ms": best(lambda: reference.encode(string)) * 1000,
        "tokenizers: encode_batch over lines, ms": best(
            lambda: reference.encode_batch(string.splitlines())
        )
        * 1000,
        "tokenizers: decode, ms": best(lambda: reference.decode(ids)) * 1000,
        "llama-bisect --help, ms": best(lambda: subprocess.check_output(command)) * 1000,
    }
