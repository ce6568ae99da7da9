"""Open the source that `--repo` names. Each kind is imported only when it is asked for."""

import re
from pathlib import Path

from llama_build.errors import InputError
from llama_build.host import Host
from llama_build.sources import Source
from llama_build.upstream import UPSTREAM
from llama_build.urls import without_secrets


def enclosing_clone() -> Path | None:
    for folder in (Path.cwd(), *Path.cwd().parents):
        if (folder / ".git").exists():
            headers = (folder / "include/llama.h", folder / "llama.h")
            return folder if any(header.is_file() for header in headers) else None
    return None


def names_published_builds(repo: object) -> bool:
    """A clone that has one of these names is still a clone."""
    return repo in ("conda-forge", "releases") and not any(
        Path(repo, part).exists() for part in (".git", "HEAD")
    )


def _open_published(host: Host, name: object, backend: str, cuda_version: int | None) -> Source:
    if name == "releases":
        from llama_build.prebuilt.releases import UpstreamBuilds

        return UpstreamBuilds(host, backend, cuda_version)
    from llama_build.prebuilt.conda import CondaForge

    return CondaForge(host, backend, cuda_version)


def open_source(
    host: Host,
    repo: str | Path | None = None,
    backend: str = "cpu",
    cuda_version: int | None = None,
) -> Source:
    """Open `pypi`, `conda-forge`, `releases`, a clone or a git URL.

    The default is the llama.cpp clone that we are in, else upstream. A range of published builds
    holds those that have `backend`, and for CUDA that major version of it.
    """
    if names_published_builds(repo):
        return _open_published(host, repo, backend, cuda_version)
    if repo == "pypi":
        from llama_build.sources.pypi.versions import Releases

        return Releases(host)
    from llama_build.sources.git.clones import LocalClone, RemoteClone

    location = str(repo or enclosing_clone() or UPSTREAM)
    if Path(location).is_dir():
        return LocalClone(host, Path(location).resolve())
    if re.match(r"\w[\w+.-]*://|\w[\w.-]*@[\w.-]+:", location):
        return RemoteClone(host, location)
    raise InputError(
        f"{without_secrets(location)} is not a folder, a git URL, pypi, conda-forge or releases"
    )
