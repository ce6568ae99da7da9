"""The options, in the sections and the order of `--help`. Nothing heavy may be imported here."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click

from llama_bisect.oracles import WATCHABLE, WORKLOADS

# Each option's usage and its help. One whose usage ends in "..." can be repeated, and one that
# has neither a value here nor a type in `_SETTINGS` is a flag.
SECTIONS = {
    "Revisions": {
        "--good REV": "A revision that is right. Without it, --expect, --reference or --exit-code"
        " finds one.",
        "--bad REV": "A revision that is wrong.",
        "--against REV": "Compare with this revision, not with a reference.",
        "--repo SRC": "A clone, a git URL, pypi (llama-cpp-python's trees), or for binaries"
        " conda-forge or releases. Default: the llama.cpp clone you are in, else upstream.",
        "--prebuilt": "Narrow on upstream's binaries, and compile only the rest.",
        "--patch FILE...": "Apply this patch at every revision.",
        "--exhaustive": "Test every revision of the main line.",
    },
    "A stranger's report": {
        "--line COMMAND": "A line of your own, in place of the report's.",
        "--allow NAME...": "Let the report read this file, or fetch this model.",
    },
    "Model": {
        "--model FILE": "A GGUF or pre-GGUF file, user/repo:QUANT, a URL, an Ollama name,"
        " vocab:NAME, random:ARCHITECTURE[:TYPE] or random:all.",
        "--override KEY=VALUE...": "Replace metadata at load.",
        "--chat-template FILE": "A Jinja file to replace the model's chat template.",
    },
    "Inputs": {
        "--text TEXT...": "A prompt. All inputs can be repeated.",
        "--file FILE...": "One case: the file's exact bytes, or for - those of standard input.",
        "--escape": r"Read \n, \t, \xNN and the like in --text and --file, as llama-tokenize does.",
        "--cases FILE...": "JSON Lines, or upstream's .inp/.out pair.",
        "--chat FILE...": "A JSON list of messages, or a request, rendered with the model's"
        " template.",
        "--add-special": "Add BOS and EOS as the model asks. Default: yes.",
        "--parse-special": "Read special tokens in the text. Default: yes.",
        "--seed": "The corpus's seed.",
    },
    "What is right": {
        "--expect IDS...": "The right ids, or a file of them; one for each input.",
        "--reference MODEL": "A Hugging Face tokenizer (folder, id or file) that says what is"
        " right.",
    },
    "What is watched": {
        "--watch": "tokens: ids and pieces (default). vocab: stop tokens and special ids."
        " template: the prompt that the server makes of --chat. output: what a model with weights"
        " computes. consistency: whether that agrees with the same ids run fresh and alone. It can"
        " be repeated.",
        "--workload NAME...": f"With --watch output: only these of {', '.join(WORKLOADS)}.",
        "--tolerance X": "With --watch output: compare only the logits, and allow them this"
        " divergence; 0 compares bits.",
        "--param KEY=VALUE...": "With --watch output: a parameter of llama.h, or llama.cpp's own"
        " flags, such as '-fa on -ub 64'.",
    },
    "A command of your own": {
        "--exec COMMAND": "Watch what this command line prints and how it ends. Paste it as it is.",
        "--match REGEX": "With --exec: compare only what this matches.",
        "--exit-code": "With --exec: 0 is good, 125 skip, 1 to 127 bad.",
        "--crashes": "Like --exit-code, and a crash is bad too.",
        "--serve COMMAND": "Start this server for each run of --exec. With --watch template: its"
        " flags.",
        "--request FILE": "Send the server this: a request's JSON, curl lines, or a recording.",
        "--ask": "With --serve: you try each build from your own client, and answer good or bad.",
        "--record FILE": "With --serve: save the client's requests, for --request.",
        "--as-written": "Swap no program and change no flag. A refused flag is then a failure.",
    },
    "Slowdowns and rare failures": {
        "--metric time|memory|bench|REGEX": "Compare a number: what a run costs, llama-bench's"
        " table, or what REGEX captures.",
        "--repeat N": "Observe a revision up to N times before believing that it is well.",
        "--max-runs N": "Where runs vary, stop narrowing after so many, and give a range.",
    },
    "Converters": {
        "--convert MODEL": "A Hugging Face folder or id, converted by each revision's own"
        " converter.",
        "--pre-tokenizer NAME": "With --convert: force this one.",
        "--architecture CLASS": "With --convert: convert it as this.",
        "--keep FOLDER": "With --convert: save each revision's file there.",
        "--trust-remote-code": "Let a tokenizer run its own Python code.",
        "--converter-python PYTHON": "Convert, and run references, with this interpreter.",
    },
    "Building and running": {
        "--backend": "Default: cpu, and metal on Apple silicon.",
        "--cuda-arch ARCH": "Such as 86. Default: the local GPU's.",
        "--cuda-version N": "Of published builds: 12 or 13. Default: by the local GPU.",
        "-D KEY=VALUE...": "Pass a setting to CMake.",
        "--full": "Use Release builds alone, with no lean ones to guide.",
        "--lean": "Stop at what lean builds show, without proof.",
        "--target PROGRAM...": "Also build this program, such as llama-cli.",
        "--jobs N": "Cores to use. Default: all.",
        "--timeout SECONDS": "When one case counts as a hang.",
        "--scheduler ADDRESS": "Build and probe on the Dask cluster at tcp://HOST:PORT. Needs the"
        " extra [cluster].",
    },
    "Output": {
        "--prefix DIRECTORY": "Install lib/, include/ and bin/ here.",
        "--explain": "Find a workaround, the flags and input that the fault needs, and the hunks.",
        "--budget": "Builds that --explain may try.",
        "--fail-if-different": "Exit 1 if any case differs, as for a CI.",
        "--report FILE...": "Also write FILE.md or FILE.html.",
        "--save FILE": "Write the findings as FILE.jsonl, or as a FILE.inp and FILE.out pair.",
        "--json": "Print the result as JSON.",
        "--quiet": "Show no progress.",
    },
}

# The options that several commands share.
BUILDING = "--repo --backend --cuda-arch --cuda-version -D --patch --jobs --quiet --json"
PROBING = f"""{BUILDING} --full --lean --timeout --scheduler --report
    --model --override --chat-template --reference
    --convert --pre-tokenizer --architecture --keep --trust-remote-code --converter-python
    --text --file --escape --cases --chat --add-special --parse-special"""
WATCHING = f"{PROBING} --watch --workload --tolerance --param"
COMMANDS = "--exec --match --exit-code --crashes --serve --request --as-written --target"


def _writable(value: str, suffixes: Sequence[str]) -> Path:
    """Refuse an output file now, and not after the builds."""
    path = Path(value)
    if path.suffix.lower() not in suffixes:
        raise click.BadParameter(f"the name must end in {' or '.join(suffixes)}")
    if not path.parent.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise click.BadParameter(f"cannot write into {path.parent}")
    return path


def _reports(_context: click.Context, _option: click.Parameter, values: list[str]) -> list[Path]:
    return [_writable(value, (".md", ".html")) for value in values]


def _only_one(_context: click.Context, _option: click.Parameter, values: list[str]) -> str | None:
    """Refuse a second output, which click's rule that the last one wins would drop unasked."""
    if len(values) > 1:
        raise click.BadParameter("give it once")
    return values[0] if values else None


