"""The ids, pieces and decoded text that a revision makes of a text, and its vocabulary's facts."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from llama_bisect.inputs.cases import VOCABULARY, Case, Kind
from llama_bisect.observations import Job, Needs, Observation, Probe
from llama_bisect.oracles.base import INLINE, Description, Oracle, case_options
from llama_bisect.oracles.probing import recall_or_run
from llama_bisect.oracles.tokens import running
from llama_bisect.oracles.tokens.corpus import EVERYDAY, corpus_for
from llama_build import Build, InputError, upstream
from llama_build.convert.converter import CONVERTER_FILES
from llama_build.system.shells import users_shell

# Optimising the tokenizer's two units costs 10 s, and saves 0.7 (BPE) to 3.5 (SPM) s a megabyte.
_OPTIMISE_FROM = 4_000_000


class TokenOracle(Oracle):
    cases_are_cheap = True

    def cases(self, given: Sequence[Case]) -> list[Case]:
        return [self.resources.rendered(case) for case in given]

    def corpus(self, jobs: Sequence[Job], seed: int) -> list[tuple[Case, float]]:
        return [*corpus_for(self.resources, jobs, seed), (VOCABULARY, EVERYDAY)]

    def needs(self, job: Job) -> Needs:
        model, notes = self.resources.model_for(job)
        architecture = self.settings.overrides.get("general.architecture", model.architecture)
        is_large = sum(len(case.text) for case in job.cases) >= _OPTIMISE_FROM
        return Needs(model=model, architecture=str(architecture), optimise=is_large, notes=notes)

    def observe(self, build: Build, job: Job, needs: Needs) -> Probe:
        assert needs.model
        resources, settings = self.resources, self.settings
        request = running.Request(
            needs.model, job.cases, dict(settings.overrides), settings.timeout, self.metric
        )
        work = partial(running.run, resources.host, build, request)
        run = partial(resources.provider.run_beside, build, work)
        records, is_recalled = recall_or_run(resources, build, request.key, run, job.is_repeat)
        probe = running.interpret(records, job.cases, build.level, self.metric)
        return replace(probe, recalled=range(len(job.cases)) if is_recalled else ())

    def describe(self, reached: frozenset[str] | None) -> Description:
        converts = bool(self.settings.convert)
        grafted = upstream.any_of(upstream.TOKENIZER_UNITS, *[CONVERTER_FILES] * converts)
        return Description(
            topic="how texts are tokenized",
            watched="tokenizing alone" if self.metric else "the ids, pieces and decoded text",
            unwatched=["other inputs", "stop tokens", "chat templates", "generated text"],
            advice="for wrong generated text, try --watch output and a model with weights; for a"
            " chat that is rendered wrongly, --watch template --chat request.json",
            likely=[upstream.TOKENIZER, *[upstream.CONVERTER] * converts],
            related=[upstream.LIBRARY],
            grafted=[grafted],
            nearby=VOCABULARY,
        )

    def reproduce(self, case: Case, seen: Observation) -> tuple[list[str], str]:
        if case.kind != Kind.TEXT:
            return [], ""
        if len(case.text) > INLINE or self.settings.overrides:
            return case_options(case), ""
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
        return case_options(case), users_shell().command([*words, "-p", text.decode()])


class VocabularyOracle(TokenOracle):
    """The token oracle with one case, which is the vocabulary."""

    takes_texts = False

    def cases(self, given: Sequence[Case]) -> list[Case]:
        if self.metric:
            raise InputError("--watch vocab has nothing to measure")
        return [VOCABULARY]

    def corpus(self, jobs: Sequence[Job], seed: int) -> list[tuple[Case, float]]:
        return [(VOCABULARY, 1)]

    def describe(self, reached: frozenset[str] | None) -> Description:
        return replace(
            super().describe(reached),
            topic="stop tokens",
            watched="stop tokens, special ids, attributes, adding BOS and EOS, and every piece, as"
            " far as both eras state them",
            unwatched=["how texts are tokenized", "chat templates", "generated text"],
            advice="for a chat that is rendered wrongly, try --watch template --chat request.json",
            runs=1,
            nearby=None,
        )
