"""Choose an oracle for each stage of a line, and give each the good revision's inputs."""

import json
import os
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

from llama_bisect.aspects import PROMPT
from llama_bisect.diagnosis import costs, requests as ours
from llama_bisect.diagnosis.task import Task
from llama_bisect.engine.observer import Observer
from llama_bisect.inputs.cases import NO_INPUT, VOCABULARY, Case, Kind
from llama_bisect.inputs.command import Command
from llama_bisect.inputs.confinement import Confinement
from llama_bisect.inputs.gguf_metadata import count_tensors
from llama_bisect.inputs.metric import Metric
from llama_bisect.inputs.model import ModelFile, open_model
from llama_bisect.inputs.program_line import SAMPLING, ProgramLine
from llama_bisect.inputs.random_model import is_random
from llama_bisect.inputs.requests import Request
from llama_bisect.inputs.shell_line import calls_in
from llama_bisect.inputs.tiny_weights import by_likelihood, with_tiny_weights
from llama_bisect.observations import Job, Observation
from llama_bisect.oracles.base import Oracle
from llama_bisect.oracles.command.oracle import CommandOracle, has_a_chat
from llama_bisect.oracles.command.probabilities import server_for
from llama_bisect.oracles.command.trial import flags_of
from llama_bisect.oracles.stages.sampling import SamplingOracle
from llama_bisect.oracles.stages.settings import CONTEXT, OF_SAMPLERS, SAMPLER, SettingsOracle
from llama_bisect.oracles.stages.without_ids import ComputationOracle, PromptOracle
from llama_bisect.oracles.tokens.oracle import TokenOracle, VocabularyOracle
from llama_bisect.quoting import counted
from llama_bisect.resources import Resources
from llama_build import InputError
from llama_build.system.files import as_an_argument
from llama_build.system.shells import users_shell

BY_A_SERVER = ("settings", "prompt", "sampling")
_GENERATING = ("llama-server", "llama-cli", "llama-completion")
_COMPUTING = (*_GENERATING, "llama-embedding", "llama-perplexity", "llama-simple")
_MOST_CHATS, _MOST_TEXTS = 16, 16
_ROOM_FOR_A_REPLY = 32
_NO_WEIGHTS = "the model has no weights"


@dataclass(frozen=True)
class Watch:
    """How to open the oracle of a stage, on any source of builds."""

    kind: type[Oracle]
    settings: Mapping[str, Any]
    metric: Metric | None = None

    def open(self, resources: Resources, ends: Sequence[Job]) -> Oracle:
        settings = replace(resources.settings, **self.settings)
        return self.kind(
            resources.sharing_builds(settings, self.kind.needs_weights), ends, self.metric
        )


@dataclass
class Plan:
    """The keys are the stages' names. `settings` covers `start`, and `speed` has the memory too.

    `memory` is only there for the user's own requests, which may need more of it.
    """

    watches: dict[str, Watch] = field(default_factory=dict)
    cases: list[Case] = field(default_factory=list)
    unwatched: dict[str, str] = field(default_factory=dict)
    """Why a stage has no oracle, where that is not just that the program lacks it."""
    essential: str = "reply"
    """Unless the good revision can do this stage, the others say nothing about the user's line."""
    has_a_stand_in: bool = False
    """The line runs a program, and the stages of `BY_A_SERVER` run a server with its flags."""
    is_own: bool = True
    """False if the requests are the built-in ones."""
    inputs: str = "the line's own input"


def _as_json(fields: Mapping[str, Any]) -> Case:
    return replace(NO_INPUT, text=json.dumps(fields).encode(), kind=Kind.REQUEST)


