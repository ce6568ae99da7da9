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
from llama_bisect.inputs.chat import read_template
from llama_bisect.inputs.command import Command
from llama_bisect.inputs.confinement import Confinement
from llama_bisect.inputs.gguf_metadata import count_tensors
from llama_bisect.inputs.metric import Metric
from llama_bisect.inputs.model import ModelFile, open_model
from llama_bisect.inputs.program_line import SAMPLING, ProgramLine
from llama_bisect.inputs.random_model import is_random
from llama_bisect.inputs.requests import CHAT, COMPLETION, Request
from llama_bisect.inputs.tiny_weights import by_likelihood, with_tiny_weights
from llama_bisect.observations import Job, Observation
from llama_bisect.oracles.base import Oracle
from llama_bisect.oracles.command.oracle import CommandOracle, has_a_chat
from llama_bisect.oracles.command.probabilities import server_for
from llama_bisect.oracles.command.trial import flags_of
from llama_bisect.oracles.output.oracle import OutputOracle
from llama_bisect.oracles.stages.prompt import PromptOracle
from llama_bisect.oracles.stages.sampling import SamplingOracle
from llama_bisect.oracles.stages.settings import CONTEXT, OF_SAMPLERS, SAMPLER, SettingsOracle
from llama_bisect.oracles.tokens.oracle import TokenOracle, VocabularyOracle
from llama_bisect.quoting import counted
from llama_bisect.resources import Resources
from llama_build import InputError
from llama_build.system.shells import users_shell

