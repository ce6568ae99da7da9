"""Find the llama.cpp commit that changed your tokens."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from llama_bisect.api import *  # noqa: F403


def __getattr__(name: str) -> Any:
    """Import the API on first use, so that `--help` answers at once."""
    if name == "__all__":
        return __dir__()
    if name.startswith("_"):
        raise AttributeError(name)
    return getattr(import_module("llama_bisect.api"), name)


def __dir__() -> list[str]:
    return [name for name in dir(import_module("llama_bisect.api")) if not name.startswith("_")]
