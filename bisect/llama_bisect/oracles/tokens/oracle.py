"""The ids, the pieces and the decoded text that a revision makes of each case."""

import os
import re
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from llama_bisect.facts import differences, stated_by_all
from llama_bisect.inputs.cases import VOCABULARY, Case, Kind, require_cases
from llama_bisect.inputs.chat import Request
from llama_bisect.jobs import Job, Needs
from llama_bisect.observations import Observation, Probe
from llama_bisect.oracles.arguments import INLINE, case_options
from llama_bisect.oracles.base import (
    ROUNDS_AGAINST_LUCK,
    Aspect,
    Observe,
    Oracle,
    Paths,
    Repeats,
    Sides,
)
from llama_bisect.oracles.tokens import aspects
from llama_bisect.oracles.tokens.corpus import EVERYDAY, corpus_for
from llama_bisect.oracles.tokens.library import LibraryProber
from llama_bisect.quoting import counted
from llama_bisect.reports import tokens as view
from llama_bisect.reports.document import Block
from llama_bisect.results import Change
from llama_build import Build, InputError, upstream
from llama_build.convert.converter import CONVERTER_FILES
from llama_build.native.options import SHORTCUTS
from llama_build.sources import History
from llama_build.system.shells import users_shell

# Optimising the tokenizer's two units costs 10 s, and saves 0.7 (BPE) to 3.5 (SPM) s a megabyte.
_OPTIMISE_FROM = 4_000_000
# Ids that vary mostly do so from call to call, so a short text is repeated within each process.
_ROUNDS, _COPIES, _SHORT = 2, 8, 10_000