class Planner:
    """`observer` has no oracle yet."""

    def __init__(
        self, resources: Resources, observer: Observer, ends: Sequence[Job], task: Task
    ) -> None:
        self._resources, self._observer, self._ends, self._task = resources, observer, ends, task
        self._files, self._plan, self._name = task.files, Plan(), task.line.call.name
        self._model_name = task.model or os.path.expanduser(task.line.model)
        self._model = self._open_model()
        self._has_weights = bool(self._model and any(map(count_tensors, self._model.files)))
        self._line = task.line.open_to_all()
        names_its_file = not task.model and task.line.call.find("-m", "--model")
        if self._model and not (names_its_file and self._has_weights):
            self._line = self._with_the_model(self._line, self._model)

    def _open_model(self) -> ModelFile | None:
        name = self._model_name
        if not name and self._name in _COMPUTING:
            raise InputError("the line names no model: add -m FILE to it, or give --model")
        if is_random(name):
            raise InputError(
                "a random model has no vocabulary: use run --model random:ARCHITECTURE"
            )
        if not name or ("bench" in self._name and "," in name):  # it takes a list of them
            return None
        model = open_model(self._resources.host, name, with_weights=True)
        if not model.is_gguf:
            raise InputError(f"{name} is older than GGUF: use run --exec")
        return model

    def _naming(self, model: ModelFile) -> str:
        path = str(as_an_argument(model.path))
        if self._files is None:
            return users_shell().command(["-m", path])
        self._files |= {path}
        return shlex.join(["-m", path])

    def _with_the_model(self, line: ProgramLine, model: ModelFile) -> ProgramLine:
        """One with no weights gets tiny ones, which never end a text by themselves."""
        line = line.without_the_model()
        if not self._has_weights:
            model = with_tiny_weights(self._resources.host, model)
            if self._name in _GENERATING and not (line.is_a_server or line.limits_its_reply):
                line = line.adding(f"-n {_ROOM_FOR_A_REPLY}")
        return line.adding(self._naming(model))

    @property
    def _confined(self) -> dict[str, Any]:
        return {"confinement": None if self._files is None else Confinement(self._files)}

    def _watch(
        self, stage: str, kind: type[Oracle], cases: Sequence[Case], **settings: Any
    ) -> None:
        metric = costs.Costs() if stage in costs.MEASURED else None
        self._plan.watches[stage] = Watch(kind, settings | self._confined, metric)
        self._plan.cases += [replace(case, watch=stage) for case in self._resources.complete(cases)]

    def _command(self, line: str = "", **more: Any) -> dict[str, Any]:
        return {"command": Command(line, as_written=self._task.as_written, **more), "model": None}

    def _observed(self, stage: str, end: Job) -> Sequence[Observation]:
        cases = [case for case in self._plan.cases if case.watch == stage]
        return self._all_so_far().observe(replace(end, cases=cases)).results

    def _all_so_far(self) -> Observer:
        watches = self._plan.watches.items()
        oracles = {name: it.open(self._resources, self._ends) for name, it in watches}
        return replace(self._observer, oracles=oracles)

    @cached_property
    def _likeliest(self) -> list[int]:
        """Three plain words, which the model with tiny weights likes best."""
        assert self._model
        return by_likelihood(self._model.metadata().get("tokenizer.ggml.tokens", ()))[0][:3]

    def plan(self) -> Plan:
        if self._line.is_a_server:
            self._plan_for_a_server()
        else:
            self._plan_for_a_program()
        return self._plan

    def _plan_for_a_server(self) -> None:
        line, plan, prefix = self._line, self._plan, self._task.line.call.value("--api-prefix")
        requests = [replace(it, page=it.page.removeprefix(prefix)) for it in self._task.requests]
        if not requests:
            assert self._model
            requests, plan.is_own, plan.essential = (
                ours.built_in(line, self._model),
                False,
                "settings",
            )
        fields = {
            name: it
            for name, it in requests[0].fields.items()
            if plan.is_own and OF_SAMPLERS.fullmatch(name)
        }
        settings = self._settings(line, fields)
        if not all(seen.ok for seen in settings):
            plan.essential = "settings"
            return
        context = min(filter(None, (seen.get(CONTEXT) for seen in settings)), default=0)
        requests = self._from_vocabulary_to_computation(
            line, requests, 0 if plan.is_own else context
        )
        if not ours.embeds(line):
            self._sampling(line, settings, fields)
        if not line.limits_its_reply and not (plan.is_own and self._has_weights):
            requests = [ours.limited(request, _ROOM_FOR_A_REPLY) for request in requests]
        plan.inputs = counted(len(requests), "given request" if plan.is_own else "built-in request")
        own = self._command(serve=line.text, request=requests)
        self._watch("reply", CommandOracle, [NO_INPUT], **own)
        if ours.embeds(line) or not self._has_weights:
            self._costs(own)
        else:
            self._costs(self._timed(context))
            if plan.is_own:
                self._watch("memory", CommandOracle, [NO_INPUT], **own)

    def _plan_for_a_program(self) -> None:
        line, plan = self._line, self._plan
        plan.has_a_stand_in = self._name in _GENERATING
        text = line.text
        if line.call.find("--prompt-cache") and len(calls_in(text)) == 1:
            text, plan.inputs = line.twice, "the line's own input, twice for its prompt cache"
        own = self._command(text, targets=["llama-server"] * plan.has_a_stand_in)
        self._watch("reply", CommandOracle, [], **own)  # so that all stages need the same build
        chats = self._name == "llama-cli" and all(
            has_a_chat(self._resources, it) for it in self._ends
        )
        server = self._stand_in(chats) if plan.has_a_stand_in else None
        settings = self._settings(server, {}) if server else []
        if self._name in (*_COMPUTING, "llama-tokenize") and self._model:
            request = ours.for_a_program(line, chats)
            self._from_vocabulary_to_computation(server, [request], 0)
        if server and "prompt" not in plan.watches:
            plan.unwatched["prompt"] = "only the reply shows it, unless it is a chat under Jinja"
        if server and settings[0].ok:
            self._sampling(server, settings, {})
        if "bench" in self._name:
            plan.essential = "speed"
        else:
            self._watch("reply", CommandOracle, [NO_INPUT], **own)
        self._costs(own)

    def _stand_in(self, chats: bool) -> ProgramLine | None:
        """A server with the program's flags."""
        if not (build := self._all_so_far().build(replace(self._ends[0], cases=[NO_INPUT]))):
            return None
        ask = partial(flags_of, self._resources.host, build, build.program("llama-server"))
        takes = self._resources.provider.run_beside(build, ask)
        return ProgramLine(server_for(takes, self._line.text, self._line.call, chats))

    def _settings(self, server: ProgramLine, fields: dict[str, Any]) -> list[Observation]:
        self._watch(
            "settings", SettingsOracle, [_as_json(fields)], **self._command(serve=server.text)
        )
        self._all_so_far().build_ahead([replace(end, cases=self._plan.cases) for end in self._ends])
        return [self._observed("settings", end)[0] for end in self._ends]

    def _from_vocabulary_to_computation(
        self, server: ProgramLine | None, requests: list[Request], context: int
    ) -> list[Request]:
        """Returns the requests that are left."""
        model = {"model": self._model_name, "overrides": self._line.overrides}
        if self._name in (*_GENERATING, "llama-simple") and not ours.embeds(self._line):
            self._watch("vocabulary", VocabularyOracle, [VOCABULARY], **model)
        texts, requests = self._prompts(server, requests, context)
        self._watch("tokens", TokenOracle, list(map(Case, texts)), **model)
        self._computation(max(texts, key=len), requests if self._plan.is_own else None, model)
        return requests

    def _prompts(
        self, server: ProgramLine | None, requests: list[Request], context: int
    ) -> tuple[list[bytes], list[Request]]:
        """The good revision's prompts. With a `context`, chats that it cannot take are dropped."""
        chats = [*dict.fromkeys(it.body for it in requests if it.is_a_chat)][-_MOST_CHATS:]
        texts = list(ours.texts_in(requests))
        if server and chats:
            template = os.path.expanduser(server.call.value("--chat-template-file")) or None
            settings = {"serve": server.text, "model": self._model_name, "chat_template": template}
            self._watch(
                "prompt", PromptOracle, [Case(it, kind=Kind.CHAT) for it in chats], **settings
            )
            for chat, seen in zip(chats, self._observed("prompt", self._ends[0]), strict=True):
                if context and not (seen.ok and len(seen.ids) + _ROOM_FOR_A_REPLY < context):
                    requests = [request for request in requests if request.body != chat]
                elif prompt := seen.get(PROMPT):
                    texts.append(prompt)
        return [*dict.fromkeys(texts)][-_MOST_TEXTS:] or [ours.STORY.encode()], requests

    def _computation(
        self, text: bytes, own: Sequence[Request] | None, settings: dict[str, Any]
    ) -> None:
        """The user's own input needs only the workloads that it has itself."""
        if self._name not in _COMPUTING or not self._has_weights:
            self._plan.unwatched |= {} if self._has_weights else {"computation": _NO_WEIGHTS}
            return
        workloads = self._resources.settings.workloads
        if own is not None and not workloads:
            overlap = any(request.overlaps for request in own)
            workloads = ("short", *["reuse"] * (len(own) > 1), *["parallel"] * overlap)
        params = self._line.params | ({"embeddings": True} if ours.embeds(self._line) else {})
        settings = settings | {"params": params, "workloads": workloads}
        oracle = Watch(ComputationOracle, settings).open(self._resources, self._ends)
        given = self._resources.complete([text] * ("short" in (workloads or ["short"])))
        self._watch("computation", ComputationOracle, oracle.cases(given), **settings)

    def _sampling(
        self, server: ProgramLine, settings: Sequence[Observation], fields: dict[str, Any]
    ) -> None:
        """Where the defaults differ, the request states the good revision's."""
        assert self._model
        good, bad = (seen.get(SAMPLER) or {} for seen in settings)
        pinned = {name: value for name, value in good.items() if bad.get(name) != value}
        case = _as_json({**pinned, **fields, "prompt": (self._likeliest * 3)[:-1]})
        tiny = self._naming(with_tiny_weights(self._resources.host, self._model))
        flags = [option.raw for option in server.options(SAMPLING)]
        line = " ".join(["llama-server", tiny, "-c 512 -np 1 -t 1 -ngl 0", *flags])
        self._watch("sampling", SamplingOracle, [case], **self._command(serve=line))

    def _timed(self, context: int) -> dict[str, Any]:
        """A request whose size suits this model and this machine."""
        ids = max((seen.ids for seen in self._observed("tokens", self._ends[0])), key=len)
        request = partial(costs.request_to_time, ids, self._likeliest[0])
        smallest = self._command(serve=self._line.text, request=[request()])
        oracle = Watch(CommandOracle, smallest | self._confined, costs.Costs()).open(
            self._resources, self._ends
        )
        probe = replace(self._observer, oracles={"": oracle}).observe(
            replace(self._ends[0], cases=[NO_INPUT])
        )
        sizes = costs.sizes_for(probe.results[0], len(ids), context)
        self._plan.inputs += ", and the cost of {} tokens of prompt and {} of reply".format(*sizes)
        return self._command(serve=self._line.text, request=[request(*sizes)])

    def _costs(self, settings: dict[str, Any]) -> None:
        if self._model and not self._has_weights:
            self._plan.unwatched |= dict.fromkeys(costs.MEASURED, _NO_WEIGHTS)
        else:
            self._watch("speed", CommandOracle, [NO_INPUT], **settings)
