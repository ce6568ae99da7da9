"""The same settings with some of llama.cpp's flags left out, or with a switch that may cure."""

import mmap
import re
from collections.abc import Iterator
from dataclasses import replace

from llama_bisect.inputs.flags import as_flags, parameter_of, parse_params
from llama_bisect.inputs.shell_line import Call, Option, calls_in, edited, joined
from llama_bisect.observations import Variant
from llama_bisect.settings import Settings
from llama_build import Build

# Without one of these a line has no input, never ends, or may take all of the memory.
_KEPT = re.compile(
    r"-(m|hf|hfr|hff|mu|p|f|n|c)|--(model(-url)?|hf-repo|hf-file|prompt|file|(n-)?predict|ctx-size"
    r"|host|port|api-key(-file)?|api-prefix)"
)
# Reporters found these to cure a fault. Each is tried where the line does not have it already.
_SWITCHES = ("-fa off", "-fa on", "-ctk f16 -ctv f16", "-ctk f32 -ctv f32", "-ub 1", "-ub 64")
_ON_A_CPU = ("--no-repack",)
_ON_A_GPU = ("-sm none", "-nkvo", "--no-op-offload", "-ngl 0")
_OF_A_SERVER = ("-np 1", "--cache-ram 0", "--no-cache-prompt")
_OF_A_TEMPLATE = ("--jinja", "--no-jinja")
_ALIKE = {"--parallel": "-np", "-cram": "--cache-ram", "--no-jinja": "--jinja"}
_VARIABLE = re.compile(rb"(?<![\w-])((?:GGML|LLAMA)_(?!ARG_)[A-Z\d_]*(?:DISABLE|_NO_|FORCE)\w*)\0")
_NO_SWITCH = re.compile(r".*(_SIZE|BACKTRACE)|GGML_DISABLE_\w+")  # the last turns a backend off


def line_of(settings: Settings) -> str:
    """The line whose flags are varied, if there is one."""
    line = settings.serve or ""
    if command := settings.command:
        line = command.serve or command.line
    return joined("llama-server " * line.startswith("-") + line)


def _options(settings: Settings) -> list[Option]:
    return [option for call in calls_in(line_of(settings)) for option in call.options]


def _params(settings: Settings) -> dict[str, list[str]]:
    """Each flag, with the parameters that it sets."""
    params, flags = dict(settings.params), {}
    params.pop("n_predict", None)
    for name in params.keys() - {"lora_scale"}:
        own = {key: it for key, it in params.items() if key in (name, f"{name}_scale")}
        flags[" ".join(as_flags(own)) or f"{name}={params[name]}"] = list(own)
    return dict(sorted(flags.items()))


def flags_in(settings: Settings) -> list[str]:
    """Those that can be left out."""
    flags = [it.raw for it in _options(settings) if not _KEPT.fullmatch(it.flag.raw)]
    return list(dict.fromkeys([*flags, *_params(settings)]))


def switches_for(settings: Settings, computes: bool) -> list[str]:
    """`computes` says that the model's own weights are run."""
    names = {call.name for call in calls_in(line_of(settings))}
    switches = [*_SWITCHES, *(_ON_A_CPU if settings.backend == "cpu" else _ON_A_GPU)]
    switches += _OF_A_SERVER if "llama-server" in names else ()
    switches = switches * computes + [*_OF_A_TEMPLATE] * bool(names & {"llama-server", "llama-cli"})
    return [switch for switch in switches if switch not in flags_in(settings)]


def _meaning(flag: str) -> str:
    return parameter_of(flag) or _ALIKE.get(flag, flag)


def _edits(call: Call, variant: Variant) -> Iterator[tuple[int, int, str]]:
    replaced = {_meaning(word) for word in variant.added.split() if word.startswith("-")}
    for option in call.options:
        if option.raw in variant.dropped or _meaning(option.flag.raw) in replaced:
            yield call.removing(option)
    if variant.added:
        yield call.adding(variant.added)


def varied(settings: Settings, variant: Variant) -> Settings:
    if not (line := line_of(settings)):
        flags = _params(settings)
        dropped = {name for flag in variant.dropped for name in flags[flag]}
        kept = {name: value for name, value in settings.params.items() if name not in dropped}
        return replace(settings, params=kept | parse_params(filter(None, [variant.added])))
    line = edited(line, [edit for call in calls_in(line) for edit in _edits(call, variant)])
    if command := settings.command:
        command = replace(command, serve=line) if command.serve else replace(command, line=line)
        return replace(settings, command=command)
    if any(flag.startswith("--chat-template-file") for flag in variant.dropped):
        settings = replace(settings, chat_template=None)
    return replace(settings, serve=line)


def variables_of(build: Build) -> list[str]:
    """The variables by which its libraries can be told to take another path, read from those."""
    names = set[str]()
    kinds = "|".join({"base", "cpu", build.backend})
    for folder in {build.library.parent, *build.program_folders}:
        for path in filter(lambda it: it.is_file() and not it.is_symlink(), folder.glob("*")):
            if re.match(rf"(lib)?(llama|ggml|ggml-({kinds})[\w-]*)\.(so|dll|dylib|\d)", path.name):
                with (
                    path.open("rb") as file,
                    mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data,
                ):
                    names.update(name.decode() for name in _VARIABLE.findall(data))
    return sorted(name for name in names if not _NO_SWITCH.fullmatch(name))
