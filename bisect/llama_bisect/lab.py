"""Everything that the tasks share: the source, the model, and how to build and load."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Self

from llama_bisect.inputs.cases import Case
from llama_bisect.inputs.chat import ChatTemplate, Messages
from llama_bisect.inputs.model import ModelFile, open_model
from llama_bisect.inputs.settings import Value
from llama_bisect.observations import Observation, Outcome, Probe
from llama_bisect.oracles.command import Command, CommandProber
from llama_bisect.oracles.tokens.library import LibraryProber
from llama_bisect.oracles.tokens.oracle import TokenProber
from llama_bisect.reference.client import Reference
from llama_build import (
    Builder,
    BuildOptions,
    Host,
    InputError,
    Patch,
    Source,
    Tree,
    Untestable,
    open_source,
)
from llama_build.convert.converter import Converter
from llama_build.convert.environment import Environment
from llama_build.convert.folders import open_folder
from llama_build.native.cuda import require_driver

logger = logging.getLogger(__name__)

Cases = Iterable[Case | str | bytes] | Case | str | bytes


@dataclass(kw_only=True)
class Lab:
    """The fields are the command's options of the same names. Close it, or use `with`."""

    repo: str | Path | None = None
    model: str | Path | None = None
    convert: str | Path | None = None
    reference: str | Path | None = None
    command: Command | None = None
    add_special: bool = True
    parse_special: bool = True
    overrides: Mapping[str, Value] = field(default_factory=dict)
    patches: Sequence[str | Path] = ()
    backend: str = "cpu"
    cuda_arch: str | None = None
    defines: Mapping[str, str] = field(default_factory=dict)
    full: bool = False
    jobs: int | None = None
    timeout: float | None = None
    trust_remote_code: bool = False
    converter_python: str | Path | None = None
    cache: str | Path | None = None

    def __post_init__(self) -> None:
        if self.model and self.convert:
            raise InputError("give --model or --convert, not both")
        if self.command and (self.model or self.convert or self.reference or self.overrides):
            raise InputError(
                "--exec takes no model, reference or override: put those in the command"
            )
        if isinstance(self.patches, str | Path):
            self.patches = [self.patches]
        self._patches = [Patch.read(path) for path in self.patches]
        self.host = Host(Path(self.cache) if self.cache else None, self.jobs)
        self._builders: dict[str, Builder] = {}
        self._folder = lru_cache(partial(open_folder, self.host, trusted=self.trust_remote_code))
        self._reference: Reference | None = None

    def close(self) -> None:
        if self._reference:
            self._reference.close()
        self.host.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @cached_property
    def source(self) -> Source:
        return open_source(self.host, self.repo)

    @cached_property
    def environment(self) -> Environment:
        return Environment(self.host, self.converter_python)

    @cached_property
    def origin(self) -> ModelFile | Converter:
        """Where each revision's vocabulary comes from."""
        if self.model:
            return open_model(self.host, self.model)
        if not self.convert:
            raise InputError("name a model with --model or --convert")
        folder = self._folder(self.convert)
        if not folder.read_json("config.json"):
            raise InputError(f"{self.convert} has no config.json, which the converter needs")
        return Converter(self.host, self.environment, folder)

    @property
    def judge(self) -> Reference | None:
        """The reference tokenizer, started on first use."""
        if self.reference and not self._reference:
            folder = self._folder(self.reference)
            self._reference = Reference(self.host, self.environment, folder)
        return self._reference

    @cached_property
    def _prober(self) -> TokenProber | CommandProber:
        if self.command:
            return CommandProber(self.host, self.command, self.timeout)
        return TokenProber(
            LibraryProber(self.host, dict(self.overrides), self.timeout), self.origin
        )

    def builder(self, backend: str | None = None) -> Builder:
        backend = backend or self.backend
        if backend not in self._builders:
            self._builders[backend] = Builder(
                self.host, BuildOptions(backend, self.defines, self.cuda_arch)
            )
        return self._builders[backend]

    def chat(self, messages: Messages) -> Case:
        """Render messages with the model's template, or failing that the reference's."""
        if isinstance(self.origin, Converter):
            template = ChatTemplate.from_folder(self.origin.folder)
        else:
            template = ChatTemplate.from_metadata(self.origin.metadata())
        if not template.source and self.judge:
            template = ChatTemplate.from_folder(self.judge.folder)
        if not template.source:
            raise InputError(f"{self.model or self.convert} has no chat template")
        return template.render(messages)

    def settle(self, cases: Cases) -> list[Case]:
        """Turn texts into cases, and fill in the flags that a case leaves open."""
        self.host.runner.check()
        settled = []
        for item in [cases] if isinstance(cases, Case | str | bytes) else cases:
            if not isinstance(item, Case | str | bytes):
                raise InputError(f"a case is a str, bytes or a Case, not a {type(item).__name__}")
            text = item.encode() if isinstance(item, str) else item
            case = text if isinstance(text, Case) else Case(text)
            add = self.add_special if case.add_special is None else case.add_special
            parse = self.parse_special if case.parse_special is None else case.parse_special
            settled.append(replace(case, add_special=add, parse_special=parse))
        return settled

    def prepare(self, backends: Iterable[str] = ()) -> None:
        """Fail now, before any long build, if something that probing needs is missing."""
        _ = self._prober, self.judge
        for backend in set(backends) or {self.backend}:
            self.builder(backend)
            if backend == "cuda":
                require_driver()

    def tree(self, revision: str | None) -> Tree:
        """A revision's tree (None: the work tree), patched. May raise `Untestable`."""
        tree = self.source.work_tree() if revision is None else self.source.tree(revision)
        for patch in self._patches:
            tree = patch.apply(self.host, tree)
        return tree

    def probe(
        self,
        subject: str | Tree | None,
        cases: Sequence[Case],
        *,
        full: bool = False,
        attempt: int = 0,
        backend: str | None = None,
        converter_from: str | None = None,
    ) -> Probe:
        """Observe a tree, a resolved revision or (None) the work tree, on settled cases."""
        try:
            tree = subject if isinstance(subject, Tree) else self.tree(subject)
            if isinstance(self._prober, CommandProber):
                return self._prober.probe(self.builder(backend), tree, attempt)
            converter = self.tree(converter_from) if converter_from else tree
            return self._prober.probe(
                self.builder(backend), tree, cases, full or self.full, attempt, converter
            )
        except Untestable as failure:
            return Probe.failed(len(cases), Outcome.UNTESTABLE, str(failure), failure.log)

    def expected(self, cases: Sequence[Case]) -> list[Observation | None]:
        """What is known to be right: a case's own ids, else the reference's."""
        answers = self.judge.probe(cases).results if self.judge else [None] * len(cases)
        return [
            answer if case.ids is None else Observation(Outcome.OK, case.ids)
            for case, answer in zip(cases, answers, strict=True)
        ]

    def notes(self, probes: Iterable[Probe]) -> list[str]:
        """What a reader should know about these probes."""
        probes = list(probes)
        notes = [note for probe in probes for note in probe.notes]
        notes += [
            f"{patch.name} is cut off; its last hunk has less context"
            for patch in self._patches
            if patch.cut_off
        ]
        model = next((probe.model for probe in probes if probe.model), None)
        if self.judge and model and (warning := self.judge.mismatch(model.metadata())):
            notes.append(warning)
        return list(dict.fromkeys(notes))

    @property
    def versions(self) -> dict[str, str]:
        """Of the tools that results depend on."""
        versions = {"compiler": next(iter(self._builders.values())).toolchain.version}
        if self.convert or self.reference:
            versions["python packages"] = self.environment.versions
        return versions
