"""A Hugging Face tokenizer as the judge of what is right."""

import contextlib
import json
import pickle
import re
import subprocess
import threading
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from llama_bisect.aspects import DECODED, IDS, PIECES, PROMPT, Key
from llama_bisect.inputs.cases import Case, Kind
from llama_bisect.inputs.chat import without_dates
from llama_bisect.inputs.gguf_metadata import Metadata
from llama_bisect.observations import Observation, Outcome, Probe
from llama_bisect.quoting import counted
from llama_build import Host, HostError, InputError
from llama_build.convert import launcher
from llama_build.convert.converter import launch
from llama_build.convert.environment import Environment
from llama_build.convert.folders import ModelFolder
from llama_build.errors import blame_host, first_error

OWN_ANSWER: Key[Observation] = Key("own answer")
"""What the model's own file gives, if transformers gives something else."""


def _bare(token: str) -> str:
    return re.sub("^(##|\u2581)", "", token)  # converters move WordPiece's mark


def _tokens(ids: list[int], pieces: list[bytes]) -> dict[Key[Any], Any]:
    """Only the ids are an aspect: decoders differ by design."""
    return {IDS: tuple(ids), Key(PIECES.name): tuple(pieces)}


def _observation(answer: Any) -> Observation:
    if isinstance(answer, str):
        return Observation(Outcome.UNSUPPORTED, detail=answer)
    ids, pieces, decoded, others = answer
    values, doubts = {**_tokens(ids, pieces), Key(DECODED.name): decoded}, []
    for name, its, _ in others:
        if its != ids:
            doubts.append(f"{name} gives {counted(len(its), 'token')}: {str(its)[:200]}")
    if others and others[0][1] != ids:
        name, its, its_pieces = others[0]
        detail = f"by {name}; transformers gives {str(ids)[:200]}"
        values[OWN_ANSWER] = Observation(Outcome.OK, _tokens(its, its_pieces), detail=detail)
    return Observation(Outcome.OK, values, detail=f"but {', and '.join(doubts)}" if doubts else "")


class Reference:
    """Runs in one child process, which is replaced if a call to it is cut short."""

    def __init__(
        self, host: Host, environment: Environment, folder: ModelFolder, template: str = ""
    ) -> None:
        """`template` replaces the folder's chat template."""
        self._host, self.folder, self._template = host, folder, template
        auto_map = folder.read_json("tokenizer_config.json").get("auto_map") or ()
        if not folder.trusted and (isinstance(auto_map, list) or "AutoTokenizer" in auto_map):
            raise folder.refusal()
        self._environment = environment
        self._scratch = host.cache.scratch()
        self._log = self._scratch / "log"
        self._lock = threading.Lock()
        self._start()
        self._in_step = True
        """Every request so far has had its reply read, so the next reply is to the next request."""

    def _start(self) -> None:
        command = launch(self._environment, self.folder, Path(__file__).with_name("worker.py"))
        with self._log.open("wb") as log:
            self._worker = self._host.runner.start(
                [*command, self.folder.path],
                self._environment.variables(self._scratch),
                cwd=self._scratch,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
            )
        self._size, self._sample = self._receive(InputError)

    def _ask(self, method: str, questions: Sequence[tuple[object, ...]]) -> Any:
        """The worker's answer to each question, or a string that says why there is none."""
        with self._lock:
            if not self._in_step:
                self.close()
                self._start()
            self._in_step = False
            assert self._worker.stdin
            with contextlib.suppress(BrokenPipeError):  # the reply will say why
                pickle.dump((method, questions), self._worker.stdin, 4)
                self._worker.stdin.flush()
            reply = self._receive(HostError)
            self._in_step = True
            return reply

    def _receive(self, failure: type[Exception]) -> Any:
        assert self._worker.stdout
        try:
            return pickle.load(self._worker.stdout)
        except (EOFError, pickle.UnpicklingError):
            status, log = self._worker.wait(), self._log.read_text(errors="replace")
        if status == launcher.NEEDS_TRUST:
            raise self.folder.refusal()
        blame_host("the reference", status, log)
        exceptions = re.findall(r"^\w+(?:Error|Exception).*", log, re.MULTILINE)
        cause = first_error(exceptions[-1] if exceptions else log)
        raise failure(f"the tokenizer of {self.folder.name} failed: {cause}")

    def probe(self, cases: Sequence[Case]) -> Probe:
        texts = [case for case in cases if case.kind == Kind.TEXT]
        questions = [(case.text, case.add_special, case.parse_special) for case in texts]
        seen = dict(zip(texts, map(_observation, self._ask("observe", questions)), strict=True))
        seen |= {case: self._render(case) for case in cases if case.kind == Kind.CHAT}
        unsupported = _observation("the text is not UTF-8")
        return Probe(tuple(seen.get(case, unsupported) for case in cases))

    def _render(self, case: Case) -> Observation:
        """transformers adds no special token to what a template writes."""
        [reply] = self._ask("render", [(json.loads(case.text), self._template or None)])
        if isinstance(reply, str):
            return _observation(reply)
        prompt = without_dates(reply.decode(), case.text.decode()).encode()
        [seen] = map(_observation, self._ask("observe", [(prompt, False, True)]))
        values = {key: value for key, value in seen.values.items() if key != DECODED}
        return replace(seen, values={**values, Key(PROMPT.name): prompt})

    @property
    def stop_ids(self) -> set[int]:
        """The tokens with which transformers ends a generation."""
        config = self.folder.read_json("generation_config.json")
        if not config and self.folder.architecture.endswith(("ForCausalLM", "LMHeadModel")):
            config = self.folder.read_json("config.json")
        given = config.get("eos_token_id")
        ids = given if isinstance(given, list) else [given]
        return {token for token in ids if type(token) is int and token >= 0}

    def mismatch(self, metadata: Metadata) -> str | None:
        """A warning if the model plainly has another vocabulary. Padding and renames pass."""
        if not (tokens := metadata.get("tokenizer.ggml.tokens")):
            return None
        same = sum(
            token < len(tokens) and _bare(tokens[token].decode(errors="replace")) == _bare(text)
            for token, text in self._sample.items()
        )
        if 2 * same > len(self._sample):
            return None
        return (
            f"the reference and the model have different vocabularies ({self._size} and"
            f" {len(tokens)} tokens; {same} of {len(self._sample)} sampled ids agree)"
        )

    def close(self) -> None:
        self._host.runner.reap(self._worker)
