"""Where trees come from: git, or llama-cpp-python's releases."""

from llama_build.sources.base import History, Revision, Source

__all__ = ["History", "Revision", "Source"]