_GENERATING = ("llama-server", "llama-cli", "llama-completion")
_COMPUTING = (*_GENERATING, "llama-embedding", "llama-perplexity", "llama-simple")
_MOST_CHATS, _MOST_TEXTS, _LONGEST_TEXT = 16, 16, 1 << 13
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
    """The keys are the stages' names. `settings` covers `start`, and `speed` covers `memory`."""

    watches: dict[str, Watch] = field(default_factory=dict)
    cases: list[Case] = field(default_factory=list)
    unwatched: dict[str, str] = field(default_factory=dict)
    """Why a stage has no oracle, where that is not just that the program lacks it."""
    essential: str = "reply"
    """Unless the good revision can do this stage, the others say nothing about the user's line."""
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
        if self._files is None:
            return users_shell().command(["-m", str(model.path)])
        self._files |= {str(model.path)}
        return shlex.join(["-m", str(model.path)])

    def _with_the_model(self, line: ProgramLine, model: ModelFile) -> ProgramLine:
        """One with no weights gets tiny ones, which never end a text by themselves."""
        line = line.without_the_model()
        if not self._has_weights:
            model = with_tiny_weights(self._resources.host, model)
            if self._name in _GENERATING and not (line.is_a_server or line.limits_its_reply):
                line = line.adding(f"-n {_ROOM_FOR_A_REPLY}")
        return line.adding(self._naming(model))

    def _watch(
        self, stage: str, kind: type[Oracle], cases: Sequence[Case], **settings: Any
    ) -> None:
        confinement = None if self._files is None else Confinement(self._files)
        metric = costs.Costs() if stage == "speed" else None
        self._plan.watches[stage] = Watch(kind, {"confinement": confinement, **settings}, metric)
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

    def _stand_in_server(self) -> ProgramLine | None:
        """For a program, a server with its flags. Both have their defaults from the same code."""
        host, line = self._resources.host, self._line
        self._watch(
            "reply", CommandOracle, [], **self._command(line.text, targets=["llama-server"])
        )
        build = self._all_so_far().build(replace(self._ends[0], cases=[NO_INPUT]))
        if not build:
            return None
        ask = partial(flags_of, host, build, build.program("llama-server"))
        takes = self._resources.provider.run_beside(build, ask)
        return ProgramLine(server_for(takes, line.text, line.call, self._chats))

    @cached_property
    def _likeliest(self) -> list[int]:
        """Three plain words, which the model with tiny weights likes best."""
        assert self._model
        return by_likelihood(self._model.metadata().get("tokenizer.ggml.tokens", ()))[0][:3]

    @property
    def _chats(self) -> bool:
        return self._name == "llama-cli" and all(
            has_a_chat(self._resources, it) for it in self._ends
        )

    def plan(self) -> Plan:
        line, plan, prefix = self._line, self._plan, self._task.line.call.value("--api-prefix")
        given = [replace(it, page=it.page.removeprefix(prefix)) for it in self._task.requests]
        server: ProgramLine | None = line
        requests: Sequence[Request] = given
        plan.is_own = bool(given) or not line.is_a_server
        if not line.is_a_server:
            server = self._stand_in_server() if self._name in _GENERATING else None
            requests = self._requests_of_a_program()
        elif not given:
            assert self._model
            file = line.call.value("--chat-template-file")
            template = read_template(file) if file else line.call.value("--chat-template")
            requests, plan.essential = ours.built_in(line, self._model, template), "settings"

        settings: Sequence[Observation] = ()
        if server:
            fields = {
                k: v for it in given[:1] for k, v in it.fields.items() if OF_SAMPLERS.fullmatch(k)
            }
            self._watch(
                "settings", SettingsOracle, [_as_json(fields)], **self._command(serve=server.text)
            )
            self._all_so_far().build_ahead([replace(end, cases=plan.cases) for end in self._ends])
            settings = [self._observed("settings", end)[0] for end in self._ends]
            if line.is_a_server and not all(seen.ok for seen in settings):
                plan.essential = "settings"
                return plan
        context = min((room for seen in settings if (room := seen.get(CONTEXT))), default=0)

        if self._name in (*_COMPUTING, "llama-tokenize") and self._model:
            of_the_model = {"model": self._model_name, "overrides": line.overrides}
            if self._name in (*_GENERATING, "llama-simple") and not ours.embeds(line):
                self._watch("vocabulary", VocabularyOracle, [VOCABULARY], **of_the_model)
            texts, requests = self._prompts(server, requests, 0 if plan.is_own else context)
            self._watch("tokens", TokenOracle, list(map(Case, texts)), **of_the_model)
            self._computation(max(texts, key=len), requests if plan.is_own else None, of_the_model)
        if server and settings[0].ok and not ours.embeds(line):
            self._sampling(server, settings, fields)
        self._reply_and_costs(server, requests, context)
        return plan

    def _requests_of_a_program(self) -> list[Request]:
        """They stand for its prompt. Only a chat under Jinja is rendered as the server does it."""
        call, prompt = self._line.call, self._line.prompt[:_LONGEST_TEXT].decode(errors="replace")
        is_a_chat = self._chats or (
            call.find("--jinja") and not call.find("-no-cnv", "--no-conversation")
        )
        if not (prompt and is_a_chat and self._name in _GENERATING):
            return [Request.of(COMPLETION, {"prompt": prompt})]
        turns = {"system": call.value("-sys", "--system-prompt"), "user": prompt}
        messages = [{"role": role, "content": text} for role, text in turns.items() if text]
        return [Request.of(CHAT, {"messages": messages})]

    def _prompts(
        self, server: ProgramLine | None, requests: Sequence[Request], context: int
    ) -> tuple[list[bytes], Sequence[Request]]:
        """The good revision's prompts. With a `context`, chats that it cannot take are dropped."""
        chats = [*dict.fromkeys(it.body for it in requests if it.is_a_chat)][-_MOST_CHATS:]
        texts = list(ours.texts_in(requests))
        if server and chats:
            template = server.call.value("--chat-template-file") or None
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
        oracle = Watch(OutputOracle, settings).open(self._resources, self._ends)
        given = self._resources.complete([text] * ("short" in (workloads or ["short"])))
        self._watch("computation", OutputOracle, oracle.cases(given), **settings)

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

    def _reply_and_costs(
        self, server: ProgramLine | None, requests: Sequence[Request], context: int
    ) -> None:
        line, plan = self._line, self._plan
        own = self._command(line.text, targets=["llama-server"] * bool(server))
        if line.is_a_server:
            if not line.limits_its_reply and not (plan.is_own and self._has_weights):
                requests = [ours.limited(request, _ROOM_FOR_A_REPLY) for request in requests]
            own = self._command(serve=line.text, request=requests)
            whose = "given" if plan.is_own else "built-in"
            plan.inputs = counted(len(requests), f"{whose} request")
        if "bench" in self._name:
            plan.essential = "speed"
        else:
            self._watch("reply", CommandOracle, [NO_INPUT], **own)
        if self._model and not self._has_weights:
            plan.unwatched |= dict.fromkeys(("speed", "memory"), _NO_WEIGHTS)
            return
        if not server or ours.embeds(line):
            self._watch("speed", CommandOracle, [NO_INPUT], **own)
            return
        ids = max((seen.ids for seen in self._observed("tokens", self._ends[0])), key=len)
        word = self._likeliest[0]
        trial = self._command(serve=server.text, request=[costs.request_to_time(ids, word)])
        self._watch("speed", CommandOracle, [NO_INPUT], **trial)
        sizes = costs.sizes_for(self._observed("speed", self._ends[0])[0], len(ids), context)
        timed = self._command(serve=server.text, request=[costs.request_to_time(ids, word, *sizes)])
        self._watch("speed", CommandOracle, [], **timed)
        plan.inputs += ", and the cost of {} tokens of prompt and {} of reply".format(*sizes)
