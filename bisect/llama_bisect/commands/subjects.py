"""A revision as a column names it: `REV`, and then any of `+FILE.diff`, `@BACKEND` and flags."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from llama_bisect.inputs.cases import Case
from llama_bisect.inputs.flags import parse_params
from llama_bisect.inputs.settings import Value
from llama_bisect.lab import Lab
from llama_bisect.observations import Job
from llama_bisect.oracles.base import watched
from llama_build import InputError, Patch, backends


def split_backend(name: str) -> tuple[str, str | None]:
    rest, _, suffix = name.rpartition("@")
    return (rest, suffix) if rest and suffix in backends.NAMES else (name, None)


def split_range(lab: Lab, one: str, other: str) -> tuple[str, str, str]:
    """The two ends of a search, and its backend."""
    (one, first), (other, second) = split_backend(one), split_backend(other)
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


@dataclass(frozen=True)
class Subject:
    name: str
    revision: str
    patch: Patch | None
    backend: str
    params: Mapping[str, Value]

    @classmethod
    def parse(cls, lab: Lab, name: str) -> "Subject":
        revision, path, backend = split_subject(name)
        params = parse_params(filter(None, _split_flags(name)[1:]))
        if params and not any(it.needs_weights for it in watched(lab.snapshot()).values()):
            raise InputError(f"the flags in {name!r} go with --watch output")
        resolved = lab.resources.source.resolve(revision)
        patch = Patch.read(path) if path else None
        return cls(name, resolved, patch, backend or lab.backend, params)

    def job(self, cases: Sequence[Case] = ()) -> Job:
        return Job(self.revision, cases, backend=self.backend, patch=self.patch, params=self.params)
