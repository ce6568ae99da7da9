"""The options that commands share. Nothing heavy may be imported here."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import click

from llama_bisect.oracles import WATCHABLE

F = TypeVar("F", bound=Callable[..., Any])
Names = Sequence[str]

FILE = click.Path(dir_okay=False, readable=False)  # the readers word their own errors


def group(*decorators: Callable[[Any], Any]) -> Callable[[F], F]:
    def apply(function: F) -> F:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return apply


def _writable(value: str, suffixes: Sequence[str]) -> Path:
    """Refuse an output file now, and not after the builds."""
    path = Path(value)
    if path.suffix.lower() not in suffixes:
        raise click.BadParameter(f"the name must end in {' or '.join(suffixes)}")
    if not path.parent.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise click.BadParameter(f"cannot write into {path.parent}")
    return path


def _reports(_context: click.Context, _option: click.Parameter, values: Names) -> list[Path]:
    return [_writable(value, (".md", ".html")) for value in values]


def only_one(_context: click.Context, _option: click.Parameter, values: Names) -> str | None:
    """For an output, where click's rule that the last one wins would drop a file unasked."""
    if len(values) > 1:
        raise click.BadParameter("give it once")
    return values[0] if values else None


def case_file(context: click.Context, option: click.Parameter, values: Names) -> Path | None:
    value = only_one(context, option, values)
    return None if value is None else _writable(value, (".jsonl", ".inp", ".out"))


json_output = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
seed = click.option("--seed", type=int, default=0, show_default=True, help="The corpus's seed.")
targets = click.option(
    "--target",
    "targets",
    multiple=True,
    metavar="PROGRAM",
    help="Also build this program, such as llama-cli.",
)

building = group(
    click.option(
        "--repo",
        metavar="SRC",
        help="A clone, a git URL, pypi (llama-cpp-python's trees), or for binaries conda-forge or"
        " releases. Default: the llama.cpp clone you are in, else upstream.",
    ),
    click.option(
        "--backend",
        type=click.Choice(["cpu", "cuda", "vulkan", "metal", "hip", "sycl"]),
        default="cpu",
        help="Default: cpu.",
    ),
    click.option("--cuda-arch", metavar="ARCH", help="Such as 86. Default: the local GPU's."),
    click.option(
        "-D", "defines", multiple=True, metavar="KEY=VALUE", help="Pass a setting to CMake."
    ),
    click.option(
        "--patch", "patches", multiple=True, type=FILE, help="Apply this patch at every revision."
    ),
    click.option(
        "--jobs", "-j", type=click.IntRange(1), metavar="N", help="Cores to use. Default: all."
    ),
    click.option("--quiet", "-q", is_flag=True, help="Show no progress."),
    json_output,
)

probing = group(
    click.option(
        "--model",
        metavar="FILE",
        type=click.Path(readable=False),
        help="A GGUF or pre-GGUF file, user/repo:QUANT, a URL, an Ollama name, or vocab:NAME.",
    ),
    click.option(
        "--convert",
        metavar="MODEL",
        help="A Hugging Face folder or id, converted by each revision's own converter.",
    ),
    click.option("--pre-tokenizer", metavar="NAME", help="With --convert: force this one."),
    click.option("--architecture", metavar="CLASS", help="With --convert: convert it as this."),
    click.option(
        "--keep",
        type=click.Path(file_okay=False),
        metavar="FOLDER",
        help="With --convert: save each revision's file there.",
    ),
    click.option("--text", "texts", multiple=True, help="A prompt. All inputs can be repeated."),
    click.option(
        "--file",
        "files",
        multiple=True,
        type=FILE,
        help="One case: the file's exact bytes, or for - those of standard input.",
    ),
    click.option(
        "--escape",
        is_flag=True,
        help=r"Read \n, \t, \xNN and the like in --text and --file, as llama-tokenize does.",
    ),
    click.option(
        "--cases",
        "case_files",
        multiple=True,
        type=FILE,
        help="JSON Lines, or upstream's .inp/.out pair.",
    ),
    click.option(
        "--chat",
        "chats",
        multiple=True,
        type=FILE,
        help="A JSON list of messages, or a request, rendered with the model's template.",
    ),
    click.option(
        "--chat-template", type=FILE, help="A Jinja file to replace the model's chat template."
    ),
    click.option(
        "--reference",
        metavar="MODEL",
        help="A Hugging Face tokenizer (folder, id or file) that says what is right.",
    ),
    click.option(
        "--add-special/--no-add-special",
        default=True,
        help="Add BOS and EOS as the model asks. Default: yes.",
    ),
    click.option(
        "--parse-special/--no-parse-special",
        default=True,
        help="Read special tokens in the text. Default: yes.",
    ),
    click.option(
        "--override",
        "overrides",
        multiple=True,
        metavar="KEY=VALUE",
        help="Replace metadata at load.",
    ),
    click.option(
        "--full", is_flag=True, help="Use Release builds alone, with no lean ones to guide."
    ),
    click.option("--lean", is_flag=True, help="Stop at what lean builds show, without proof."),
    click.option(
        "--timeout",
        type=click.FloatRange(0, 10**6, min_open=True),
        metavar="SECONDS",
        help="When one case counts as a hang.",
    ),
    click.option(
        "--trust-remote-code", is_flag=True, help="Let a tokenizer run its own Python code."
    ),
    click.option(
        "--converter-python",
        metavar="PYTHON",
        help="Convert, and run references, with this interpreter.",
    ),
    click.option(
        "--scheduler",
        metavar="ADDRESS",
        help="Build and probe on the Dask cluster at tcp://HOST:PORT. Needs the extra [cluster].",
    ),
    click.option(
        "--report",
        "reports",
        multiple=True,
        type=FILE,
        callback=_reports,
        help="Also write FILE.md or FILE.html.",
    ),
    building,
)

watching = group(
    click.option(
        "--watch",
        type=click.Choice(WATCHABLE),
        multiple=True,
        default=["tokens"],
        help="tokens: ids and pieces (default). vocab: stop tokens and special ids. template: the"
        " prompt that the server makes of --chat. output: what a model with weights computes."
        " It can be repeated.",
    ),
    click.option(
        "--tolerance",
        type=float,
        metavar="X",
        help="With --watch output: the divergence to allow; 0 compares bits. Default: twice the"
        " model's own rounding.",
    ),
    click.option(
        "--param",
        "params",
        multiple=True,
        metavar="KEY=VALUE",
        help="With --watch output: a model or context parameter of llama.h, or n_predict.",
    ),
)

expect = click.option(
    "--expect",
    "expectations",
    multiple=True,
    metavar="IDS",
    help="The right ids, or a file of them; one for each input.",
)
