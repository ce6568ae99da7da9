"""The public names of `llama_build`."""

from llama_build.cache import Cache
from llama_build.errors import BuildError, HostError, InputError, LeftOut, Untestable
from llama_build.host import Host
from llama_build.native.builder import Builder
from llama_build.native.options import Build, BuildOptions, Level
from llama_build.patch import Patch
from llama_build.repos import open_source
from llama_build.sources import Revision, Source
from llama_build.tree import Tree

__all__ = [
    "Build",
    "BuildError",
    "BuildOptions",
    "Builder",
    "Cache",
    "Host",
    "HostError",
    "InputError",
    "LeftOut",
    "Level",
    "Patch",
    "Revision",
    "Source",
    "Tree",
    "Untestable",
    "open_source",
]
