"""The prompt alone, under a line's own flags and each revision's own defaults."""

from dataclasses import replace

from llama_bisect.aspects import IDS, PIECES, Key
from llama_bisect.inputs.cases import Case
from llama_bisect.observations import Observation
from llama_bisect.oracles.template.oracle import TemplateOracle


class PromptOracle(TemplateOracle):
    @property
    def _flags(self) -> str:
        return self._server.for_the_prompt

    @property
    def _left_out(self) -> tuple[str, ...]:
        return ()  # the other stages watch those flags

    def _weighed(self, case: Case, seen: Observation) -> Observation:
        """Its ids are only shown, since the next stage compares those."""
        values = {
            Key(it.name) if it in (IDS, PIECES) else it: its for it, its in seen.values.items()
        }
        return replace(seen, values=values)
