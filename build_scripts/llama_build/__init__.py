"""From a llama.cpp revision to a built library or a converted vocabulary, through a cache."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from llama_build.api import *  # noqa: F403


def __getattr__(name: str) -> Any:
    """Import the API on first use, since a probe's child needs none of it and starts often."""
    if name != "__all__" and name != "open_source" and not name[0].isupper():
        raise AttributeError(name)
    return getattr(import_module("llama_build.api"), name)
