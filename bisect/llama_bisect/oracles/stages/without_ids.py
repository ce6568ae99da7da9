"""The prompt and the computation. Their ids are only shown, since another stage compares those."""

from dataclasses import replace

from llama_bisect.aspects import IDS, PIECES, Key
from llama_bisect.observations import Job, Needs, Observation, Probe
from llama_bisect.oracles.output.oracle import OutputOracle
from llama_bisect.oracles.template.oracle import TemplateOracle
from llama_build import Build


def _without_ids(probe: Probe) -> Probe:
    def shown(seen: Observation) -> Observation:
        values = {
            Key(it.name) if it in (IDS, PIECES) else it: its for it, its in seen.values.items()
        }
        return replace(seen, values=values)

    return replace(probe, results=tuple(map(shown, probe.results)))


class PromptOracle(TemplateOracle):
    @property
    def _flags(self) -> str:
        """Unless the line says, each revision decides whether it uses Jinja."""
        return self._server.for_the_prompt

    def observe(self, build: Build, job: Job, needs: Needs) -> Probe:
        """It has no note on the flags that it leaves out, since other stages watch them."""
        return replace(_without_ids(super().observe(build, job, needs)), notes=())


class ComputationOracle(OutputOracle):
    def observe(self, build: Build, job: Job, needs: Needs) -> Probe:
        return _without_ids(super().observe(build, job, needs))
