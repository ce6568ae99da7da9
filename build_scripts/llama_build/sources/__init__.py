"""Where trees come from: git, or llama-cpp-python's releases."""

from llama_build.sources.base import History, Revision, Source

__all__ = ["UPSTREAM", "History", "Revision", "Source"]

UPSTREAM = "https://github.com/ggml-org/llama.cpp"
