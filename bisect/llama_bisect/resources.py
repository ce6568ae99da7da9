"""What one set of settings opens: the source, the builds, the model and the reference."""

import copy
import filecmp
import json
import shutil
import uuid
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from llama_bisect.aspects import IDS
from llama_bisect.inputs.cases import Case, Kind
from llama_bisect.inputs.chat import ChatTemplate, messages_of, read_template
from llama_bisect.inputs.gguf_metadata import architecture, read_metadata
from llama_bisect.inputs.model import ModelFile, open_model
from llama_bisect.inputs.random_model import RandomModel, is_random
from llama_bisect.observations import ConversionFailed, Job, Observation, Outcome, Probe
from llama_bisect.providers import Provider, open_provider
from llama_bisect.quoting import short
from llama_bisect.reference.client import Reference
from llama_bisect.settings import Settings
from llama_build import Host, InputError, Source, open_source
from llama_build.convert.converter import Converter
from llama_build.convert.environment import Environment
from llama_build.convert.folders import open_folder
from llama_build.convert.weights import open_weights
from llama_build.urls import without_secrets

Cases = Iterable[Case | str | bytes] | Case | str | bytes
Model = ModelFile | Converter | RandomModel


def _keep(model: Path, folder: Path, job: Job) -> None:
    """A file that is there already may be the user's, and is never replaced."""
    target = folder / f"{short(str(job.subject))}{'-patched' if job.patch else ''}.gguf"
    folder.mkdir(parents=True, exist_ok=True)
    if not target.exists():
        part = target.with_suffix(f".{uuid.uuid4().hex}.part")
        try:
            shutil.copyfile(model, part).replace(target)
        finally:
            part.unlink(missing_ok=True)
    elif not filecmp.cmp(model, target):
        raise InputError(f"--keep would overwrite {target}: move it, or name another folder")


def _on_a_cluster(host: Host, settings: Settings, here: Provider) -> Provider:
    if not find_spec("distributed"):
        raise InputError("--scheduler needs Dask: install llama-bisect with its extra [cluster]")
    from llama_bisect.cluster.provider import Remote

    return Remote(host, settings, here)


