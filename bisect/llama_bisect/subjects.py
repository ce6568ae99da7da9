"""A revision as a column names it: `REV`, with any of `+FILE.diff` and `@cuda` after it."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass

from llama_bisect.inputs.cases import Case
from llama_bisect.jobs import Job
from llama_bisect.lab import Lab
from llama_build import Patch


def split_subject(name: str) -> tuple[str, str | None, str | None]:
    """The revision, the patch's path and the backend."""
    rest, backend = name, None
    if suffix := re.search(r"@(cpu|cuda)$", name):
        rest, backend = name[: suffix.start()], suffix[1]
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

    @classmethod
    def parse(cls, lab: Lab, name: str) -> "Subject":
        revision, path, backend = split_subject(name)
        resolved = lab.source.resolve(revision)
        return cls(name, resolved, Patch.read(path) if path else None, backend or lab.backend)

    def job(self, cases: Sequence[Case] = ()) -> Job:
        return Job(self.revision, cases, backend=self.backend, patch=self.patch)
