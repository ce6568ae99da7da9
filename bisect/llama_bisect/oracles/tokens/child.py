"""The child that tokenizes. A case without a text asks for the vocabulary's facts.

The model is loaded once. The cases run in a forked worker; when that dies, the death is recorded
and a new worker takes the next case. Without fork they run here, and our parent does that.
"""

import mmap
import os
import sys
import timeit
from functools import partial
from typing import Any

from llama_bindings import LlamaError, Tokenizer
from llama_bisect.oracles.child import emit, emit_error, serve
from llama_build.system import forks
from llama_build.system.limits import confine, end_after, peak_bytes
from llama_build.system.signals import OUR_FAULT

_KEPT_OUTPUT = 4096


def _work(tokenizer: Tokenizer, request: Any, position: memoryview) -> None:
    for index in range(position[0], len(request["cases"])):
        position[0] = index
        text, add_special, parse_special, timeout = request["cases"][index]
        try:
            end_after(timeout)
            if text is None:
                from llama_bisect.oracles.tokens.facts import read_facts

                emit("facts", index, read_facts(tokenizer))
                continue
            parse = None if parse_special else False
            encode = partial(tokenizer.encode, text, add_special=add_special, parse_special=parse)
            ids = encode()
            if request["measure"]:
                end_after(timeout + 1)
                calls, seconds, peak = 1, 0.0, peak_bytes(os.getpid())
                if request["measure"] == "time":  # as many calls as fill a fifth of a second
                    calls, seconds = timeit.Timer(encode).autorange()
                emit("costs", index, seconds / calls, peak)
                continue
            emit("ids", index, ids)
            end_after(timeout)
            pieces = tokenizer.pieces(ids)
            decoded = tokenizer.detokenize(ids) if tokenizer.can_detokenize else None
            emit("text", index, pieces, decoded)
        except LlamaError as error:
            emit_error(error, index)
    position[0] = len(request["cases"])


def _supervise(tokenizer: Tokenizer, request: Any) -> None:
    position = memoryview(mmap.mmap(-1, 8)).cast("q")  # shared with the workers
    position[0] = request["first"]
    if sys.platform == "win32" or not request["fork"]:
        _work(tokenizer, request, position)
        return
    while position[0] < len(request["cases"]):
        status, output = forks.in_a_fork(partial(_work, tokenizer, request, position), _KEPT_OUTPUT)
        if status == OUR_FAULT:
            os.write(2, output)
            os._exit(OUR_FAULT)
        if position[0] < len(request["cases"]):
            emit("died", position[0], status, output.decode(errors="backslashreplace"))
            position[0] += 1


def _main(request: Any) -> None:
    confine(request["memory"])
    end_after(request["load_timeout"])
    try:
        tokenizer = Tokenizer(request["model"], request["library"], overrides=request["overrides"])
    except LlamaError as error:
        emit_error(error)
    else:
        emit("loaded", None, tokenizer.can_parse_special, tokenizer.can_render_special)
        _supervise(tokenizer, request)


if __name__ == "__main__":
    serve(_main)
