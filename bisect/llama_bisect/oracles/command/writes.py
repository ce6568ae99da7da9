"""Tell from a line's words which files it writes, as far as they show that."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise

from llama_bisect.inputs.shell_line import ASSIGNMENT, VARIABLE, Step, Word, call_of, name_of

_WRITTEN = re.compile(
    r"-o|-lcd|--(output(-file)?|prompt-cache|slot-save-path|log-file|logdir|lookup-cache-dynamic"
    r"|save-all-logits|kl-divergence-base|\w+-output-dir)"
)
_CURL_WRITES = re.compile(r"-[A-Za-z]*[oDc]|--(output(-dir)?|dump-header|trace(-ascii)?)")
_CHANGE_ALL = (
    *("cd", "rm", "mv", "mkdir", "touch", "tee", "truncate"),
    *("del", "erase", "move", "md", "rd", "remove-item", "move-item"),
)
_SHOW_WHAT_THEY_WRITE = (
    *(*_CHANGE_ALL, "cp", "curl", "jq", "grep", "head", "tail", "cat", "wc", "ls", "diff"),
    *("echo", "printf", "sleep", "true", "exit", "export", "done", ""),
)
_PROMPTS = ("-p", "--prompt", "-sys", "--system-prompt")
_CONVERT = ("llama-quantize", "llama-gguf-split")
_VARIABLE = re.compile(rf"{VARIABLE.pattern}|\$\{{(?P<operand>\w+)[^}}]*\}}|\$\([^()]*\)|`[^`]*`")
_SWITCH_OF_CMD = re.compile(r"/[A-Za-z]")
_MOST_VALUES = 100  # of one word, in loops


def possible_paths(step: Step) -> list[Word]:
    """A prompt is none, whatever it looks like."""
    call = call_of(step)
    prompts = [it.value for it in (call.options if call else ()) if it.flag.raw in _PROMPTS]
    words = [it for it in step.words if it not in prompts and not ASSIGNMENT.match(it.raw)]
    return words + [file for _, file in step.redirections if file]


def written_by(step: Step) -> Iterator[Word]:
    yield from (file for operator, file in step.redirections if file and ">" in operator.raw)
    words, call = step.from_the_program[1:], call_of(step)
    if step.name.lower() in _CHANGE_ALL:
        files = (word for word in words if not word.raw.startswith("-"))
        yield from (it for it in files if os.name != "nt" or not _SWITCH_OF_CMD.fullmatch(it.raw))
    elif step.name.lower() in ("cp", "ln", "copy", "copy-item"):
        yield from words[-1:]
    elif step.name == "curl":
        yield from (value for flag, value in pairwise(words) if _CURL_WRITES.fullmatch(flag.raw))
    elif call and "bench" not in call.name:  # whose -o names a format
        yield from (value for flag, value in pairwise(words) if _WRITTEN.fullmatch(flag.raw))


def converted_by(step: Step) -> list[Word]:
    """The model that a program reads and then those that it writes, by default beside the first."""
    call = call_of(step)
    if not call or call.name not in _CONVERT:
        return []
    matrix = call.value("--imatrix")
    files = [it for it in call.arguments if re.search(r"\.gguf$|[/\\]", it.text)]
    return [word for word in files if word.text != matrix and "=" not in word.text]


def values_of(text: str, variables: Mapping[str, Sequence[str]]) -> list[str]:
    """What a word may stand for. What is not known before the run becomes a wildcard."""
    if not (found := _VARIABLE.search(text)):
        return [os.path.expanduser(text)]
    name = found["operand"] or (name_of(found[0]) if found.lastgroup else "")
    values = variables.get(name) or variables.get(name.upper() if os.name == "nt" else name, ["*"])
    rests = values_of("." + text[found.end() :], variables)
    every = [text[: found.start()] + value + rest[1:] for value in values for rest in rests]
    return [value for value in every if not value.startswith("*")][:_MOST_VALUES]


def note_variables(step: Step, variables: dict[str, list[str]]) -> None:
    words = [word.text for word in step.from_the_program]
    if words[:1] == ["for"] and words[2:3] == ["in"]:
        values = (re.sub(r"\{.*\}", "*", word) for word in words[3:])
        variables[words[1]] = [it for word in values for it in values_of(word, variables) or ["*"]]
    for assignment in filter(None, (ASSIGNMENT.match(word.text) for word in step.words)):
        variables[assignment[1]] = values_of(assignment[2], variables) or ["*"]


def may_write_unseen(step: Step) -> bool:
    return not call_of(step) and step.name not in _SHOW_WHAT_THEY_WRITE
