"""The prompt and the ids that a revision's own server makes of each conversation."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from llama_bisect.inputs.cases import Case, Kind
from llama_bisect.inputs.chat import Request, as_case
from llama_bisect.inputs.gguf_metadata import read_entries
from llama_bisect.inputs.gguf_writing import write_with_tiny_weights
from llama_bisect.inputs.metric import Metric
from llama_bisect.inputs.model import ModelFile
from llama_bisect.jobs import Job, Needs
from llama_bisect.observations import Observation, Probe
from llama_bisect.oracles.base import ROUNDS_AGAINST_LUCK, Aspect, Oracle, Paths, Repeats, Sides
from llama_bisect.oracles.template.conversations import CONVERSATIONS
from llama_bisect.oracles.tokens import aspects
from llama_bisect.quoting import counted, quoted
from llama_bisect.reports import tokens as view
from llama_bisect.reports.document import Block, Code, Facts
from llama_bisect.reports.texts import server_logs, text_diff
from llama_build import Build, InputError, upstream
from llama_build.cache import digest
from llama_build.system.shells import users_shell

_TIMEOUT = 60
_INLINE = 4000  # bytes of a request that still make a readable argument


def _key(seen: Observation) -> Hashable:
    return aspects.behaviour(seen), seen.decoded


_BY_PROMPT = Aspect(_key, aspects.BY_IDS.failure)


class TemplateOracle(Oracle):
    name = "template"
    aspect = aspects.BY_IDS
    second_look = (2, 5)
    cases_are_cheap = False
    can_be_audited = True

    def chat_case(self, request: Request) -> Case:
        return as_case(request)

    def check_cases(self, cases: Sequence[Case]) -> None:
        if not cases or any(case.kind != Kind.CHAT for case in cases):
            raise InputError("--watch template takes its inputs from --chat")

    def check_metric(self, metric: Metric) -> None:
        raise InputError("--watch template has nothing to measure: use --serve and --exec")

    def corpus(self, jobs: Sequence[Job], seed: int) -> list[tuple[Case, float]]:
        cases = (as_case(request, name) for name, request in CONVERSATIONS.items())
        return [(case, 1) for case in self.resources.complete(cases)]

    def prepare(self, ends: Sequence[str] = ()) -> None:
        if self.settings.overrides or not self.settings.parse_special:
            raise InputError("--watch template takes no --override and no --no-parse-special")
        self.resources.reopen_model()
        self.resources.template()

    def needs(self, job: Job) -> Needs:
        self.check_cases(job.cases)
        model, notes = self.resources.model_for(job)
        return Needs(full=True, programs=["llama-server"], model=model, notes=notes)

    def observe(self, build: Build, job: Job, needs: Needs) -> Probe:
        from llama_bisect.oracles.template.rendering import render_all

        assert needs.model
        tiny, timeout = self._with_tiny_weights(needs.model), self.settings.timeout or _TIMEOUT
        work = partial(render_all, self.resources.host, build, tiny, job.cases, timeout)
        results = self.resources.provider.run_beside(build, work)
        return Probe(tuple(results), build.level, tuple(needs.notes), needs.model)

    def _with_tiny_weights(self, model: ModelFile) -> ModelFile:
        template = self.resources.stand_in_template

        def write(folder: Path) -> None:
            tokens = len(model.metadata().get("tokenizer.ggml.tokens", ()))
            if not tokens or (entries := read_entries(model.path)).version == 1:
                raise InputError(f"{model.path} is too old, or has no vocabulary")
            write_with_tiny_weights(folder / "tiny.gguf", entries, tokens, template)
            model.require_unchanged()

        key = digest(model.key, "tiny weights", template)
        folder = self.resources.host.cache.ensure("models", key, write).path
        return ModelFile(folder / "tiny.gguf", key, "llama")

    @property
    def paths(self) -> Paths:
        return Paths([upstream.TEMPLATES], [upstream.SERVER, upstream.TOKENIZER])

    def finer_aspect(self, good: Probe, bad: Probe, index: int) -> Aspect | None:
        return _BY_PROMPT if _key(good.results[index]) != _key(bad.results[index]) else None

    def repeats(self, case: Case | None, sides: Sequence[Observation]) -> Repeats:
        return Repeats(ROUNDS_AGAINST_LUCK if any(seen.broke for seen in sides) else 2)

    def scope(self, cases: int, closely: bool) -> str:
        return (
            f"watched: the prompt and ids of {counted(cases, 'conversation')}, under --jinja; not"
            " watched: dates in the prompt, the built-in templates of --no-jinja, images, how a"
            " reply is parsed, stop tokens and generated text"
        )

    def advice(self, good: Probe) -> list[str]:
        return ["for a model that never stops, try --watch vocab"]

    def options(self, case: Case) -> list[str]:
        words = ["--watch", self.name, *(case.origin or ["--chat", "CHAT_FILE"])]
        if case.ids is not None:
            words += ["--expect", ",".join(map(str, case.ids))]
        return words if case.add_special else [*words, "--no-add-special"]

    def upstream_command(self, case: Case) -> str:
        shell = users_shell()
        server = ["llama-server", "--jinja", "-m", "MODEL.gguf"]
        if self.settings.chat_template:
            server += ["--chat-template-file", str(self.settings.chat_template)]
        body = case.text.decode()
        if len(body) > _INLINE or not shell.can_pass(body):
            body = "@" + (case.origin or ("CHAT_FILE",))[-1]
        curl = ["curl", "http://localhost:8080/apply-template", "-d", body]
        return f"{shell.command(server)}\n{shell.command(curl)}"

    @staticmethod
    def show(case: Case, sides: Sides) -> Iterator[Block]:
        prompts = [(name, seen.decoded) for name, seen in sides if seen.decoded is not None]
        differing = list({prompt: (name, prompt) for name, prompt in reversed(prompts)}.values())
        if len(differing) < 2 and len({seen.ids for _, seen in sides if seen.ok}) > 1:
            yield from view.aligned(Case(prompts[0][1] if prompts else b""), sides)
            return
        yield Facts([("request", quoted(case.text)), *((n, seen.summary) for n, seen in sides)])
        first, *others = sorted(differing, key=prompts.index) or [("", b"")]
        for other in others:
            yield from (replace(diff, exact=True) for diff in text_diff(first, other))
        if first[1] and not others:
            yield Code(first[1].decode(), exact=True)
        yield from server_logs(sides)
