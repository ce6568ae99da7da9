"""A revision as a column names it: `REV`, and then any of `+FILE.diff`, `@BACKEND` and flags."""

import contextlib
import logging
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llama_bindings import LibraryError
from llama_bindings.linking import find_library
from llama_bisect.inputs.cases import Case
from llama_bisect.inputs.flags import parse_params
from llama_bisect.inputs.settings import Value
from llama_bisect.lab import Lab
from llama_bisect.observations import Job
from llama_bisect.oracles.base import watched
from llama_build import Build, InputError, Patch, backends, naming
from llama_build.products import release_named
from llama_build.repos import names_published_builds
from llama_build.sources.spellings import stated_version

logger = logging.getLogger(__name__)


def split_backend(name: str) -> tuple[str, str | None]:
    rest, _, suffix = name.rpartition("@")
    return (rest, suffix) if rest and suffix in backends.NAMES else (name, None)


def _said_by_the_name(lab: Lab, name: str, runs_a_model: bool) -> tuple[str | None, int | None]:
    """The backend and CUDA version of a pasted image or archive, unless the user has chosen."""
    stated, settings = stated_version(name), lab.snapshot()
    runs_a_model |= bool(settings.command) or any(
        it.needs_weights for it in watched(settings).values()
    )
    if not stated or not runs_a_model:
        return None, None
    return None if lab.chosen_backend else stated.backend or None, stated.cuda_version


def split_range(
    lab: Lab, one: str, other: str, runs_a_model: bool = False
) -> tuple[str, str, dict[str, Any]]:
    """The two ends of a search, and the settings that their names make."""
    (one, first), (other, second) = split_backend(one), split_backend(other)
    if folder := next(filter(_is_a_folder, (one, other)), None):
        raise InputError(f"{folder} is a folder, which has no history to search: use compare")
    if any(split_subject(name)[1] or _split_flags(name)[1] for name in (one, other)):
        raise InputError(
            "the ends of a search are plain revisions: --patch and --param apply to all of them,"
            " and compare takes REV+FILE.diff or flags for a single one"
        )
    said = [_said_by_the_name(lab, name, runs_a_model) for name in (one, other)]
    usual = said[0][0] or said[1][0] or lab.snapshot().backend
    first, second = first or said[0][0] or usual, second or said[1][0] or usual
    versions = {version for _, version in said if version}
    if len(versions) > 1 and not lab.cuda_version:
        raise InputError(
            "the two ends have different versions of CUDA, which may be the cause: choose one"
            " for all builds with --cuda-version"
        )
    if first == second != lab.snapshot().backend and any(backend for backend, _ in said):
        logger.warning("By that name the backend is %s; --backend chooses another", first)
    if first != second:
        raise InputError(
            "a search needs one backend at both ends; to hold one against another, use compare"
        )
    version = lab.cuda_version or max(versions, default=None)
    return one, other, {"backend": first, "cuda_version": version}


def _split_flags(name: str) -> tuple[str, str]:
    is_a_pasted_log = "\n" in name.strip() and (stated_version(name) or release_named(name))
    if is_a_pasted_log:  # the flags in it are not meant for us
        return name, ""
    flag = re.search(r"\s+(?=--?[a-z][\w-]*(?:[\s=]|$))", name)
    return (name[: flag.start()], name[flag.end() :]) if flag else (name, "")


def split_subject(name: str) -> tuple[str, str | None, str | None]:
    """The revision, the patch's path and the backend."""
    rest, backend = split_backend(_split_flags(name)[0])
    for plus in re.finditer(r"\+", rest):  # a branch's name can hold one too
        path = os.path.expanduser(rest[plus.end() :])
        if os.path.exists(path) or ("+" not in path and path.endswith((".diff", ".patch"))):
            return rest[: plus.start()], path, backend
    return rest, None, backend


def _is_a_folder(name: str) -> bool:
    """A name that may also be a revision's, such as b9222 or master, needs `./` or a library."""
    path = os.path.expanduser(name)
    if name.startswith(("./", "../", ".\\", "..\\", "~")) or os.path.isabs(path) or name == ".":
        return True
    if not os.path.isdir(path) or re.fullmatch(r"[bv]?[\d.]+|[\da-f]{7,40}", name):
        return False
    with contextlib.suppress(LibraryError):
        return bool(find_library(Path(path)))
    return False


def _open_folder(lab: Lab, name: str, patch: str | None, backend: str | None) -> Build:
    from llama_build.own_builds import open_folder

    if patch or lab.patches or lab.convert or lab.scheduler:
        raise InputError(f"{name} is built already, so it takes no patch, --convert or --scheduler")
    chosen = backend or lab.chosen_backend or None
    programs = lab.command.programs if lab.command else ()
    build = open_folder(lab.resources.host, name, chosen, programs)
    if not chosen and build.backend != "cpu":
        logger.info("%s runs on %s; %s@cpu would keep it on the CPU", name, build.backend, name)
    return build


@dataclass(frozen=True)
class Subject:
    name: str
    revision: str | Build
    patch: Patch | None
    backend: str
    params: Mapping[str, Value]

    @classmethod
    def parse(cls, lab: Lab, name: str) -> "Subject":
        revision, path, backend = split_subject(name)
        params = parse_params(filter(None, _split_flags(name)[1:]))
        if params and not any(it.needs_weights for it in watched(lab.snapshot()).values()):
            raise InputError(f"the flags in {name!r} go with --watch output")
        if _is_a_folder(revision):
            own = _open_folder(lab, revision, path, backend)
            return cls(name, own, None, own.backend, params)
        said, cuda_version = _said_by_the_name(lab, revision, runs_a_model=False)
        if cuda_version and names_published_builds(lab.repo) and not lab.cuda_version:
            raise InputError(f"add --cuda-version {cuda_version}, which holds for all columns")
        resolved = naming.resolve(lab.resources.host, lab.resources.source, revision)
        patch = Patch.read(path) if path else None
        name = resolved if "\n" in name.strip() else name  # a pasted log is no title
        return cls(name, resolved, patch, backend or said or lab.snapshot().backend, params)

    def commit(self, lab: Lab) -> str:
        """For a report. A folder does not say."""
        if isinstance(self.revision, Build):
            return "unknown"
        described = lab.resources.source.describe(self.revision)
        return described.upstream or described.id

    def job(self, cases: Sequence[Case] = ()) -> Job:
        return Job(self.revision, cases, backend=self.backend, patch=self.patch, params=self.params)
