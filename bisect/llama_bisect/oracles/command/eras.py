"""Adjust a line's flags to what one build's programs take, as their own `--help` tells it."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence

from llama_bisect.inputs.shell_line import Call, Edit, Option, calls_in, edited, steps_of

Flags = Mapping[str, str]
"""Each flag that a program takes, with what its help shows for the value, if it has one."""
Ask = Callable[[Call], Flags]

SEED, REFUSED = "1", "does not take it"
_HELP_LINE = re.compile(
    r"^ {0,4}(?P<flags>--?[A-Za-z][\w-]*(?:, +--?[A-Za-z][\w-]*)*)(?: (?P<value>\S+))?(?P<rest>.*)",
    re.MULTILINE,
)
_RANDOM_SEED = re.compile(r'("seed":\s*)-1\b')
_SPELLINGS = {
    "--flash-attn": "-fa",
    "--no-conversation": "-no-cnv",
    "-lm": "--load-mode",
    "-fit": "--fit",
    "-cram": "--cache-ram",
    "-kvu": "--kv-unified",
    "-rea": "--reasoning",
    "--draft": "--draft-max",
    "--draft-n": "--draft-max",
    "--draft-n-min": "--draft-min",
}
# The forms in a row mean the same, and the first that a program takes is used. `*` is any value.
# An empty form says that programs without the flag always behaved so, or that it changes nothing
# that is compared. No other flag is ever left out: its arrival would pass for the culprit.
_FORMS = (
    ("-fa on", "-fa 1", "-fa"),
    ("-fa off", "-fa 0", ""),
    ("-fa auto", ""),
    ("--no-mmap --mlock", "--load-mode mlock"),
    ("--no-mmap", "--load-mode none"),
    ("--mlock", "--load-mode mmap+mlock"),
    ("--mmap", "--load-mode mmap", ""),
    ("--direct-io", "--load-mode dio"),
    ("--reasoning off", "--reasoning-budget 0"),
    ("--spec-draft-n-max *", "--draft-max *", "--draft *"),
    ("--spec-draft-n-min *", "--draft-min *"),
    ("--spec-draft-p-min *", "--draft-p-min *"),
    ("--spec-draft-model *", "--model-draft *"),
    ("--spec-draft-ngl *", "--gpu-layers-draft *"),
    ("--ctx-checkpoints *", "--swa-checkpoints *"),
    ("--no-ui", "--no-webui", ""),
    *((form, "") for form in ("-no-cnv", "--no-jinja", "--context-shift", "--kv-unified")),
    *((form, "") for form in ("--fit off", "--cache-ram 0", "--load-mode auto", "--no-warmup")),
    *((form, "") for form in ("--log-prefix", "--log-timestamps", "--no-perf", "--offline")),
)
_SAMPLING = (
    *("llama-cli", "llama-completion", "llama-server", "llama-mtmd-cli", "llama-batched"),
    *("llama-parallel", "llama-speculative", "llama-speculative-simple", "llama-lookup"),
    *("llama-lookahead", "llama-passkey", "llama-diffusion-cli", "llama-save-load-state"),
)


def flags_in(help_text: str) -> dict[str, str]:
    """A flag that is listed only to say that it was removed is not among them."""
    return {
        flag.strip(): line["value"] or ""
        for line in _HELP_LINE.finditer(help_text)
        for flag in line["flags"].split(",")
        if "has been removed" not in line["rest"]
    }


def _parts(form: str) -> list[tuple[str, str]]:
    return re.findall(r"(-\S+)(?: ([^-\s]\S*))?", form)


def _takes(flags: Flags, form: str) -> bool:
    for flag, value in _parts(form):
        if flag not in flags or bool(value) != bool(flags[flag]):
            return False
        choices = re.findall(r"[\w+]+", flags[flag]) if "|" in flags[flag] else ["*", value]
        if value not in choices:
            return False
    return True


def _written_as(form: str, options: Sequence[Option]) -> list[Option]:
    """The options that together are this form, or none."""
    found = []
    for flag, value in _parts(form):
        for option in options:
            given = option.value.text if option.value else ""
            is_that_flag = _SPELLINGS.get(option.flag.raw, option.flag.raw) == flag
            if is_that_flag and (given == value or (given and value == "*")):
                found.append(option)
                break
        else:
            return []
    return found


def _other_forms(call: Call, ask: Ask) -> Iterator[tuple[list[Edit], str]]:
    options = call.options
    for row in _FORMS:
        for form in row:
            if not (found := _written_as(form, options)):
                continue
            options, flags = [it for it in options if it not in found], ask(call)
            meant = next((other for other in row if _takes(flags, other)), None)
            if flags and meant is not None and not _takes(flags, form):
                first, *others = found
                meant = meant.replace("*", first.value.raw if first.value else "")
                written = " ".join(option.raw for option in found)
                change = f"becomes {meant}" if meant else "is left out"
                edits = [(*first.span, meant), *((*it.span, "") for it in others)]
                yield edits, f"{written} {change} where {call.name} {REFUSED}"


def _seed(call: Call, ask: Ask) -> Iterator[tuple[list[Edit], str]]:
    is_greedy = re.fullmatch(r"0+\.?0*", call.value("--temp")) and call.name != "llama-server"
    if call.name not in _SAMPLING or is_greedy:
        return
    note = f"{call.name} gets --seed {SEED}, so that it samples alike each time"
    if seed := call.find("-s", "--seed"):
        if call.value("-s", "--seed") == "-1":
            yield [(*seed.span, f"--seed {SEED}")], note
    elif "--seed" in ask(call):
        yield [call.adding(f"--seed {SEED}")], note


def with_a_seed(request: str) -> str:
    return _RANDOM_SEED.sub(rf"\g<1>{SEED}", request)


def adjusted(
    line: str, ask: Ask, pins_the_seed: bool, chats: bool, as_written: bool = False
) -> tuple[str, list[str]]:
    """The line for one build, and a note on each change. `chats` says what its `llama-cli` does."""
    changes: list[tuple[list[Edit], str]] = []
    for call in calls_in(line):
        if pins_the_seed:
            changes += _seed(call, ask)
        if as_written:
            continue
        changes += _other_forms(call, ask)
        never_ends = chats and call.name == "llama-cli" and not call.find("-st", "--single-turn")
        if never_ends and "-st" in ask(call):
            changes.append(([call.adding("-st")], "llama-cli gets -st, to end after one turn"))
    for step in steps_of(line) if pins_the_seed else ():
        for word in step.words if step.name == "curl" else ():
            if (body := with_a_seed(word.raw)) != word.raw:
                changes.append(
                    ([(word.start, word.end, body)], f"the request's seed becomes {SEED}")
                )
    edits = (edit for its, _ in changes for edit in its)
    return edited(line, edits), [note for _, note in changes]
