"""Run a script of llama.cpp's or ours in the converter's environment, which may lack torch.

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
import runpy
import sys
import types
from typing import Any

NEEDS_TRUST = 77  # exit status


class _Anything(type):
    """A class on which every attribute is another such class: enough to import a converter."""

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return _Anything(name, (), {"__new__": _called})


def _called(cls: type, *_: Any, **__: Any) -> Any:
    raise ModuleNotFoundError(f"No module named 'torch' (torch.{cls.__name__} was called)")


class _Unneeded(contextlib.ContextDecorator, contextlib.nullcontext):  # type: ignore[type-arg]
    pass


class _Torch(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name: str, *_: Any, **__: Any) -> importlib.machinery.ModuleSpec | None:
        if name.partition(".")[0] != "torch":
            return None
        return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def exec_module(self, module: types.ModuleType) -> None:
        root = _Anything("torch", (), {})
        vars(module).update(inference_mode=_Unneeded, no_grad=_Unneeded)
        vars(module)["__getattr__"] = lambda name: getattr(root, name)


def main() -> None:
    _, trust, *sys.argv = sys.argv
    has_torch = importlib.util.find_spec("torch")
    # transformers must settle that there is no torch before the stand-in appears.
    from transformers import AutoConfig, AutoTokenizer, dynamic_module_utils  # noqa: F401

    if not has_torch:
        sys.meta_path.insert(0, _Torch())
    if trust == "trusted":
        vars(builtins)["input"] = lambda *_: "y"  # transformers asks when it was not told
    else:  # some converters pass trust_remote_code=True on their own

        def refuse(*_: Any, **__: Any) -> None:
            os._exit(NEEDS_TRUST)

        dynamic_module_utils.get_cached_module_file = vars(builtins)["input"] = refuse
    sys.path.insert(0, os.path.dirname(os.path.abspath(sys.argv[0])))
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main()
