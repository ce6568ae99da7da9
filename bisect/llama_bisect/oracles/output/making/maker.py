"""Make random models that all the builds of a command load."""

import logging
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from functools import partial
from typing import Any

from llama_bisect.inputs.model import ModelFile
from llama_bisect.inputs.random_model import RandomModel
from llama_bisect.observations import Observation
from llama_bisect.oracles.output.making.keys import BIASES, OFTEN_NEEDED, designs
from llama_bisect.oracles.output.making.recipe import Recipe, Refusal
from llama_bisect.oracles.output.running import Reply, Runs, WrongInput
from llama_bisect.oracles.output.tasks import MODEL
from llama_bisect.quoting import counted
from llama_build import Build, InputError
from llama_build.upstream import UNKNOWN_ARCHITECTURE

logger = logging.getLogger(__name__)

OnABuild = Callable[[Callable[[Build], Any]], Any]
"""Calls a function with one revision's build, and again if that was a lean one and had to grow."""

_SECONDS = 300


@dataclass(frozen=True)
class Maker:
    """The first revision that knows an architecture makes it, and the others add what they need."""

    runs: Runs
    wanted: RandomModel
    revisions: Sequence[OnABuild]

    def make(self) -> dict[str, ModelFile | str]:
        """For each architecture, its model or why there is none."""
        if not self.wanted.is_all:
            return {self.wanted.architecture: self._make_the_one(self.wanted.architecture)}
        known = [revision(self._architectures) for revision in self.revisions]
        names = sorted({name for its in known for name in its})
        logger.info("Making models of %s", counted(len(names), "architecture"))
        builds = [revision(lambda build: build) for revision in self.revisions]

        def make(name: str) -> ModelFile | str:
            able = [build for build, its in zip(builds, known, strict=True) if name in its]
            return self._make(name, [partial(_on, build) for build in able])

        return dict(zip(names, self.runs.resources.host.each(make, names), strict=True))

    def _make_the_one(self, name: str) -> ModelFile:
        if isinstance(made := self._make(name, self.revisions), ModelFile):
            return made
        if UNKNOWN_ARCHITECTURE.search(made):
            known = self.revisions[-1](self._architectures)
            hint = "".join(f": is it {it}?" for it in get_close_matches(name, known, 1))
            raise InputError(f"no revision knows the architecture {name}{hint}")
        raise InputError(
            f"cannot make a model of {name} ({made}). A library may take it only in its published"
            " sizes: give a real model"
        )

    def _ask(self, build: Build, **request: Any) -> Reply:
        try:
            return self.runs.ask(
                build, None, "making/child.py", request | {"timeout": _SECONDS}, "models"
            )
        except WrongInput as error:
            raise InputError(str(error)) from None

    def _architectures(self, build: Build) -> list[str]:
        if (reply := self._ask(build)).failure:
            raise InputError(f"cannot list a revision's architectures: {reply.failure.summary}")
        return list(reply.value)

    def _make(self, name: str, revisions: Sequence[OnABuild]) -> ModelFile | str:
        reasons: list[str] = []
        for at, revision in enumerate(revisions):
            reply = revision(partial(self._try_the_designs, name))
            if isinstance(reply, Refusal):
                reasons.append(reply.reason)
                continue
            for later in range(at + 1, len(revisions)):
                more = revisions[later](partial(self._adapt, reply.value))
                if more.folder and all(
                    earlier(partial(self._adapt, more.value)).value == more.value
                    for earlier in revisions[at:later]
                ):
                    reply = more
            return ModelFile(reply.folder / MODEL, reply.folder.name, name)
        return min(reasons[::-1], key=lambda it: bool(UNKNOWN_ARCHITECTURE.search(it)))

    def _try_the_designs(self, name: str, build: Build) -> Reply | Refusal:
        """Each has a child of its own, since a design that does not suit can crash the library."""
        recipes = [Recipe(name, keys, embeds="pooling_type" in keys) for keys in designs(name)]
        first = recipes[0]
        recipes += [replace(first, offered=OFTEN_NEEDED + BIASES), first.with_fused_attention()]
        crashes, refusals = [], []
        for recipe in recipes:
            reply = self._ask(build, recipe=recipe, type=self.wanted.type, is_made=False)
            if reply.failure:
                crashes.append(Refusal(_reason(reply.failure)))
            elif not isinstance(reply.value, Refusal):
                return reply
            elif UNKNOWN_ARCHITECTURE.search(reply.value.reason):
                return reply.value
            else:
                refusals.append(reply.value)
        return crashes[0] if crashes else max(refusals, key=lambda it: it.tensors)

    def _adapt(self, recipe: Recipe, build: Build) -> Reply:
        return self._ask(build, recipe=recipe, type=self.wanted.type, is_made=True)


def _reason(failure: Observation) -> str:
    """Only an abort has last words that tell its cause."""
    if failure.signal and failure.signal != "SIGABRT":
        return f"llama.cpp crashes with {failure.signal}"
    return re.sub(r"^\S*/", "", failure.detail) or failure.summary


def _on(build: Build, use: Callable[[Build], Any]) -> Any:
    return use(build)