class Resources:
    """Each is opened on first use. The settings never change."""

    def __init__(self, settings: Settings, host: Host, wants_weights: bool = False) -> None:
        self.settings, self.host, self._wants_weights = settings, host, wants_weights
        self.provider = open_provider(host, settings, lambda: self.source)
        if settings.scheduler:
            self.provider = _on_a_cluster(host, settings, self.provider)
        self._folder = lru_cache(partial(open_folder, host, trusted=settings.trust_remote_code))
        self._model: Model | None = None
        self._reference: Reference | None = None
        self._converted: dict[str, ModelFile] = {}

    def with_settings(self, **changed: Any) -> "Resources":
        return Resources(replace(self.settings, **changed), self.host, self._wants_weights)

    def sharing_builds(self, settings: Settings, wants_weights: bool | None = None) -> "Resources":
        """For other inputs and flags. It needs no closing."""
        other = copy.copy(self)
        other.settings, other.source = settings, self.source
        if wants_weights is not None or settings.model != self.settings.model:
            other._model, other._wants_weights = None, bool(wants_weights)
        for name in ("_users_template", "stand_in_template"):
            vars(other).pop(name, None)
        return other

    def close(self) -> None:
        self.provider.close()
        if self._reference:
            self._reference.close()

    @cached_property
    def source(self) -> Source:
        settings = self.settings
        if isinstance(settings.repo, Source):
            return settings.repo
        return open_source(self.host, settings.repo, settings.backend, settings.cuda_version)

    @cached_property
    def environment(self) -> Environment:
        return Environment(self.host, self.settings.converter_python, torch=self._wants_weights)

    @property
    def reference(self) -> Reference | None:
        if self.settings.reference and not self._reference:
            folder = self._folder(self.settings.reference, may_be_a_file=True)
            self._reference = Reference(self.host, self.environment, folder, self._users_template)
        return self._reference

    @property
    def model(self) -> Model:
        """The file that every revision loads, or what converts one for each."""
        return self._model or self.reopen_model()

    @property
    def model_name(self) -> str:
        """The model as a report names it."""
        return without_secrets(str(self.settings.model or self.settings.convert or ""))

    def reopen_model(self) -> Model:
        """Take up a model file that has changed. Within a command that would mix two models."""
        if not self._model or self._model.has_changed:
            self._model = self._open_model()
        return self._model

    def _open_model(self) -> Model:
        if is_random(self.settings.model):
            return RandomModel.parse(str(self.settings.model))
        if self.settings.model:
            return open_model(self.host, self.settings.model, self._wants_weights)
        if not self.settings.convert:
            raise InputError("name a model with --model or --convert")
        folder = self._folder(self.settings.convert)
        if not folder.read_json("config.json"):
            raise InputError(f"{folder.name} has no config.json, which the converter needs")
        weights = open_weights(self.host, folder) if self._wants_weights else None
        forced = self.settings.pre_tokenizer, self.settings.architecture
        return Converter(self.host, self.environment, folder, weights, *forced)

    def model_for(self, job: Job) -> tuple[ModelFile, list[str]]:
        """The file that a job loads, with notes on its conversion. May raise `Untestable`."""
        if isinstance(self.model, ModelFile):
            return self.model, []
        if isinstance(self.model, RandomModel):
            return next(case.model for case in job.cases if case.model), []
        converting = Job(job.converter_from) if job.converter_from else job
        conversion = self.model.convert(self.provider.tree(converting))
        if not conversion.path:
            log = conversion.log.read_text(encoding="utf-8")
            raise ConversionFailed(conversion.error, f"{log}\nThe whole log: {conversion.log}")
        if self.settings.keep and isinstance(converting.subject, str):
            _keep(conversion.path, Path(self.settings.keep), converting)
        if conversion.key not in self._converted:
            name = architecture(read_metadata(conversion.path))
            self._converted[conversion.key] = ModelFile(conversion.path, conversion.key, name)
        return self._converted[conversion.key], [conversion.note] if conversion.note else []

    @cached_property
    def _users_template(self) -> str:
        return read_template(self.settings.chat_template) if self.settings.chat_template else ""

    def _own_template(self) -> ChatTemplate:
        if isinstance(self.model, Converter):
            return ChatTemplate.from_folder(self.model.folder)
        return ChatTemplate.from_metadata(
            self.model.metadata() if isinstance(self.model, ModelFile) else {}
        )

    def template(self) -> ChatTemplate:
        """The model's, or failing that the reference's. The user's replaces either."""
        template = self._own_template()
        if not template.source and not self._users_template and self.reference:
            template = ChatTemplate.from_folder(self.reference.folder)
        template = replace(template, source=self._users_template or template.source)
        if not template.source:
            raise InputError(f"{self.model_name} has no chat template: give --chat-template")
        return template

    @cached_property
    def stand_in_template(self) -> str:
        """The template to put into the model. Empty if it has its own, which then holds."""
        may_borrow = self.reference and not self._own_template().source
        return self.template().source if self._users_template or may_borrow else ""

    def rendered(self, case: Case) -> Case:
        """A request as the text that the model's template makes of it, once for all revisions."""
        if case.kind != Kind.CHAT:
            return case
        text = self.template().render(messages_of(json.loads(case.text)))
        add_special = case.add_special if text.add_special is None else text.add_special
        return replace(case, text=text.text, add_special=add_special, kind=Kind.TEXT)

    def complete(self, cases: Cases) -> list[Case]:
        """Turn texts into cases, and fill in the flags that a case leaves open."""
        self.host.runner.check()
        settings, completed = self.settings, []
        for item in [cases] if isinstance(cases, Case | str | bytes) else cases:
            if not isinstance(item, Case | str | bytes):
                raise InputError(f"a case is a str, bytes or a Case, not a {type(item).__name__}")
            text = item.encode() if isinstance(item, str) else item
            case = text if isinstance(text, Case) else Case(text)
            add = settings.add_special if case.add_special is None else case.add_special
            parse = settings.parse_special if case.parse_special is None else case.parse_special
            completed.append(replace(case, add_special=bool(add), parse_special=bool(parse)))
        return completed

    def expected(self, cases: Sequence[Case]) -> list[Observation | None]:
        """What is known to be right: a case's own ids, else the reference's."""
        answers = self.reference.probe(cases).results if self.reference else [None] * len(cases)
        return [
            answer if case.ids is None else Observation(Outcome.OK, {IDS: case.ids})
            for case, answer in zip(cases, answers, strict=True)
        ]

    def notes(self, probes: Iterable[Probe]) -> list[str]:
        """What a reader should know about these probes."""
        probes = list(probes)
        notes = [note for probe in probes for note in probe.notes]
        for patch in self.provider.patches:
            if patch.cut_off:
                notes.append(f"{patch.name} is cut off; its last hunk has less context")
        model = next((probe.model for probe in probes if probe.model), None)
        if self.reference and model and (warning := self.reference.mismatch(model.metadata())):
            notes.append(warning)
        return list(dict.fromkeys(notes))

    @property
    def versions(self) -> dict[str, str]:
        """The versions of the tools that results depend on."""
        versions = self.provider.versions
        if devices := Counter(self.provider.devices):
            versions["devices"] = " + ".join(
                f"{count}x {name}" if count > 1 else name for name, count in devices.items()
            )
        if self.settings.convert or self.settings.reference:
            versions["python packages"] = self.environment.versions
        return versions
