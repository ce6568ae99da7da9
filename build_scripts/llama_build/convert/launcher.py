"""Run a script of llama.cpp's or ours in the converter's environment, whatever the script's age.

Usage: python -I launcher.py trusted|untrusted SCRIPT [ARGUMENT...]
This file runs outside our own environment, so it imports nothing of ours.
"""

from __future__ import annotations

import builtins
import contextlib
import importlib.abc
import importlib.machinery
import importlib.util
import os
import re
import runpy
import sys
import traceback
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

# Exit statuses. With the last two, the last line of standard error gives the cause.
NEEDS_TRUST = 77
PACKAGE_LACKING = 78
PACKAGE_SUSPECTED = 79

# Converters import these whatever the model, and a vocabulary seldom needs them.
_OPTIONAL = ("torch", "mistral_common")
_TREE_MODULE = re.compile(r"gguf|conver|__main__")
# What these make of a model depends on their version. The last is the model's own code.
_FICKLE = ("transformers", "tokenizers", "huggingface_hub", "transformers_modules")
_WRONG_ARGUMENTS = re.compile(r"(\w+)[\w.<>]*\(\) (got|takes|missing) ")


# Stand-ins for packages that are imported and not used


class _Anything(type):
    """A class on which every attribute is another such class: enough to import a converter."""

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return _Anything(name, (), {"_stands_for": cls._stands_for})

    def __call__(cls, *_: Any, **__: Any) -> Any:
        package = cls._stands_for
        raise ModuleNotFoundError(f"{cls.__name__} of {package} was used", name=package)

    __getitem__ = __call__


class _Unneeded(contextlib.ContextDecorator, contextlib.nullcontext):  # type: ignore[type-arg]
    pass


class _StandIns(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, packages: list[str]) -> None:
        self._packages = packages

    def find_spec(self, name: str, *_: Any, **__: Any) -> importlib.machinery.ModuleSpec | None:
        if _package(name) not in self._packages:
            return None
        return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def exec_module(self, module: types.ModuleType) -> None:
        root = _Anything(module.__name__, (), {"_stands_for": _package(module.__name__)})
        vars(module)["__getattr__"] = lambda name: getattr(root, name)
        if module.__name__ == "torch":
            vars(module).update(inference_mode=_Unneeded, no_grad=_Unneeded)


def _package(module: str | None) -> str:
    return (module or "").partition(".")[0]


# What old converters use, and current packages no longer have


def _restore_bytes_to_unicode() -> None:
    gpt2 = importlib.import_module("transformers.models.gpt2.tokenization_gpt2")
    if not hasattr(gpt2, "bytes_to_unicode"):
        new_home = importlib.import_module("transformers.convert_slow_tokenizer")
        vars(gpt2)["bytes_to_unicode"] = new_home.bytes_to_unicode


def _restore_newbyteorder() -> None:
    """convert.py finds out this machine's byte order by calling it on a `uint32`."""
    numpy: Any = importlib.import_module("numpy")
    plain = numpy.uint32

    def newbyteorder(number: Any, order: str = "S") -> Any:
        return numpy.array(number, plain).view(numpy.dtype(plain).newbyteorder(order))[()]

    numpy.uint32 = type("uint32", (plain,), {"newbyteorder": newbyteorder})


# Whose failure it is


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    """A converter may fall back on something else, or reword an error, before it gives up."""
    seen = []
    while error is not None and error not in seen:
        seen.append(error)
        yield error
        error = error.__cause__ or error.__context__


def _is_outside_tree(module: str) -> bool:
    return not _TREE_MODULE.match(module)


def _owner(error: BaseException) -> object:
    """What lacked an attribute, if that is the error."""
    if not isinstance(error, AttributeError):
        return None
    for frame, _ in traceback.walk_tb(error.__traceback__):
        # A module may raise this itself to explain a removal, as numpy does, and name no object.
        if frame.f_code is getattr(frame.f_globals.get("__getattr__"), "__code__", None):
            return sys.modules.get(frame.f_globals["__name__"])
    return getattr(error, "obj", None)


def _lacking(error: BaseException) -> str | None:
    """What the environment lacks, if that is what the error says."""
    if isinstance(error, ModuleNotFoundError) and error.name and _is_outside_tree(error.name):
        return f"the Python package {error.name}"
    if isinstance(error, ImportError) and _is_outside_tree(error.name or ""):
        return f"something that is not installed ({_summary(error)})"
    owner = _owner(error)
    if isinstance(owner, types.ModuleType) and _is_outside_tree(owner.__name__):
        return f"another version of {_package(owner.__name__)} ({_summary(error)})"
    return None


def _is_suspect(error: BaseException, tree: Path) -> bool:
    """Whether other versions of the packages might not have raised this."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if _package(frame.f_globals.get("__name__")) in _FICKLE:
            return True
    if (owner := _owner(error)) is not None:
        module = (owner if isinstance(owner, type) else type(owner)).__module__
        return module != "builtins" and _is_outside_tree(module)
    if isinstance(error, TypeError) and (call := _WRONG_ARGUMENTS.match(str(error))):
        definition = re.compile(rf"\b(def|class) {call[1]}\b".encode())
        return not any(definition.search(path.read_bytes()) for path in tree.rglob("*.py"))
    return False


def _summary(error: BaseException) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:300]


def _exit_if_environment_failed(failure: BaseException, tree: Path) -> None:
    errors = list(_chain(failure))
    if lacking := next(filter(None, map(_lacking, errors)), None):
        status, cause = PACKAGE_LACKING, lacking
    elif any(_is_suspect(error, tree) for error in errors):
        status, cause = PACKAGE_SUSPECTED, _summary(failure)
    else:
        return
    traceback.print_exc()
    print(cause, file=sys.stderr)
    sys.exit(status)


def _set_trust(trusted: bool) -> None:
    if trusted:
        vars(builtins)["input"] = lambda *_: "y"  # transformers asks when it was not told
        return

    def refuse(*_: Any, **__: Any) -> None:
        os._exit(NEEDS_TRUST)

    # Some converters pass trust_remote_code=True on their own.
    loader = importlib.import_module("transformers.dynamic_module_utils")
    vars(loader)["get_cached_module_file"] = vars(builtins)["input"] = refuse


def _prepare(script: Path, trusted: bool) -> None:
    absent = [name for name in _OPTIONAL if not importlib.util.find_spec(name)]
    # transformers must settle which packages there are before the stand-ins appear.
    from transformers import AutoConfig, AutoTokenizer  # noqa: F401

    _restore_bytes_to_unicode()
    if b".newbyteorder(" in script.read_bytes():
        _restore_newbyteorder()
    sys.meta_path.insert(0, _StandIns(absent))
    _set_trust(trusted)
    os.environ.pop("NO_LOCAL_GGUF", None)  # it would swap the tree's gguf-py for an installed one
    sys.path[:0] = [str(script.parent), str(script.parent / "gguf-py")]


def main() -> None:
    _, trust, *sys.argv = sys.argv
    script = Path(sys.argv[0]).absolute()
    try:
        _prepare(script, trust == "trusted")
    except Exception as error:
        traceback.print_exc()
        print(f"a working transformers ({_summary(error)})", file=sys.stderr)
        sys.exit(PACKAGE_LACKING)
    try:
        runpy.run_path(str(script), run_name="__main__")
    except (Exception, SystemExit) as error:
        if not isinstance(error, SystemExit) or error.code:
            _exit_if_environment_failed(error, script.parent)
        raise


if __name__ == "__main__":
    main()
