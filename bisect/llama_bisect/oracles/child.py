"""What every probe's child process does. It keeps llama.cpp's crashes and hangs out of ours.

A child gets two paths: a pickled request, and a file to which it appends pickled records. A
record is `(kind, case index, *values)`, and its index is None if it is about no single case.
"""

import os
import pickle
import signal
import sys
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any

from llama_bindings import HeaderError, LibraryError, LoadError, ParameterError, UnsupportedError
from llama_build.system import forks
from llama_build.system.limits import end_after
from llama_build.system.signals import OUR_FAULT

_KINDS = {
    ParameterError: "wrong-input",
    HeaderError: "unusable",
    LibraryError: "unusable",
    LoadError: "load-error",
    UnsupportedError: "unsupported",
}


def emit(*record: object) -> None:
    end_after(0)  # never die in the middle of a record
    with open(sys.argv[2], "ab") as records:
        pickle.dump(record, records)


def emit_error(error: Exception, index: int | None = None) -> None:
    kind = next((name for its, name in _KINDS.items() if isinstance(error, its)), "error")
    emit(kind, None if kind == "unusable" else index, str(error))


def serve(work: Callable[[Any], None]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # so that it shows as the signal that it is
    if sys.platform != "win32" and forks.SERVE in os.environ:
        forks.serve_forks(partial(_answer_the_request, work))
    else:
        _answer_the_request(work)


def _answer_the_request(work: Callable[[Any], None]) -> None:
    try:
        with open(sys.argv[1], "rb") as request, open(sys.argv[2], "ab"):
            work(pickle.load(request))
    except BaseException:
        traceback.print_exc()
        os._exit(OUR_FAULT)
    os._exit(0)
