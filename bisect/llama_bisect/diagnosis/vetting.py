"""Keep of a report's line and requests what is harmless, or what the user agrees to."""

import logging
import os
import re
import shlex
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from llama_bisect.inputs import confinement
from llama_bisect.inputs.cases import CASE_LIMIT
from llama_bisect.inputs.files import read_text
from llama_bisect.inputs.program_line import MODEL_FLAGS, ProgramLine
from llama_bisect.inputs.requests import Request, parse_requests
from llama_bisect.inputs.shell_line import ASSIGNMENT
from llama_bisect.quoting import listed
from llama_build import InputError

logger = logging.getLogger(__name__)

Ask = Callable[[str, Sequence[str]], str]

_HUB_NAME = re.compile(r"\w[\w-]*/\w[\w.-]*(:[\w.-]+)?", re.ASCII)
_FILE_NAME = re.compile(r"\w[\w .+()-]*")
_PAGES = re.compile(
    r"(/v1)?/((chat/)?completions?|embeddings?|rerank(ing)?|messages(/count_tokens)?|responses"
    r"|infill|(de)?tokenize|apply-template|models|props|health)"
)
_NEEDLESS = (
    "--host",
    "--port",
    "-hff",
    "--hf-file",
    "-co",
    "--color",
    "--log-colors",
    *MODEL_FLAGS,
)
_CLOSED = re.compile(r"""'[^']*'|"(\\.|[^"\\])*"|\\.""", re.DOTALL)
_MOST_LISTED = 12


def _addresses(value: Any, key: str = "") -> Iterator[str]:
    """A server fetches the images and sounds that a request names."""
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _addresses(item, key if key.startswith("input_") else name)
    elif isinstance(value, list):
        for item in value:
            yield from _addresses(item, key)
    elif isinstance(value, str) and re.fullmatch(r".*url|data|input_(audio|video)", key):
        yield from [value] * bool(re.match(r"(?i)\s*(http|file:|\w+://)", value))


def may_be_had(model: str) -> bool:
    """Whether it is a file's name here, or may be a name on the hub."""
    is_on_the_hub = _HUB_NAME.fullmatch(model) and not model.endswith(".gguf")
    return bool(is_on_the_hub) or os.path.isfile(re.split(r"[/\\]", model)[-1])


class Vetting:
    """A file is looked for by its name alone, in the current folder."""

    def __init__(self, allowed: Collection[str], ask: Ask | None) -> None:
        self._allowed, self._ask = allowed, ask
        self.files: set[str] = set()
        """Those that were agreed to."""

    def _agree(self, name: str, deed: str) -> None:
        if name in self._allowed:
            return
        if not self._ask or self._ask(f"The report would {deed}. May it?", ("yes", "no")) != "yes":
            raise InputError(f"the report would {deed}: to agree, add --allow {shlex.quote(name)}")

    def _file(self, path: str, advice: str) -> str:
        name = re.split(r"[/\\]", path)[-1]
        if not _FILE_NAME.fullmatch(name) or not os.path.isfile(name):
            raise InputError(
                f"the report needs {name[:200]!r}, which is not in this folder: {advice}"
            )
        self._agree(name, f"read {os.path.abspath(name)}")
        self.files.add(name)
        return name

    def model(self, line: ProgramLine, named: str) -> str:
        """`named` is what the form's field gives, for a line whose file is not here."""
        if line.call.find("-hf", "-hfr", "--hf-repo"):
            named = line.model
        elif line.model and (not named or os.path.isfile(re.split(r"[/\\]", line.model)[-1])):
            return self._file(line.model, "name that model, or one like it, with --model")
        if not _HUB_NAME.fullmatch(named) or os.path.lexists(named):
            raise InputError("the report names no model that can be had: give --model")
        self._agree(named, f"fetch {named} from the Hugging Face hub")
        return named

    def line(self, line: ProgramLine) -> tuple[ProgramLine, dict[str, str]]:
        """The line is written anew from its words, without a model. Its variables come apart."""
        if line.call.name not in confinement.PROGRAMS:
            raise InputError(f"a report may not run {line.call.name}: give your own --line")
        if any('"' in _CLOSED.sub("", word.raw) for word in line.call.arguments):
            raise InputError(
                "the report's line has a quote that is not closed: give your own --line"
            )
        words, left_out = [line.call.name], []
        for option in line.call.options:
            flag, _, value = option.flag.raw.partition("=")
            flag, value = (
                flag.replace("_", "-"),
                value or (option.value.text if option.value else ""),
            )
            if flag in _NEEDLESS:
                continue
            if confinement.reads_a_file(flag):
                words += [flag, self._file(value, "put it there, or give your own --line")]
            elif confinement.is_harmless(flag, value):
                words += [flag, value] if value or option.value else [flag]
            else:
                left_out.append(flag[:100])
        in_front = [it.text for it in line.call.step.words if it.end < line.call.program[0].start]
        variables = {}
        for assignment in filter(None, map(ASSIGNMENT.match, in_front)):
            if confinement.is_a_harmless_variable(assignment[0]):
                variables[assignment[1]] = assignment[2]
            else:
                left_out.append(assignment[1][:100])
        if left_out:
            names = listed(left_out, _MOST_LISTED)
            logger.warning(
                "Left out, since a report may not set it; your own --line may: %s", names
            )
        return ProgramLine(shlex.join(words)), variables

    def requests(self, text: str) -> list[Request]:
        def read(path: str) -> str:
            return read_text(self._file(path, "put it there, or give --request"), CASE_LIMIT)

        requests = parse_requests(text, "the report", read)
        for request in requests:
            if not _PAGES.fullmatch(request.page) or (request.body and not request.fields):
                raise InputError(
                    f"a report may not ask for {request.page}: give your own --request"
                )
            if address := next(_addresses(request.fields), None):
                raise InputError(
                    f"the report's request would fetch {address[:200]}: give your own --request"
                )
        return [Request.of(it.page, it.fields) if it.body else it for it in requests]
