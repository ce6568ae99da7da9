"""The prompt and the ids that a revision's own server makes of each conversation."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial

from llama_bisect.aspects import IDS, PROMPT, Items
from llama_bisect.inputs.cases import Case, Kind, cases_key
from llama_bisect.inputs.chat import as_case
from llama_bisect.inputs.model import ModelFile
from llama_bisect.inputs.server_flags import ServerFlags
from llama_bisect.inputs.tiny_weights import with_tiny_weights
from llama_bisect.observations import Job, Needs, Observation, Probe
from llama_bisect.oracles.base import LEAST_FOR_A_LEAN_PROGRAM, Description, Oracle, case_options
from llama_bisect.oracles.probing import recall_or_run
from llama_bisect.oracles.template.conversations import CONVERSATIONS
from llama_build import Build, InputError, upstream
from llama_build.system.shells import users_shell

_TIMEOUT = 60
_INLINE = 4000  # bytes of a request that still make a readable argument
_IDS_OF_ONE_PROMPT: Items[tuple[int, ...]] = Items(IDS.name, given=PROMPT)


class TemplateOracle(Oracle):
    takes_texts, takes_requests = False, True

    @cached_property
    def _server(self) -> ServerFlags:
        return ServerFlags.parse(self.settings.serve)

    @property
    def _flags(self) -> str:
        flags = self._server.for_the_prompt
        return flags if re.search(r"--(no-)?jinja\b", flags) else f"--jinja {flags}".strip()

    @property
    def _line(self) -> str:
        return f"{self._server.variables}llama-server {self._flags}"

    def cases(self, given: Sequence[Case]) -> list[Case]:
        if self.metric:
            raise InputError("--watch template has nothing to measure: use --serve and --exec")
        if self.settings.overrides or not self.settings.parse_special:
            raise InputError("--watch template takes no --override and no --no-parse-special")
        if not self._server.names_a_template:
            self.resources.template()
        return [case for case in given if case.kind == Kind.CHAT]

    def corpus(self, jobs: Sequence[Job], seed: int) -> list[tuple[Case, float]]:
        cases = (as_case(request, name) for name, request in CONVERSATIONS.items())
        return [(case, 1) for case in self.resources.complete(cases)]

    def needs(self, job: Job) -> Needs:
        model, notes = self.resources.model_for(job)
        return Needs(programs=["llama-server"], model=model, headers=False, notes=notes)

    def observe(self, build: Build, job: Job, needs: Needs) -> Probe:
        from llama_bisect.oracles.template.rendering import render_all

        assert needs.model
        tiny, timeout = self._with_tiny_weights(needs.model), self.settings.timeout or _TIMEOUT
        settings = self._line, job.cases, timeout, self.settings.confinement
        work = partial(render_all, self.resources.host, build, tiny, *settings)
        run = partial(self.resources.provider.run_beside, build, work)
        request = tiny.key, self._line, cases_key(job.cases), timeout
        records, is_recalled = recall_or_run(self.resources, build, request, run, job.is_repeat)
        recalled = range(len(records)) if is_recalled else ()
        results = tuple(self._weighed(job.cases[at], seen) for _, at, seen in records)
        others = ", ".join(self._server.others)
        notes = (f"left out of the server's line, since no prompt depends on it: {others}",)
        return Probe(results, build.level, notes if others else (), recalled=recalled)

    def _weighed(self, case: Case, seen: Observation) -> Observation:
        """Another prompt has other ids anyway, so they count only if the right ones are known."""
        if not seen.ok or case.ids is not None or self.settings.reference:
            return seen
        values = {key: value for key, value in seen.values.items() if key != IDS}
        return replace(seen, values={**values, _IDS_OF_ONE_PROMPT: seen.ids})

    def _with_tiny_weights(self, model: ModelFile) -> ModelFile:
        template = "" if self._server.names_a_template else self.resources.stand_in_template

        return with_tiny_weights(self.resources.host, model, template)

    def describe(self, reached: frozenset[str] | None) -> Description:
        return Description(
            topic="chat templates",
            watched=f"the prompt and its ids, under {self._flags}",
            unwatched=[
                *("other inputs", "dates in the prompt", "other flags of the server"),
                *("images", "how a reply is parsed", "stop tokens", "generated text"),
            ],
            advice="for a model that never stops, try --watch vocab",
            likely=[upstream.TEMPLATES],
            related=[upstream.SERVER, upstream.TOKENIZER],
            grafted=[upstream.TEMPLATES],
            runs=2,
            least_for_lean=LEAST_FOR_A_LEAN_PROGRAM,
        )

    def reproduce(self, case: Case, seen: Observation) -> tuple[list[str], str]:
        shell, origin = users_shell(), case.origin or ("--chat", "CHAT_FILE")
        server = ["-m", "MODEL.gguf"]
        if self.settings.chat_template:
            server += ["--chat-template-file", str(self.settings.chat_template)]
        body = case.text.decode()
        if len(body) > _INLINE or not shell.can_pass(body):
            body = "@" + origin[-1]
        curl = ["curl", "http://localhost:8080/apply-template", "-d", body]
        return case_options(
            case, origin
        ), f"{self._line} {shell.command(server)}\n{shell.command(curl)}"