class TokenOracle(Oracle):
    name = "tokens"
    aspect = aspects.BY_IDS
    can_be_audited = True
    _has_rendered_a_chat = False

    def chat_case(self, request: Request) -> Case:
        self._has_rendered_a_chat = True
        return super().chat_case(request)

    def check_cases(self, cases: Sequence[Case]) -> None:
        if any(case.kind == Kind.CHAT for case in require_cases(cases)):
            raise InputError("that case was made for --watch template")

    def corpus(self, jobs: Sequence[Job], seed: int) -> list[tuple[Case, float]]:
        return [*corpus_for(self.resources, jobs, seed), (VOCABULARY, EVERYDAY)]

    def prepare(self, ends: Sequence[str] = ()) -> None:
        self.resources.reopen_model()
        _ = self.resources.reference  # starts it

    def needs(self, job: Job) -> Needs:
        model, notes = self.resources.model_for(job)
        architecture = self.settings.overrides.get("general.architecture", model.architecture)
        is_large = sum(len(case.text) for case in job.cases) >= _OPTIMISE_FROM
        return Needs(architecture=str(architecture), optimise=is_large, model=model, notes=notes)

    def observe(self, build: Build, job: Job, needs: Needs) -> Probe:
        assert needs.model
        settings = self.settings
        prober = LibraryProber(
            self.resources.host, dict(settings.overrides), settings.timeout, job.metric
        )
        work = partial(prober.probe, build, needs.model, job.cases, job.attempt)
        probe = self.resources.provider.run_beside(build, work)
        return replace(probe, notes=(*probe.notes, *needs.notes))

    @property
    def paths(self) -> Paths:
        likely, grafted = [upstream.TOKENIZER], [upstream.TOKENIZER_UNITS]
        if self.settings.convert:
            likely.append(upstream.CONVERTER)
            grafted.append(CONVERTER_FILES)
        return Paths(likely, [upstream.LIBRARY], grafted)

    def other_suspects(self, history: History) -> set[str]:
        """The commits to a file that is not the tokenizer's, while its table was in there."""

        def lacks_the_table(revision: str) -> bool:
            tree = self.resources.source.tree(revision).only(upstream.TABLE_HOST.__eq__)
            return not any(upstream.TABLE_MARK in text for _, text in tree.read(tree.files))

        edits = [name for name, paths in history.touched.items() if upstream.TABLE_HOST in paths]
        if not edits or lacks_the_table(edits[0]):
            return set()
        # The file has had the table since it was made, and lost it once.
        return set(edits[: bisect_left(edits, True, key=lacks_the_table)])

    @classmethod
    def aspect_among(cls, sides: Iterable[Observation]) -> Aspect:
        names = stated_by_all(seen.facts for seen in sides)
        return aspects.by_ids_and_facts(names) if names else cls.aspect

    def finer_aspect(self, good: Probe, bad: Probe, index: int) -> Aspect | None:
        return aspects.by_text(good, bad, index)

    def repeats(self, case: Case | None, sides: Sequence[Observation]) -> Repeats:
        if any(seen.broke for seen in sides):  # which can hang on memory layout, or on the load
            return Repeats(ROUNDS_AGAINST_LUCK)
        return Repeats(_ROUNDS, _COPIES if case and 0 < len(case.text) <= _SHORT else 1)

    def scope(self, cases: int, closely: bool) -> str:
        inputs, unwatched = counted(cases, "input"), "chat templates, generated text and speed"
        if closely:
            return (
                f"watched: the tokens of {inputs}, and the vocabulary as far as both eras state it;"
                f" not watched: other inputs, {unwatched}"
            )
        return (
            f"watched: the ids of {inputs}; not watched: other inputs, what --watch vocab compares,"
            f" {unwatched}"
        )

    def remarks_on_a_metric(self) -> list[str]:
        return [
            "only tokenizing was measured; for generation, try --metric bench or --watch output"
        ]

    def advice(self, good: Probe) -> list[str]:
        """Other symptoms first, and then other ways to a fault in the tokens."""
        ideas = [
            "for a prompt that is rendered wrongly, try --watch template --chat request.json",
            "for wrong generated text, try --watch output and a model with weights; add --backend"
            " if it is wrong only on a GPU",
            'for a slowdown, try --metric bench --exec "llama-bench -m MODEL -r 1"',
            "for a crash, try --crashes --exec COMMAND",
        ]
        if self._has_rendered_a_chat:
            ideas[0] = (
                "try --watch template: here every revision got one rendering of --chat, and there"
                " each makes its own"
            )
        if self.settings.model and self.resources.provider.has_sources:
            ideas.append("for a fault in the converter, try --convert with the Hugging Face model")
        if not self.settings.reference:
            ideas.append("for a fault that was always there, try --reference")
        if good.level in SHORTCUTS:
            ideas.append("for a fault that needs the optimiser, try --full")
        return [*ideas, "for a change that was undone, try the timeline command"]

    def second_opinion(self, observe: Observe) -> list[str]:
        good, bad = observe(VOCABULARY)
        if not (lines := differences(good.facts, bad.facts)):
            return []
        return [
            f"they do differ in the vocabulary, which --watch vocab bisects: {'; '.join(lines)}"
        ]

    def upstream_command(self, case: Case) -> str:
        if case.kind != Kind.TEXT or len(case.text) > INLINE or self.settings.overrides:
            return ""
        model = self.resources.model_name
        if model.startswith("vocab:"):
            model = f"models/ggml-vocab-{model.removeprefix('vocab:')}.gguf"
        elif not os.path.isfile(model):
            model = "MODEL.gguf"
        words = ["llama-tokenize", "-m", model, "--ids", "--log-disable"]
        if not case.add_special:
            words.append("--no-bos")
        if not case.parse_special:
            words.append("--no-parse-special")
        # Its own escapes keep every byte, through any shell, editor and web page.
        text = re.sub(rb"[^ -~]|\\", lambda byte: b"\\x%02x" % byte[0][0], case.text)
        return users_shell().command([*words, "-p", text.decode()])

    def options(self, case: Case) -> list[str]:
        return case_options(case)

    @staticmethod
    def show(case: Case, sides: Sides) -> Iterator[Block]:
        if case.kind == Kind.VOCABULARY:
            return view.vocabularies(sides)
        return view.aligned(case, sides)

    @classmethod
    def show_in_issue(cls, change: Change, place: str) -> Iterator[Block]:
        if change.case.kind == Kind.VOCABULARY:
            return super().show_in_issue(change, place)
        return view.as_tables(change, place)
