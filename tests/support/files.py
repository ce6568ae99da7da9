"""Files on disk, for comparing with trees."""

import os

from llama_build.tree import LINK, File
from llama_build.workspace import mode_of


def read_file(path):
    """A file as a tree would hold it; None if there is none."""
    if not (mode := mode_of(path)):
        return None
    return File.of(os.fsencode(path.readlink()) if mode == LINK else path.read_bytes(), mode)
