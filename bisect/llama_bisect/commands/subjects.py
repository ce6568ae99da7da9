"""A revision as a column names it: `REV`, and then any of `+FILE.diff`, `@BACKEND` and flags."""

import contextlib
import logging
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from llama_bindings import LibraryError
from llama_bindings.linking import find_library
from llama_bisect.inputs.cases import Case
from llama_bisect.inputs.flags import parse_params
from llama_bisect.inputs.settings import Value
from llama_bisect.lab import Lab
from llama_bisect.observations import Job
from llama_bisect.oracles.base import watched
from llama_build import Build, InputError, Patch, backends

logger = logging.getLogger(__name__)


def split_backend(name: str) -> tuple[str, str | None]:
    rest, _, suffix = name.rpartition("@")
    return (rest, suffix) if rest and suffix in backends.NAMES else (name, None)


def split_range(lab: Lab, one: str, other: str) -> tuple[str, str, str]:
    """The two ends of a search, and its backend."""
    (one, first), (other, second) = split_backend(one), split_backend(other)
    if folder := next(filter(_is_a_folder, (one, other)), None):
        raise InputError(f"{folder} is a folder, which has no history to search: use compare")
    if any(split_subject(name)[1] or _split_flags(name)[1] for name in (one, other)):
        raise InputError(
            "the ends of a search are plain revisions: --patch and --param apply to all of them,"
            " and compare takes REV+FILE.diff or flags for a single one"
        )
    if (first or lab.backend) != (second or lab.backend):
        raise InputError(
            "a search needs one backend at both ends; to hold one against another, use compare"
        )
    return one, other, first or lab.backend


def _split_flags(name: str) -> tuple[str, str]:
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
    chosen = backend or (None if lab.backend == "cpu" else lab.backend)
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
        resolved = lab.resources.source.resolve(revision)
        patch = Patch.read(path) if path else None
        return cls(name, resolved, patch, backend or lab.backend, params)

    def commit(self, lab: Lab) -> str:
        """For a report. A folder does not say."""
        if isinstance(self.revision, Build):
            return "unknown"
        described = lab.resources.source.describe(self.revision)
        return described.upstream or described.id

    def job(self, cases: Sequence[Case] = ()) -> Job:
        return Job(self.revision, cases, backend=self.backend, patch=self.patch, params=self.params)
