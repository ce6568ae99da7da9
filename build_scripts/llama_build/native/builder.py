"""Make the build that is asked for."""

import logging
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import cached_property

from llama_build import backends, upstream
from llama_build.cache import digest
from llama_build.errors import HostError, LeftOut, Untestable
from llama_build.host import Host
from llama_build.native import cuda
from llama_build.native.cmake import CMake, MissingPackage
from llama_build.native.full import build_full
from llama_build.native.lean.build import build_lean
from llama_build.native.lean.plan import make_plan
from llama_build.native.options import Build, BuildOptions, Level, Scope, Use, levels_on
from llama_build.native.toolchain import Toolchain
from llama_build.native.workarounds import WORKAROUNDS, cure
from llama_build.tree import Tree

logger = logging.getLogger(__name__)

# Backends, sanitizers, toolchains and link settings mean nothing without the real link.
_NEEDS_THE_REAL_BUILD = re.compile(
    "CUDA|CUBLAS|VULKAN|HIP|SYCL|SANITIZE|LINKER|BUILD_TYPE|TOOLCHAIN"
)


def _planned_as(tree: Tree, other: Tree | None) -> Tree:
    """A plan holds the list of shaders, so it does not fit a tree with another generator."""
    generator = upstream.SHADER_GENERATOR
    return other if other and other.id_of(generator) == tree.id_of(generator) else tree


class Builder:
    """Thread-safe. Making one checks that the compilers that it will need exist."""

    def __init__(self, host: Host, options: BuildOptions | None = None) -> None:
        self.options = options or BuildOptions()
        backends.require_known(self.options.backend)
        self.toolchain = Toolchain(host, self.options.defines, self.options.backend)
        self._cmake = CMake(host, self.toolchain, self.options.defines)
        self._toolkit = cuda.Toolkit(host, self.options) if self.options.backend == "cuda" else None
        self._failures: dict[str, Untestable] = {}
        """A full build can take minutes to fail, so it does that once in a run."""

    @cached_property
    def levels(self) -> list[Level]:
        """The kinds of build that it can make, the cheapest first."""
        if not self.toolchain.can_lean or self._cmake.outside_files:
            return [Level.FULL]
        if any(map(_NEEDS_THE_REAL_BUILD.search, self.options.defines)):
            return [Level.FULL]
        return levels_on(self.options.backend)

    def build(
        self,
        tree: Tree,
        level: Level = Level.FULL,
        *,
        programs: Sequence[str] = (),
        architecture: str = "llama",
        optimise: bool = False,
        inference: bool = False,
        configured_as: Tree | None = None,
        reached: Collection[str] = (),
        for_a_command: bool = False,
        name: str = "a tree",
    ) -> Build:
        """Return a cached or new build, or raise `Untestable` or (below `FULL`) `LeftOut`.

        `programs` are today's names, such as `llama-cli`. A lean build can load models of one
        `architecture`; `optimise` trades compile time for a faster tokenizer in it, and with
        `inference` it can run such a model too.
        `configured_as` lends it another tree's flags, which makes it only a guess.
        `reached` are the symbols of earlier `LeftOut` errors, which a lean build then has too.
        A lean build `for_a_command` has all of `llama.h` to link to. The log calls it `name`.
        """
        if level not in self.levels:
            raise LeftOut("only a full build can do this")
        if level == Level.LEAN and architecture == upstream.ALL_ARCHITECTURES:
            raise LeftOut("it must run every architecture")
        if not tree.is_llama_cpp:
            raise Untestable("it is not a llama.cpp tree")

        use = Use.MANY_TOKENS if optimise else Use.TOKENS
        if inference:
            use = Use.INFERENCE
        scope = Scope(use, architecture, frozenset(reached), for_a_command or bool(programs))

        backend, toolkit = self.options.backend, self._toolkit

        def make(cmake: CMake) -> Build:
            if level == Level.FULL:
                return build_full(cmake, tree, programs, backend, toolkit, name, configured_as)
            plan = make_plan(cmake, _planned_as(tree, configured_as), programs, backend, toolkit)
            return build_lean(cmake, plan, tree, level, scope, toolkit, name)

        key = digest(self._cmake.key, tree.key, level, sorted(programs), backend)
        if key in self._failures and not configured_as:
            raise self._failures[key]
        try:
            return self._with_workarounds(make, key)
        except Untestable as failure:
            if level == Level.FULL and not configured_as:
                self._failures[key] = failure
            raise
        except MissingPackage as error:
            known = backends.BACKENDS.get(backend)
            need = f": install {known.to_build}" if known else ""
            message = f"this machine cannot make a {backend} build ({error}){need}"
            raise HostError(message) from error

    def _with_workarounds(self, make: Callable[[CMake], Build], key: str) -> Build:
        """Retry with each error's cure. Cures are kept, or every reuse would first fail again."""
        cache = self._cmake.host.cache
        names = list(cache.peek("cures", key) or ())
        while True:
            used = tuple(workaround for workaround in WORKAROUNDS if workaround.name in names)
            try:
                built = make(replace(self._cmake, workarounds=used))
                break
            except Untestable as failure:
                if not (workaround := cure(failure.log, used)):
                    raise
                logger.info("Trying again, since %s", workaround.name)
                names.append(workaround.name)
        if used:
            cache.ensure("cures", key, lambda _: names)
        return built
