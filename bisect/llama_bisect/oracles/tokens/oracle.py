"""From a tree to its tokens: convert, build, probe, and move up a level when needed."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from llama_bisect.inputs.cases import Case
from llama_bisect.inputs.gguf_metadata import architecture, read_metadata
from llama_bisect.inputs.model import ModelFile
from llama_bisect.observations import Outcome, Probe
from llama_bisect.oracles.tokens.library import LibraryProber
from llama_build import Builder, HostError, LeftOut, Level, Tree, Untestable
from llama_build.convert.converter import Conversion, Converter

logger = logging.getLogger(__name__)

# Optimising the tokenizer's two units costs 10 s, and saves 0.7 (BPE) to 3.5 (SPM) s a megabyte.
_OPTIMISE_FROM = 4_000_000


@dataclass
class TokenProber:
    library: LibraryProber
    origin: ModelFile | Converter
    _converted: dict[str, ModelFile] = field(default_factory=dict)

    def model_of(self, conversion: Conversion) -> ModelFile | None:
        if conversion.path and conversion.key not in self._converted:
            name = architecture(read_metadata(conversion.path))
            self._converted[conversion.key] = ModelFile(conversion.path, conversion.key, name)
        return self._converted.get(conversion.key)

    def probe(
        self,
        builder: Builder,
        tree: Tree,
        cases: Sequence[Case],
        full: bool,
        attempt: int,
        converter_tree: Tree,
    ) -> Probe:
        if isinstance(self.origin, ModelFile):
            return self._climb(builder, tree, self.origin, cases, full, attempt)
        conversion = self.origin.convert(converter_tree)
        if not (model := self.model_of(conversion)):
            log = conversion.log.read_text()
            return Probe.failed(len(cases), Outcome.CONVERSION_ERROR, conversion.error, log)
        probe = self._climb(builder, tree, model, cases, full, attempt)
        return replace(probe, notes=(*probe.notes, *filter(None, [conversion.note])))

    def _climb(
        self,
        builder: Builder,
        tree: Tree,
        model: ModelFile,
        cases: Sequence[Case],
        full: bool,
        attempt: int,
    ) -> Probe:
        """The one place that moves up a level: what a build left out is never a verdict."""
        optimise = sum(len(case.text) for case in cases) >= _OPTIMISE_FROM
        name = str(self.library.overrides.get("general.architecture", model.architecture))
        levels = list(Level)
        for level in levels[levels.index(Level.FULL if full else builder.lowest_level) :]:
            try:
                build = builder.build(tree, level, architecture=name, optimise=optimise)
                return self.library.probe(build, model, cases, attempt)
            except LeftOut as error:
                reason = str(error)
                logger.info("The %s build will not do: %s", level, reason)
        if "cannot open shared object" in reason or "needs a C compiler" in reason:
            raise HostError(reason)
        raise Untestable(f"its library cannot be used: {reason}")
