"""The child that tells how much memory a build's devices have free."""

from pathlib import Path

from llama_bindings.devices import free_memory
from llama_bindings.library import open_library
from llama_bisect.oracles.output.opening import serve_a_model

if __name__ == "__main__":
    serve_a_model(lambda request: free_memory(open_library(Path(request["library"]), None)))
