"""Cut the few declarations that the bindings need out of `llama.h`, for cffi.

Only what the wanted functions reach is parsed, so a declaration elsewhere that is not
valid C does no harm.
"""

import io
import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import cffi
import cffi.recompiler
import pcpp

from llama_bindings.errors import HeaderError

_MACROS = ["__attribute__(x)", "__declspec(x)", "__restrict__", "__extension__"]
_DEFINITIONS = [
    re.compile(r"^(?:typedef )?((?:struct|union|enum) \w+) ?\{"),
    re.compile(r"^typedef [^{]*?\( ?\* ?(\w+) ?\) ?\("),
    re.compile(r"^typedef .*?(\w+) ?(?:\[[^]]*\])?$"),
]
_FUNCTION = re.compile(r"^(?!typedef)[^{(]*?(\w+) ?\((.*)\)$")
# A struct behind a pointer stays opaque, which keeps the rest of ggml out.
_REFERENCE = re.compile(r"(?:struct|union) \w+ ?\*|(?:struct|union|enum) \w+|\w+")


class _Preprocessor(pcpp.Preprocessor):  # type: ignore[misc]
    """Reads only the given texts, by their include names, so it needs no compiler."""

    def __init__(self, texts: dict[str, bytes]) -> None:
        super().__init__()
        self._texts = {os.path.abspath(name): text for name, text in texts.items()}
        self.line_directive = None
        for macro in _MACROS:
            self.define(f"{macro} ")

    def on_file_open(self, _is_system_include: bool, path: str) -> io.StringIO:
        if path not in self._texts:
            raise FileNotFoundError(path)
        return io.StringIO(self._texts[path].decode("utf-8-sig", "replace"), newline=None)

    def on_error(self, file: str, line: int, message: str) -> None:
        raise HeaderError(f"cannot preprocess llama.h: {Path(file).name}:{line}: {message}")

    def on_directive_unknown(self, directive: Any, words: list[Any], *_: object) -> bool:
        if directive.value == "error":
            self.on_error(directive.source, directive.lineno, "".join(w.value for w in words))
        return True  # drops it


def _preprocess(texts: dict[str, bytes]) -> str:
    preprocessor, output = _Preprocessor(texts), io.StringIO()
    preprocessor.parse('#include "llama.h"\n')
    preprocessor.write(output)
    return output.getvalue()


def _statements(source: str) -> Iterator[str]:
    source = re.sub(r'^\s*#.*|"(?:[^"\\]|\\.)*"', "", source, flags=re.MULTILINE)
    depth = start = 0
    in_function = False
    for mark in re.finditer(r"\)\s*\{|[{};]", source):
        if depth == 0 and mark[0].endswith("{"):
            in_function = mark[0] != "{"
        if mark[0].endswith("{"):
            depth += 1
        elif mark[0] == "}":
            depth -= 1
        if depth == 0 and mark[0] == ";":
            yield " ".join(source[start : mark.start()].split())
            start = mark.end()
        elif depth == 0 and in_function:
            start = mark.end()  # the body of an inline function


def _names(statement: str) -> list[str]:
    """The types and enumerators that a statement defines."""
    names = [match[1] for pattern in _DEFINITIONS if (match := pattern.match(statement))]
    if re.match(r"(typedef )?enum\b", statement):
        names += re.findall(r"[{,] ?(\w+)", statement)
    return names


def _role(parameter: str) -> str:
    """Handles are known by their type, because their names vary; the rest by name."""
    if handle := re.search(r"\bllama_(context|model|vocab) ?\*", parameter):
        return f"<{handle[1]}>"
    return str(re.findall(r"\w+", parameter)[-1])


def translate(texts: dict[str, bytes], wanted: Collection[str]) -> tuple[str, dict[str, list[str]]]:
    """Return cffi's module for the `wanted` functions and types that exist, and the former's
    parameter names.
    """
    source = _preprocess(texts).replace("sizeof(int32_t)", "4")  # cffi cannot work that out
    statements = list(_statements(source))
    defined_at: dict[str, list[int]] = {}
    parameters = {}
    for index, statement in enumerate(statements):
        names = _names(statement)
        if (function := _FUNCTION.match(statement)) and function[1] in wanted:
            names.append(function[1])
            listed = [p for p in function[2].split(",") if p.strip() not in ("", "void")]
            parameters[function[1]] = [_role(parameter) for parameter in listed]
        for name in names:
            defined_at.setdefault(name, []).append(index)

    needed: set[int] = set()
    pending = list(wanted)
    while pending:
        for index in set(defined_at.get(pending.pop(), ())) - needed:
            needed.add(index)
            pending += _REFERENCE.findall(statements[index])

    ffi = cffi.FFI()
    module = io.StringIO()
    try:
        # C lets a typedef be repeated, and cffi does not.
        ffi.cdef("\n".join(dict.fromkeys(f"{statements[index]};" for index in sorted(needed))))
        cffi.recompiler.make_py_source(ffi, "llama", module)
    except (cffi.CDefError, cffi.FFIError, cffi.VerificationError) as error:
        raise HeaderError(f"cannot understand llama.h: {error}") from error
    return module.getvalue(), parameters