def _case_file(context: click.Context, option: click.Parameter, values: list[str]) -> Path | None:
    value = _only_one(context, option, values)
    return None if value is None else _writable(value, (".jsonl", ".inp", ".out"))


def _recording(context: click.Context, option: click.Parameter, values: list[str]) -> Path | None:
    value = _only_one(context, option, values)
    return None if value is None else _writable(value, (".json",))


_BACKENDS = ("cpu", "cuda", "vulkan", "metal", "hip", "sycl")
_TYPES = {
    "FILE": click.Path(dir_okay=False, readable=False),  # the readers word their own errors
    "FOLDER": click.Path(file_okay=False),
    "N": click.IntRange(1),
}
# What a usage cannot say, in the terms of `click.Option`. `also` is another spelling, or the
# name that the option has in Python.
_SETTINGS: dict[str, dict[str, Any]] = {
    "--bad": {"required": True},
    "--patch": {"also": "patches"},
    "--model": {"type": click.Path(readable=False)},
    "--override": {"also": "overrides"},
    "--add-special": {"also": " /--no-add-special", "default": True},
    "--parse-special": {"also": " /--no-parse-special", "default": True},
    "--seed": {"type": int, "default": 0, "show_default": True},
    "--watch": {"type": click.Choice(WATCHABLE), "multiple": True, "default": ["tokens"]},
    "--tolerance": {"type": float},
    "--workload": {"also": "workloads"},
    "--param": {"also": "params"},
    "--exec": {"also": "line"},
    "--line": {"also": "own_line"},
    "--max-runs": {"default": 10_000, "show_default": True},
    "--backend": {"type": click.Choice(_BACKENDS), "callback": lambda _, __, value: value or ""},
    "-D": {"also": "defines"},
    "--target": {"also": "targets"},
    "--jobs": {"also": "-j"},
    "--timeout": {"type": click.FloatRange(0, 10**6, min_open=True)},
    "--prefix": {"type": _TYPES["FOLDER"], "multiple": True, "callback": _only_one},
    "--budget": {"type": click.IntRange(0), "default": 30, "show_default": True},
    "--report": {"callback": _reports},
    "--save": {"multiple": True, "callback": _case_file},
    "--record": {"multiple": True, "callback": _recording},
    "--request": {"multiple": True, "callback": _only_one},
    "--json": {"also": "as_json"},
    "--quiet": {"also": "-q"},
}


def _option(usage: str, text: str) -> click.Option:
    name, _, metavar = usage.removesuffix("...").partition(" ")
    settings: dict[str, Any] = {"multiple": usage.endswith("..."), **_SETTINGS.get(name, {})}
    names = [name, settings.pop("also")] if "also" in settings else [name]
    if metavar:
        settings = {"metavar": metavar, "type": _TYPES.get(metavar), **settings}
    if "type" not in settings:  # `is_flag=False` would make click take "-x" for no value
        settings["is_flag"] = True
    return click.Option(names, help=text, **settings)


def takes(
    *names: str, is_rare: bool = False, **texts: str
) -> Callable[[click.Command], click.Command]:
    """Give a command the options of these names. One string may hold several.

    `texts` has a help of the command's own for some. Help only names those that are rare.
    """
    rows = {row[0].split()[0]: row for section in SECTIONS.values() for row in section.items()}

    def add_to(command: click.Command) -> click.Command:
        for name in " ".join(names).split():
            option = _option(*rows[name])
            if text := texts.get(name.lstrip("-")):
                option.help, option.required = text, False
            option.hidden = is_rare
            command.params.append(option)
        return command

    return add_to
