"""Tell a converter's own failures from those that our way of running it causes."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path

from llama_build.convert import launcher
from llama_build.errors import HostError, blame_host
from llama_build.process import Finished

Copies = Mapping[Path, Callable[[str], bool]]
"""Folders that we filled, each with the test that a file had to pass to be put there."""

_EXCEPTION = re.compile(r"^Traceback \(most recent call last\):\n(?: .*\n)+(.+)", re.MULTILINE)
_MISSING_FILE = re.compile(r"No such file or directory: (['\"]?)(.+)\1$")


def _last_line(done: Finished) -> str:
    return done.log.strip().rpartition("\n")[2]


def cause_of(done: Finished) -> str:
    """The first line of the exception that ended the converter, else its last words."""
    exceptions = _EXCEPTION.findall(done.log)
    return str(exceptions[-1]) if exceptions else _last_line(done)


def way_on(done: Finished) -> str:
    """What to add to the cause, where the converter has only refused to guess."""
    if "not recognized" in cause_of(done) and (line := re.search(r"chkhsh: +(\w+)", done.log)):
        return (
            f"; chkhsh: {line[1]}; --pre-tokenizer NAME, such as default or llama-bpe, converts it"
            " anyway"
        )
    if re.search(r"(Model|Architecture) \S+ (is )?not supported", cause_of(done)):
        return "; --architecture CLASS converts it as another, such as LlamaForCausalLM"
    return ""


def blame_us(done: Finished, copies: Copies, own_python: bool) -> None:
    """Raise `HostError` unless the converter would have ended like this when run by hand."""
    blame_host("the converter", done.status, done.log)
    if done.status < 0:  # Python code does not crash: a package did
        raise HostError(f"the converter's Python was ended by signal {-done.status}")
    if done.status == launcher.PACKAGE_LACKING:
        raise HostError(
            f"this conversion needs {_last_line(done)};"
            " --converter-python names an environment that has it"
        )
    # In the user's own environment, this is what running the converter by hand gives.
    if done.status == launcher.PACKAGE_SUSPECTED and not own_python:
        raise HostError(
            f"the converter may not fit our Python packages ({_last_line(done)});"
            " with --converter-python, such a failure counts as the revision's"
        )
    if done.status and (missing := _MISSING_FILE.search(cause_of(done))):
        path = Path(missing[2])
        for folder, is_copied in copies.items():
            if path.is_relative_to(folder):
                inner = path.relative_to(folder).as_posix()
                if not is_copied(inner):
                    raise HostError(
                        f"this conversion reads {inner}, which we do not give to converters;"
                        " convert by hand and use --model"
                    )
