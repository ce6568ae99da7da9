"""Where revisions come from: a git clone or URL, or llama-cpp-python's releases."""

import re
from pathlib import Path

from llama_build.errors import InputError
from llama_build.host import Host
from llama_build.sources.base import History, Revision, Source
from llama_build.sources.urls import without_secrets

__all__ = ["UPSTREAM", "History", "Revision", "Source", "open_source"]

UPSTREAM = "https://github.com/ggml-org/llama.cpp"


def _enclosing_clone() -> Path | None:
    for folder in (Path.cwd(), *Path.cwd().parents):
        if (folder / ".git").exists():
            headers = (folder / "include/llama.h", folder / "llama.h")
            return folder if any(header.is_file() for header in headers) else None
    return None


def open_source(host: Host, repo: str | Path | None = None) -> Source:
    """Open `pypi`, a clone or a git URL. Default: the llama.cpp clone we are in, else upstream."""
    if repo == "pypi":
        from llama_build.sources.releases import Releases

        return Releases(host)
    from llama_build.sources.clones import LocalClone, RemoteClone

    location = str(repo or _enclosing_clone() or UPSTREAM)
    if Path(location).is_dir():
        return LocalClone(host, Path(location).resolve())
    if re.match(r"\w[\w+.-]*://|\w[\w.-]*@[\w.-]+:", location):
        return RemoteClone(host, location)
    raise InputError(f"{without_secrets(location)} is not a folder, a git URL or the word pypi")
