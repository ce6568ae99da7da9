"""Take what bears on a prompt from the line of a user's server."""

import re
from dataclasses import dataclass

from llama_bisect.inputs.pasted_line import for_this_shell, settings_before
from llama_bisect.inputs.shell_line import calls_in
from llama_build import InputError

_FOR_THE_PROMPT = re.compile(r"-rea|--.*(jinja|chat|reason|think|prefill|override-kv).*")
_MODEL, _TEMPLATE = ("-m", "--model", "-hf", "-hfr", "--hf-repo"), "--chat-template-file"


@dataclass(frozen=True)
class ServerFlags:
    model: str = ""
    template_file: str = ""
    for_the_prompt: str = ""
    """These are passed on as they were written."""
    names_a_template: bool = False
    others: tuple[str, ...] = ()
    variables: str = ""
    """What stands before the program to set some."""

    @classmethod
    def parse(cls, line: str | None) -> "ServerFlags":
        """The line can also be the flags alone."""
        if not line:
            return cls()
        line = for_this_shell("llama-server " * line.startswith("-") + line)
        if not (call := next((it for it in calls_in(line) if it.name == "llama-server"), None)):
            raise InputError("with --watch template, --serve takes llama-server's line or flags")
        options = [it for it in call.options if it.flag.raw not in (*_MODEL, _TEMPLATE)]
        kept = [it for it in options if _FOR_THE_PROMPT.fullmatch(it.flag.raw)]
        in_front = line[call.step.words[0].start : call.step.from_the_program[0].start]
        return cls(
            call.value(*_MODEL),
            call.value(_TEMPLATE),
            " ".join(option.raw for option in kept),
            bool(call.find("--chat-template")),
            tuple(option.flag.raw for option in options if option not in kept),
            settings_before(line, call) + in_front,
        )
