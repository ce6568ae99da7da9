"""A line that runs one of llama.cpp's programs, and what its flags say about its work."""

import contextlib
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from llama_bisect.inputs.cases import Case, process_escapes, read_prompt
from llama_bisect.inputs.flags import by_the_headers_names, parse_params
from llama_bisect.inputs.pasted_line import only_sets_variables, with_own_programs
from llama_bisect.inputs.settings import Value, parse_pairs, parse_value
from llama_bisect.inputs.shell_line import (
    ASSIGNMENT,
    VARIABLE,
    Call,
    Option,
    calls_in,
    edited,
    steps_of,
)
from llama_build import InputError, upstream

MODEL_FLAGS = ("-m", "--model", "-hf", "-hfr", "--hf-repo", "-mu", "--model-url")
SAMPLING = re.compile(
    r"-[slj]|-jf|-bs|--(seed|samplers|sampl(er|ing)-seq|ignore-eos|temp(erature)?|top-[kp]|min-p"
    r"|top-n-?sigma|typical(-p)?|(xtc|dry|dynatemp|adaptive|repeat)-[a-z-]+|mirostat(-lr|-ent)?"
    r"|(presence|frequency)-penalty|logit-bias|grammar(-file)?|json-schema(-file)?|backend-sampling)"
)
_OF_THE_ADDRESS = re.compile(r"--(api-key(-file)?|api-prefix|ssl-\w+-file)")
_NOT_FOR_THE_LIBRARY = re.compile(r"LLAMA_ARG_.*|.*(?i:PATH)|LD_.*|DYLD_.*")
_SETTING = re.compile(r"(?:(?i:set|export) +\"?|\$[Ee]nv:)?(\w+) *= *[\"']?(.*?)[\"']?")


@dataclass(frozen=True)
class ProgramLine:
    text: str
    """For a server, it ends with the last flag."""
    rest: str = ""
    """What follows a server's line, such as its requests."""

    @classmethod
    def parse(cls, line: str) -> "ProgramLine":
        """The line can also be a server's flags alone."""
        line = with_own_programs("llama-server " * line.lstrip().startswith("-") + line).strip()
        if not (calls := calls_in(line)):
            raise InputError(
                f"{line[:200]!r} is no file, and runs none of llama.cpp's programs: give a line"
                " such as 'llama-server -m model.gguf', or for a script use run --exec"
            )
        if calls[0].name != "llama-server":
            return cls(line)
        end = calls[0].step.words[-1].end
        return cls(line[:end], line[end:].strip())

    @cached_property
    def call(self) -> Call:
        return calls_in(self.text)[0]

    @property
    def is_a_server(self) -> bool:
        return self.call.name == "llama-server"

    @property
    def limits_its_reply(self) -> bool:
        return self.call.value("-n", "--predict", "--n-predict").isdecimal()

    @property
    def takes_its_model_by_place(self) -> bool:
        return self.call.name in upstream.NAMING_THEIR_FILES

    @property
    def model(self) -> str:
        """As `--model` takes it."""
        name, file = self.call.value(*MODEL_FLAGS), self.call.value("-hff", "--hf-file")
        return f"{name}:{file.removesuffix('.gguf')}" if name and file else name

    @property
    def twice(self) -> str:
        """A line that runs the program again, so that it meets what its first run has saved."""
        step = self.call.step
        parts = [*step.words, *(word for pair in step.redirections for word in pair if word)]
        start, end = min(it.start for it in parts), max(it.end for it in parts)
        return edited(self.text, [(end, end, f" && {self.text[start:end]}")])

    def without(self, is_unwanted: Callable[[str], object]) -> "ProgramLine":
        options = [it for it in self.call.options if is_unwanted(it.flag.raw)]
        return ProgramLine(edited(self.text, map(self.call.removing, options)), self.rest)

    def adding(self, words: str) -> "ProgramLine":
        return ProgramLine(edited(self.text, [self.call.adding(words)]), self.rest)

    def without_the_model(self) -> "ProgramLine":
        return self.without(lambda flag: flag in (*MODEL_FLAGS, "-hff", "--hf-file"))

    def open_to_all(self) -> "ProgramLine":
        """Without what would keep our own requests from the server."""
        return self.without(_OF_THE_ADDRESS.fullmatch)

    def options(self, pattern: re.Pattern[str]) -> Sequence[Option]:
        return [option for option in self.call.options if pattern.fullmatch(option.flag.raw)]

    @property
    def variables(self) -> dict[str, str]:
        """Those that it sets for the library."""
        steps = [step.words for step in steps_of(self.text) if only_sets_variables(step)]
        settings = [self.text[words[0].start : words[-1].end] for words in steps if words]
        settings += [
            word.text
            for word in self.call.step.words
            if ASSIGNMENT.match(word.raw) and word.end < self.call.program[0].start
        ]
        pairs = [found.groups() for found in map(_SETTING.fullmatch, settings) if found]
        known = ((name, it) for name, it in pairs if "$" not in it and not VARIABLE.search(it))
        return {name: it for name, it in known if not _NOT_FOR_THE_LIBRARY.fullmatch(name)}

    @property
    def params(self) -> dict[str, Value]:
        """Those of the model and its context that its flags set."""
        pairs: list[tuple[str, Value]] = []
        for option in self.call.options:
            with contextlib.suppress(InputError):  # most flags are the program's own
                pairs += parse_params([option.raw]).items()
        is_ours = {
            "n_predict",
            *(name for name, it in pairs if "threads" in name and it in (0, -1)),
        }
        return by_the_headers_names(pair for pair in pairs if pair[0] not in is_ours)

    @property
    def overrides(self) -> dict[str, Value]:
        given = (it.value.text for it in self.options(re.compile("--override-kv")) if it.value)
        pairs = parse_pairs(pair for text in given for pair in re.split(r",(?=[\w.]+=)", text))
        return {key: parse_value(text) for key, text in pairs.items()}

    @property
    def prompt(self) -> bytes:
        """That of a program which takes one."""
        case = Case(self.call.value("-p", "--prompt").encode(errors="surrogateescape"))
        if file := self.call.value("-f", "--file"):
            case = Case(read_prompt(os.path.expanduser(file)).text.removesuffix(b"\n"))
        return (case if self.call.find("--no-escape") else process_escapes(case)).text
